"""What every kind of tokenizer promises."""

import json
import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer, tokenizer_from_state, train_bpe
from lm_lightning.tokenization.bpe import DIVIDER
from tests.tokenization.examples import PROSE, byte_level, saved, sentencepiece

MAKERS = {
    "bytes": lambda folder: load_tokenizer("bytes"),
    "ranks": lambda folder: train_bpe([PROSE[:30_000]], 500),
    "byte-level": lambda folder: saved(byte_level(), folder),
    "prepend": lambda folder: saved(sentencepiece("Prepend"), folder),
    "metaspace": lambda folder: saved(sentencepiece("Metaspace"), folder),
    "reduced": lambda folder: ReducedTokenizer(saved(sentencepiece("Prepend"), folder), range(400, 500)),
}
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="▁"))


@pytest.fixture(scope="module", params=MAKERS)
def tokenizer(request, tmp_path_factory):
    return MAKERS[request.param](tmp_path_factory.mktemp("tokenizer"))


@given(text=TEXT)
@example(text="你好世界 🌍")
@example(text=" = Title = \r\n")
def test_tokens_stand_for_exactly_the_bytes_of_the_text(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.byte_lengths[ids].sum() - tokenizer.added_bytes(text) == len(text.encode())
    assert "".join(tokenizer.decode_stream(ids)) == " " * tokenizer.added_bytes(text) + text
    if not text.startswith(" "):  # Metaspace gives " a" and "a" the same ids
        assert tokenizer.decode(ids) == text


@given(texts=st.lists(TEXT, max_size=6))
@example(texts=["", f"a{DIVIDER}b ", "", DIVIDER, " c"])
@example(texts=["a  ", "  b\n", "\n"])
def test_a_batch_gives_what_each_text_gives_alone(tokenizer, texts):
    batch = tokenizer.encode_batch(texts)
    assert [ids.tolist() for ids in batch] == [tokenizer.encode(text) for text in texts]
    assert all(ids.dtype == np.uint32 and ids.flags.writeable for ids in batch)


def test_text_that_spells_a_special_token_is_ordinary_text(tokenizer):
    text = "a <|endoftext|> b</s><s> <unk> <0x41>"
    ids = tokenizer.encode(text)
    assert tokenizer.eos_id not in ids
    assert tokenizer.decode([*ids, tokenizer.eos_id]) == text


def test_the_state_is_plain_data_and_rebuilds_the_same_tokenizer(tokenizer):
    stored = json.loads(json.dumps(tokenizer.state()))
    assert stored == tokenizer.state()
    for copy in tokenizer_from_state(stored), pickle.loads(pickle.dumps(tokenizer)):
        assert copy.encode(PROSE[:2000] + "</s>é") == tokenizer.encode(PROSE[:2000] + "</s>é")
        assert (copy.name, copy.vocab_size, copy.eos_id) == (tokenizer.name, tokenizer.vocab_size, tokenizer.eos_id)
        assert copy.fingerprint == tokenizer.fingerprint


def test_half_a_surrogate_pair_is_refused_and_shown(tokenizer):
    with pytest.raises(UserError, match=r"lone surrogate.*broken \\ud83d"):
        tokenizer.encode_batch(["fine", "broken \ud83d"])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_worker_process_encodes_like_its_parent(method, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # which makes a forked child of the plain library hang
    tokenizers = [MAKERS[kind](tmp_path) for kind in ("ranks", "byte-level")]
    texts = PROSE[:80_000].split("\n\n")
    expected = [np.concatenate(tokenizer.encode_batch(texts)) for tokenizer in tokenizers]
    with multiprocessing.get_context(method).Pool(1) as pool:
        for tokenizer, ids in zip(tokenizers, expected, strict=True):
            assert np.array_equal(np.concatenate(pool.apply_async(tokenizer.encode_batch, [texts]).get(120)), ids)


def test_bytes_are_their_own_ids():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.encode("aé"), tokenizer.eos_id, tokenizer.vocab_size) == ([97, 0xC3, 0xA9], 256, 257)
    assert list(tokenizer.decode_stream([97, 0xC3, 0xA9, 0xC3])) == ["a", "é"]
