"""Rate limits, signed addresses, tokens and signals."""

import logging
import os
import subprocess
import sys
import threading

import pytest

from lm_lightning.data import FineWeb, SourceUnavailable, background
from lm_lightning.data.sources import hub_client
from lm_lightning.data.sources.hub_client import HubClient
from tests.data.corpora import settle, windows
from tests.data.hub import publish_corpora

SETTINGS = {"tokenizer": "bytes", "seq_len": 200, "shuffle_documents": 25, "val_bytes": 600}
DATA = bytes(range(256)) * 4


@pytest.fixture
def read(hub):
    """Reads 10 bytes of a file through one client."""
    commit, client = hub.publish("me/mine", {"a.bin": DATA, "b.bin": DATA}), HubClient("me/mine", 60)
    return lambda offset, name="a.bin": client.read_range(commit, name, offset, 10)


@pytest.fixture
def stop_requested():
    yield background.stop_requested
    settle()
    background.stop_requested.clear()


def test_a_signed_address_is_reused_until_it_expires(hub, read, caplog):
    hub.signature_uses = 4
    assert [read(offset) for offset in range(10)] == [DATA[offset : offset + 10] for offset in range(10)]
    assert (len(hub.requests), hub.statuses[403]) == (3, 2)
    assert "retrying" not in caplog.text


def test_a_403_from_the_storage_host_is_never_taken_for_a_gated_dataset(hub, read):
    hub.fail(403, 403, 403)
    assert read(5) == DATA[5:15]


def test_the_token_goes_to_the_hub_and_not_to_the_storage_host(hub, read, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert read(0) == read(0)
    assert hub.tokens_seen == {"hub": {"Bearer hf_made_up"}, "storage": {None}}


def test_no_request_is_made_until_a_rate_limit_resets(hub, read, caplog):
    hub.limits["resolvers"], hub.window_seconds = 1, 2
    hub.start_window()
    assert read(0) == read(0, "b.bin")
    assert hub.statuses[429] <= 1
    assert not hub.statuses[429] or "HF_TOKEN" in caplog.text


def test_start_up_waits_out_a_rate_limit_of_minutes(hub, monkeypatch, caplog):
    def sleep(seconds):
        slept.append(seconds)
        hub.limits["api"] = 500

    slept, hub.limits["api"] = [], 0
    monkeypatch.setattr(hub_client, "sleep", sleep)
    assert HubClient("Salesforce/wikitext", 300).commit(None) == hub.main["Salesforce/wikitext"]
    assert len(slept) == 1 and 200 < slept[0] < 302
    assert "rate limit" in caplog.text and "set HF_TOKEN" in caplog.text


def test_a_rate_limit_that_outlasts_retry_seconds_is_named_at_once(hub):
    hub.limits["resolvers"] = 0
    with pytest.raises(SourceUnavailable, match=r"rate limit that resets in \d+ s.*set HF_TOKEN") as error:
        FineWeb(retry_seconds=20, **SETTINGS).check("fit")
    assert hub.statuses[429] == 1 and "network" not in str(error.value)


@pytest.mark.parametrize("outage", [503, "hang"])
def test_a_signal_ends_the_wait_for_an_outage_and_loses_no_window(hub, tmp_path, stop_requested, outage):
    publish_corpora(hub, files=16, rows=10)
    expected = windows(FineWeb(cache_dir=str(tmp_path / "other"), **SETTINGS), 16)
    corpus = FineWeb(retry_seconds=10**6, **SETTINGS)
    seen = windows(corpus, 1)
    settle()
    hub.outage = outage
    threading.Timer(0.2, stop_requested.set).start()
    with pytest.raises(SourceUnavailable, match="signal"):
        for _ in range(15):
            seen += windows(corpus, 1)
    settle()
    stop_requested.clear()
    hub.outage = None
    assert seen + windows(corpus, 16 - len(seen) // 8) == expected


def test_a_request_that_hangs_does_not_block_the_exit(hub):
    """The script loads `background` alone, which spares it the import of torch."""
    script = f"""
import atexit, runpy, threading, urllib.request
atexit.register(lambda: print([thread.name for thread in threading.enumerate()].count("lm_lightning data")))
background = runpy.run_path({background.__file__!r})
background["_cancel_all"].__globals__["EXIT_SECONDS"] = 1000
start, wait = background["start"], background["wait"]
start(lambda: wait(start(urllib.request.urlopen, {hub.url!r}, detached=True)))
"""
    hub.outage = "hang"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


def test_a_long_wait_reports_what_has_been_downloaded_and_tokenised(hub, monkeypatch, caplog):
    monkeypatch.setattr(background, "FIRST_REPORT_SECONDS", 0.01)
    monkeypatch.setattr(background, "REPORT_SECONDS", 0.01)
    corpus = FineWeb(**SETTINGS | {"shuffle_documents": 1000})
    hub.latency = 0.03
    with caplog.at_level(logging.INFO, background.__name__):
        windows(corpus, 1)
    reports = [line for line in caplog.messages if line.startswith("Waiting for HuggingFaceFW/fineweb-edu")]
    assert any("MB downloaded" in line and "tokens ready" in line for line in reports)
