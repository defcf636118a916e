import numpy as np
import pytest
import tiktoken
from tokenizers import pre_tokenizers

from lm_lightning.tokenization import load_tokenizer, subword, train_bpe
from tests.tokenization.examples import PROSE, byte_level, saved, sentencepiece, unigram

MIXED = PROSE[:20_000] + "你好，世界。\n" * 300 + "def f(x):\n\n    return x,  1.5\n" * 100


@pytest.fixture
def short_tasks(monkeypatch):
    monkeypatch.setattr(subword, "TASK_CHARS", 100)


@pytest.mark.parametrize("name", ["gpt2", "cl100k_base"])
def test_cutting_and_gathering_keep_the_ids_of_tiktoken(shared, short_tasks, name):
    texts = ["", MIXED, *MIXED.split("\n"), (shared / "data/wikitext-2-raw/wiki.valid.raw").read_text()[:30_000]]
    library = tiktoken.get_encoding(name)
    encoded = load_tokenizer(name).encode_batch(texts)
    assert [ids.tolist() for ids in encoded] == [library.encode_ordinary(text) for text in texts]


@pytest.mark.parametrize(
    ("make", "option"),
    [(byte_level, False), (byte_level, True), (sentencepiece, "Prepend"), (sentencepiece, "Metaspace")],
)
def test_cutting_and_gathering_keep_the_ids_of_hugging_face(tmp_path, short_tasks, make, option):
    library, texts = make(option), ["a", MIXED, "", MIXED[500:1500], "b"]
    encoded = saved(library, tmp_path).encode_batch(texts)
    assert [ids.tolist() for ids in encoded] == [library.encode(text).ids for text in texts]


def test_a_tokenizer_that_marks_every_word_does_so_after_a_cut_too(tmp_path, short_tasks):
    library, text = unigram(), "the end of the line " * 50
    library.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), library.pre_tokenizer])  # as T5
    assert saved(library, tmp_path).encode(text) == library.encode(text).ids


@pytest.mark.parametrize("char", [" ", "a"])
def test_a_million_repeats_of_one_character_lose_nothing(char):
    tokenizer, text = train_bpe(["aaaa    aaaa"], 260), char * 1_100_000 + "!"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_library_never_gets_more_than_a_bounded_chunk(tmp_path, short_tasks, monkeypatch):
    monkeypatch.setattr(subword, "MAX_CHUNK_CHARS", 1000)
    tokenizer, sizes = saved(sentencepiece("Prepend"), tmp_path), []
    encode = tokenizer._encode_chunks

    def measured(chunks, continued):
        sizes.append(len("".join(chunks)))
        return encode(chunks, continued)

    monkeypatch.setattr(tokenizer, "_encode_chunks", measured)
    text = "x" * 20_000 + PROSE[:20_000]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert max(sizes) <= 1000
    assert np.median(sizes) < 300
