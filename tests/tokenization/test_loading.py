import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lm_lightning.errors import UserError
from lm_lightning.tokenization import load_tokenizer, tokenizer_from_state, train_bpe
from tests.tokenization.examples import PROSE

ROOT = Path(__file__).parents[2]
STORED = json.loads((ROOT / "tests/formats/tokenizers_v1.json").read_text(encoding="utf-8"))


@pytest.fixture
def no_tiktoken_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


def run_offline(code, **env):
    """Send every request to a closed port. The Hub's address is read on import, so this takes a new process."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = os.environ | env | {"HF_ENDPOINT": address, "https_proxy": address, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", f"from lm_lightning.tokenization import *; {code}"]
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_gpt2_from_the_hub_gives_the_ids_of_hugging_face_and_then_needs_no_network(no_tiktoken_cache):
    tokenizer, text = load_tokenizer("gpt2"), PROSE[:20_000] + "你好世界 🌍 <|endoftext|>"
    other = load_tokenizer("distilbert/distilgpt2")
    assert tokenizer.encode(text) == other.encode(text)
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (other.eos_id, other.vocab_size) == (50256, 50257)
    assert tokenizer.byte_lengths[tokenizer.encode("你好世界 🌍")].sum() == 17
    offline = run_offline("import sys; print(load_tokenizer('gpt2').fingerprint, 'torch' in sys.modules)")
    assert offline.stdout.split() == [tokenizer.fingerprint, "False"]


def test_without_the_hub_gpt2_comes_from_the_cache_of_tiktoken(shared, tmp_path):
    cached = run_offline("print(load_tokenizer('gpt2').fingerprint)", HF_HUB_CACHE=str(tmp_path))
    assert cached.stdout.split() == [load_tokenizer("gpt2").fingerprint]


def test_an_unreachable_hub_is_refused_without_retries(no_tiktoken_cache, tmp_path):
    errors = run_offline("load_tokenizer('gpt2')", HF_HUB_CACHE=str(tmp_path)).stderr
    assert "UserError: Cannot fetch the tokenizer openai-community/gpt2" in errors
    assert "Retrying" not in errors


def test_cl100k_has_its_separator_and_gaps(shared):
    tokenizer = load_tokenizer("cl100k")
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (100257, 100277)
    assert tokenizer.byte_lengths[100255] > 0 == tokenizer.byte_lengths[100256:].sum()
    assert tokenizer.encode(tokenizer.decode([100255])) == [100255]


def test_an_encoding_that_tiktoken_cannot_download_is_refused(no_tiktoken_cache):
    errors = run_offline("load_tokenizer('cl100k')").stderr
    assert re.search(r"UserError: tiktoken cannot download cl100k_base.*TIKTOKEN_CACHE_DIR", errors)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "is empty"),
        ("missing.json", "missing.json does not exist"),
        ("./missing", "does not exist"),
        ("broken.json", "broken.json cannot be read"),
        (".", "has no tokenizer.json"),
        ("not a name", "There is no tokenizer 'not a name'"),
    ],
)
def test_a_bad_name_or_file_is_refused(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    Path("broken.json").write_text('{"model": ')
    with pytest.raises(UserError, match=message):
        load_tokenizer(spec)


def test_the_fingerprint_follows_the_ids_and_not_the_name():
    state = train_bpe(["ab ab"], 258).state()
    assert tokenizer_from_state(state | {"name": "other"}).fingerprint == tokenizer_from_state(state).fingerprint
    assert train_bpe(["cd cd"], 258).fingerprint != tokenizer_from_state(state).fingerprint


@pytest.mark.parametrize("kind", STORED)
def test_states_of_format_1_still_load(kind):
    tokenizer = tokenizer_from_state(STORED[kind]["state"])
    assert tokenizer.encode("abab a") == STORED[kind]["ids"]
    assert tokenizer.fingerprint == STORED[kind]["fingerprint"]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("bytes", {"version": 2}, "newer release"),
        ("bytes", {"kind": "os.system"}, "its kind is 'os.system'"),
        ("bytes", {"kind": "ranks"}, "damaged.*'tokens'"),
        ("ranks", {"tokens": "YQ== Yg=="}, "do not cover every byte"),
        ("ranks", {"pattern": "("}, "damaged"),
        ("ranks", {"eos_id": 10**6}, "separator is outside"),
        ("huggingface", {"definition": "/some/tokenizer.json"}, "damaged"),
        ("reduced", {"base": None}, "damaged"),
    ],
)
def test_a_damaged_state_is_refused(kind, change, message):
    with pytest.raises(UserError, match=message):
        tokenizer_from_state(STORED[kind]["state"] | change)
