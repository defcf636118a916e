import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from lm_lightning.tokenization import tokenizer_from_state, train_bpe
from lm_lightning.tokenization.bpe import GPT2_PATTERN, MARKS_PATTERN
from tests.tokenization.examples import PROSE


def test_training_is_repeatable_and_compresses_unseen_text():
    lines = PROSE[:100_000].splitlines()
    tokenizer = train_bpe(iter(lines), 1000)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (1000, 999)
    assert tokenizer.fingerprint == train_bpe(reversed(lines), 1000).fingerprint
    assert len(tokenizer.encode(PROSE[100_000:])) < len(PROSE[100_000:]) / 2


@pytest.mark.parametrize("word", ["किसान", "தமிழ்", "ที่นี่", "می\u200cخواهم", "cafe\u0301s"])
def test_a_word_keeps_its_combining_marks_and_joiners(word):
    assert len(train_bpe([f" {word}" * 9], 400).encode(f" {word}")) == 1


@pytest.fixture(scope="module", params=[MARKS_PATTERN, GPT2_PATTERN], ids=["marks", "gpt2"])
def trained(request):
    state = train_bpe([PROSE[:20_000], " किसान  \n\n है।" * 50], 600).state()
    return tokenizer_from_state(state | {"pattern": request.param})


@given(text=st.text("किसान है।the's 12\n\t\u200d"))
def test_transformers_gets_the_same_ids_from_a_trained_vocabulary(trained, text):
    assert trained.as_transformers.encode(text) == trained.encode(text)


def test_the_most_frequent_pair_is_merged_first():
    assert train_bpe(["ab\ncd\ncd\ncd\nab"], 259).tokens[256:] == [b"cd", b"ab", b""]


def test_a_small_corpus_gives_a_smaller_vocabulary_and_says_so(caplog):
    with caplog.at_level("INFO", "lm_lightning"):
        assert train_bpe(["ab"], 5000).vocab_size == 258
    assert "258 of the 5,000" in caplog.text


def test_a_size_with_no_room_for_the_bytes_is_refused():
    with pytest.raises(UserError, match="bpe:256 is out of range"):
        train_bpe(["ab"], 256)


def test_an_error_in_reading_the_texts_comes_through():
    def texts():
        yield "ab"
        raise UserError("notes.txt is broken")

    with pytest.raises(UserError, match=r"notes\.txt is broken"):
        train_bpe(texts(), 300)
