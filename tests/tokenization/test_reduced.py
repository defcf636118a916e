import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from lm_lightning.tokenization import ReducedTokenizer
from lm_lightning.tokenization.bpe import GPT2_PATTERN, RankTokenizer

AB, CD, ABCD, BC, BCD, END = range(256, 262)
BASE = RankTokenizer(
    "toy", GPT2_PATTERN, [*(bytes([byte]) for byte in range(256)), b"ab", b"cd", b"abcd", b"bc", b"bcd", b""], END
)


def test_ids_are_three_specials_then_the_used_tokens_then_the_missing_bytes():
    reduced = ReducedTokenizer(BASE, np.array([CD, 1, AB, CD]))
    assert [reduced.token_bytes(token) for token in range(8)] == [b"", b"", b"", b"\x01", b"ab", b"cd", b"\0", b"\x02"]
    assert (reduced.vocab_size, reduced.eos_id) == (3 + 2 + 256, 2)


def test_a_missing_token_is_spelled_in_the_fewest_pieces_and_reported():
    reduced = ReducedTokenizer(BASE, [AB, BCD, ord(" ")])
    assert [reduced.token_bytes(token) for token in reduced.encode("abcd ab")] == [b"a", b"bcd", b" ", b"ab"]
    assert reduced.spelled_bytes("abcd ab") == 4


@given(used=st.lists(st.integers(250, END)), ids=st.lists(st.integers(250, END)))
def test_reducing_an_array_equals_reducing_each_token(used, ids):
    reduced = ReducedTokenizer(BASE, used)
    result = reduced.reduce(np.array(ids, dtype=np.uint16)).tolist()
    assert result == [piece for token in ids for piece in reduced.reduce(np.array([token]))]
    assert b"".join(map(reduced.token_bytes, result)) == b"".join(map(BASE.token_bytes, ids))
    assert result.count(2) == ids.count(END)
    assert not {0, 1} & set(result)


def test_without_bytes_it_spells_what_it_can_and_refuses_the_rest():
    reduced = ReducedTokenizer(BASE, [AB, CD], add_bytes=False)
    assert (reduced.vocab_size, reduced.encode("abcd")) == (5, [3, 4])
    with pytest.raises(UserError, match="cannot spell 'bc'"):
        reduced.encode("bc")


def test_each_choice_of_tokens_has_its_own_fingerprint():
    choices = [([AB], True), ([AB], False), ([CD], True)]
    assert len({ReducedTokenizer(BASE, used, add_bytes=add).fingerprint for used, add in choices}) == 3


@pytest.mark.parametrize("token", [-1, END + 1])
def test_an_id_outside_the_base_is_refused(token):
    with pytest.raises(UserError, match="only ids from 0 to 261"):
        ReducedTokenizer(BASE, [token])
