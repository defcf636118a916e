import gzip
import json
import socket
import threading
import time

import pytest
from huggingface_hub import constants

from lm_lightning.data import FineWeb, MixedStream, Source, SourceUnavailable
from lm_lightning.errors import UserError
from lm_lightning.training.run.folder import split_report
from tests.data.corpora import numbers, one_pass, settle, windows
from tests.data.hub import document, parquet, publish_corpora
from tests.runs import FLOAT32, result, run

SETTINGS = {"tokenizer": "bytes", "seq_len": 200, "shuffle_documents": 25, "val_bytes": 600, "num_workers": 0}
FINEWEB = "HuggingFaceFW/fineweb-edu"


def table(tag, count=30, start=0):
    return parquet([{"text": document(tag, number)} for number in range(start, start + count)])


def test_fineweb_is_the_10bt_sample_less_its_held_out_documents(hub):
    corpus = FineWeb(**SETTINGS)
    held_out = numbers("".join(corpus.held_out_text()), "web")
    assert held_out and sum(len(text.encode()) for text in corpus.held_out_text()) <= 600
    assert sorted(numbers(one_pass(corpus), "web") + held_out) == list(range(360))
    assert corpus.train_windows is None
    assert corpus.summary().splitlines()[0] == f"fineweb-edu, streamed at {hub.main[FINEWEB][:7]}, column text"
    assert min(numbers(one_pass(FineWeb(config="default", **SETTINGS)), "web")) >= 360


def test_the_mixed_stream_reads_rewrites_and_never_the_original_pages(hub):
    corpus = MixedStream(**SETTINGS)
    assert (corpus.source_names, corpus.text.shares) == (["dclm-edu", "finephrase"], [0.75, 0.25])
    dclm, phrases = one_pass(corpus, 0), one_pass(corpus, 1)
    held_out = "".join(corpus.held_out_text())
    assert dclm.startswith("|<dclm") and "too short" not in dclm
    assert "original" not in phrases + held_out
    assert sorted(numbers(phrases + held_out, "rewrite")) == [n for n in range(360) if n % 10 != 9]
    assert {source for batch in corpus.val_dataloader() for source in batch["source"].tolist()} == {0, 1}


def test_a_minimum_score_filters_rows(hub):
    corpus = MixedStream([Source("HuggingFaceTB/dclm-edu", score_column="edu_int_score", min_score=4)], **SETTINGS)
    assert {number % 4 for number in numbers(one_pass(corpus), "dclm")} == {2, 3}


def test_splits_of_a_dataset_are_scored_and_they_and_their_copies_never_trained_on(hub):
    lines = "".join(json.dumps({"content": document("train", number)}) + "\n" for number in range(20))
    files = {"train-0.jsonl.gz": gzip.compress(lines.encode()), "train-1.parquet": table("test", 5, start=28)}
    hub.publish("me/mine", files | {"validation.parquet": table("val"), "test.parquet": table("test")})
    corpus = FineWeb("me/mine", **SETTINGS | {"val_bytes": None})
    assert list(corpus.held_out_text()) == [document("val", number) for number in range(30)]
    assert numbers("".join(corpus.held_out_text("test")), "test") == list(range(30))
    text = one_pass(corpus)
    assert (numbers(text, "train"), numbers(text, "test"), numbers(text, "val")) == (list(range(20)), [30, 31, 32], [])

    only_test = FineWeb("me/mine", split="test", **SETTINGS)
    assert next(only_test.held_out_text()) == document("test", 0)
    assert split_report(only_test, "validation")["partial"]
    with pytest.raises(UserError, match="never trained on"):
        only_test.check("fit")


def test_a_file_with_a_training_twin_is_held_out(hub):
    hub.publish("me/stories", {f"Stories-{tag}.txt": document(tag, 0, 90).encode() for tag in ("train", "valid")})
    corpus = FineWeb("me/stories", **SETTINGS)
    assert numbers("".join(corpus.held_out_text()), "valid") == [0]
    assert "valid" not in one_pass(corpus)


def test_a_prepared_stream_of_many_files_starts_offline(hub, monkeypatch):
    hub.publish("me/many", {f"{file:03}.parquet": table("doc", start=30 * file) for file in range(100)})
    FineWeb("me/many", **SETTINGS).text.prepare(1000)
    settle()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert FineWeb("me/many", **SETTINGS).summary().splitlines()[0].endswith("column text")


def test_faults_change_no_token_and_are_reported(hub, tmp_path, caplog):
    expected = windows(FineWeb(**SETTINGS), 10)
    settle()
    hub.fail(429, 429, "cut", 500, 502, "drop", "cut", "cut", *[503] * 8, 504, 408)
    assert windows(FineWeb(cache_dir=str(tmp_path / "other"), **SETTINGS), 10) == expected
    assert hub.faults_left == 0
    assert "from the Hub, retrying" in caplog.text


def test_a_stream_in_which_every_reply_is_cut_still_arrives(hub, tmp_path):
    hub.publish("me/mine", {"train.parquet": table("doc")})
    expected = one_pass(FineWeb("me/mine", **SETTINGS))
    hub.fail(*["cut"] * 8)
    assert one_pass(FineWeb("me/mine", cache_dir=str(tmp_path / "other"), retry_seconds=0.001, **SETTINGS)) == expected


def test_a_lasting_outage_comes_out_of_next_and_loses_no_window(hub, tmp_path):
    expected = windows(FineWeb(cache_dir=str(tmp_path / "other"), **SETTINGS), 30)
    corpus = FineWeb(retry_seconds=0.05, **SETTINGS)
    seen = windows(corpus, 1)
    hub.outage = 503
    with pytest.raises(SourceUnavailable, match=f"Cannot reach {FINEWEB} on the Hub .HTTP 503"):
        for _ in range(29):
            seen += windows(corpus, 1)
    hub.outage = None
    assert seen + windows(corpus, 30 - len(seen) // 8) == expected


def test_an_outage_that_is_over_before_its_shards_are_needed_does_no_harm(hub):
    corpus = FineWeb(retry_seconds=0, **SETTINGS | {"batch_size": 1})
    corpus.text.orders[0].build(windows=1)
    hub.outage = 503
    loader = iter(corpus.train_dataloader())
    next(loader)
    settle()
    hub.outage = None
    assert sum(len(next(loader)["inputs"]) for _ in range(80)) == 80


def test_dropping_a_loader_stops_its_retries(hub):
    corpus = FineWeb(retry_seconds=1000, **SETTINGS)
    corpus.text.orders[0].build(windows=1)
    hub.outage = 503
    windows(corpus, 1)
    deadline = time.monotonic() + 30
    while any(thread.name == "lm_lightning data" for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("checked_first", [False, True])
def test_a_resumed_run_reads_its_own_revision_after_main_has_moved(hub, tmp_path, checked_first):
    corpus = FineWeb(**SETTINGS)
    windows(corpus, 3)
    publish_corpora(hub, files=5, rows=40)
    resumed = FineWeb(cache_dir=str(tmp_path / "other"), **SETTINGS)
    if checked_first:
        resumed.check("fit")
    resumed.load_state_dict(corpus.state_dict())
    assert windows(resumed, 5) == windows(corpus, 5)
    assert list(resumed.held_out_text()) == list(corpus.held_out_text())


def test_a_restart_deep_into_a_stream_fetches_about_what_an_early_one_does(hub, tmp_path):
    publish_corpora(hub, files=24, rows=40)
    corpus, fetched = FineWeb(**SETTINGS), []
    for steps in (2, 80):
        windows(corpus, steps)
        settle()
        before = hub.sent
        resumed = FineWeb(cache_dir=str(tmp_path / f"empty-{steps}"), **SETTINGS)
        resumed.load_state_dict(corpus.state_dict())
        resumed.check("fit")
        rows = windows(resumed, 1)
        settle()
        fetched.append(hub.sent - before)
        assert rows == windows(corpus, 1)
    assert corpus.bookmark.position[0].cursor.band >= 4
    assert fetched[1] < 2 * fetched[0] < hub.sent / 2


def test_start_up_touches_few_of_many_files(hub):
    data = table("doc")
    hub.publish("me/huge", {f"data/{number:05}.parquet": data for number in range(3000)})
    corpus = FineWeb("me/huge", **SETTINGS)
    windows(corpus, 1)
    settle()
    assert len(corpus.text.collections[0].files["train"]) == 3000
    assert len(set(hub.requests)) < 20


def test_the_cache_keeps_to_its_limit_and_spares_shards_in_use(hub, tmp_path):
    corpus = FineWeb(cache_dir=str(tmp_path / "small"), cache_gb=60e-6, **SETTINGS)
    order = corpus.text.orders[0]
    in_use = order.store.get(next(order.collection.all_parts()))
    folder = tmp_path / "small/v1/streamed"
    (oldest,) = folder.iterdir()
    rows = windows(corpus, 45)
    settle()
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 60_000 < 45 * 8 * 200 * 2
    assert oldest.exists() and len(in_use.tokens)
    assert rows == windows(FineWeb(**SETTINGS), 45)


def test_prepared_shards_are_those_built_on_demand_and_need_no_network(hub, tmp_path, monkeypatch):
    expected = windows(MixedStream(cache_dir=str(tmp_path / "demand"), **SETTINGS), 12)
    MixedStream(**SETTINGS).text.prepare(tokens=12 * 8 * 200)
    settle()
    prepared, demanded = (
        {p.name: p.read_bytes() for p in tmp_path.glob(f"{n}/v1/streamed/*")} for n in ("cache", "demand")
    )
    both = prepared.keys() & demanded.keys()
    assert len(both) >= 6 and all(prepared[name] == demanded[name] for name in both)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    offline = MixedStream(**SETTINGS)
    offline.check("fit")
    assert windows(offline, 12) == expected
    assert not hub.requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "HuggingFaceFW/fineweb-ed"}, "nor a dataset on the Hub: check the name"),
        ({"path": "wikitext"}, "Salesforce/wikitext"),
        ({"path": "Salesforce/wikitext"}, "several configs: .* wikitext-103-raw-v1, wikitext-2-raw-v1"),
        ({"config": "sample-1BT"}, "no config sample-1BT: .* default, sample-10BT"),
        ({"split": "validation"}, "no split validation: .* train"),
        ({"revision": "v9"}, "no revision v9"),
        ({"column": "body"}, "no column body.* text, id"),
        ({"score_column": "grade", "min_score": 1}, "no column grade"),
        ({"score_column": "score", "min_score": 99}, "filters"),
        ({"path": "me/script"}, "made by a script"),
        ({"path": "me/gated"}, "hf auth login"),
        ({"path": "me/broken"}, "train.parquet cannot be read as Parquet"),
    ],
)
def test_a_mistake_is_named_with_the_choices(hub, options, message):
    hub.publish("me/script", {"script.py": b"pass"})
    hub.publish("me/broken", {"train.parquet": b"no parquet at all"})
    hub.publish("me/gated", {"train.parquet": table("doc")})
    hub.gated.add("me/gated")
    with pytest.raises(UserError, match=message) as error:
        FineWeb(**SETTINGS | options).check("fit")
    assert str(error.value).count("\n") <= 1


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unserved.getsockname()[1]}")
        with pytest.raises(SourceUnavailable, match=r"Cannot reach .* check the network"):
            FineWeb(**SETTINGS).check("validate")


def test_a_template_joins_columns_and_exclude_leaves_files_out(hub):
    pairs = [{"prompt": document("ask", n, 5), "reply": document("reply", n)} for n in range(12)]
    files = {"train.parquet": parquet(pairs), "old/train.parquet": table("old"), "valid.parquet": parquet(pairs[:1])}
    hub.publish("me/pairs", files)
    corpus = FineWeb("me/pairs", template="{prompt}: {reply}", exclude="old", **SETTINGS)
    assert sorted(one_pass(corpus).split("|")[:-1]) == sorted("{prompt}: {reply}".format(**row) for row in pairs[1:])
    assert corpus.text.collections[0].passed_over == [("old/train.parquet", "excluded")]
    (notice,) = (
        MixedStream([{"path": "me/pairs", "config": "old", "exclude": ["typo*"]}], **SETTINGS)
        .text.collections[0]
        .notices()
    )
    assert "matches no file" in notice
    with pytest.raises(UserError, match="leaves out every file"):
        FineWeb("me/pairs", exclude="*.parquet", **SETTINGS).check("fit")


def test_a_template_replaces_the_default_column_of_finephrase(hub):
    corpus = FineWeb("HuggingFaceFW/finephrase", config="math", template="{text}", **SETTINGS)
    assert numbers(one_pass(corpus), "original")


def test_a_delimiter_separates_the_documents_of_a_large_text_file(hub):
    hub.publish("me/stories", {"stories.txt": "\n***\n".join(document("doc", n) for n in range(60)).encode()})
    corpus = FineWeb("me/stories", delimiter="***", **SETTINGS)
    found = [*one_pass(corpus).split("|")[:-1], *corpus.held_out_text()]
    assert sorted(text.strip() for text in found) == sorted(document("doc", n) for n in range(60))


def test_a_guess_that_would_leave_the_main_text_unread_is_a_question(hub):
    rows = [{"text": f"Title {n}", "body": document("doc", n, 200)} for n in range(12)]
    hub.publish("me/pages", {"train.parquet": parquet(rows)})
    with pytest.raises(UserError, match="body"):
        FineWeb("me/pages", **SETTINGS).check("fit")


def test_validate_stays_on_the_runs_commit_even_when_it_is_given_the_runs_config(hub, tmp_path):
    hub.publish("me/web", {"train-0.parquet": table("old", 60)})
    data = ["--data=FineWeb", "--data.path=me/web", *(f"--data.{name}={value}" for name, value in SETTINGS.items())]
    model = ["--model=GPT", "--model.width=16", "--model.layers=1", "--trainer.max_steps=1", "--sample_tokens=0"]
    run("fit", *model, *data, *FLOAT32, "--run_dir", tmp_path / "run")
    hub.publish("me/web", {"train-0.parquet": table("old", 60), "train-1.parquet": table("new", 600)})
    for config in [], ["--config", tmp_path / "run/config.yaml"]:
        run("validate", "--ckpt_path", tmp_path / "run", *config, "--output", tmp_path / "scores.json")
        score = json.loads((tmp_path / "scores.json").read_text())["val/bpb"]
        assert score == pytest.approx(result(tmp_path / "run")["val/bpb"], rel=1e-6)
