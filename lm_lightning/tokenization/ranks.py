"""Byte-level BPE given by ranks, as tiktoken has it."""

import base64
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_lightning.tokenization.base import STATE_VERSION, Ids, utf8
from lm_lightning.tokenization.subword import SubwordTokenizer

if TYPE_CHECKING:
    from tiktoken import Encoding

GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
DIVIDER = "\U0010ffff"
"""A noncharacter that stands between pieces, so that one call encodes many."""


class RankTokenizer(SubwordTokenizer):
    """A tiktoken encoding.

    Args:
        name: What reports call it.
        pattern: The regular expression that splits text into words.
        tokens: The bytes of each id, empty for a special or unassigned one. A lower id is merged first.
        eos_id: The default document separator.
    """

    def __init__(self, name: str, pattern: str, tokens: list[bytes], eos_id: int | None) -> None:
        self.name, self.pattern, self.tokens, self.eos_id = name, pattern, tokens, eos_id
        self.vocab_size = len(tokens)
        # tiktoken panics on either fault.
        distinct = set(tokens) - {b""}
        if len(distinct) != len(tokens) - tokens.count(b"") or any(bytes([b]) not in distinct for b in range(256)):
            raise ValueError("its tokens repeat, or do not cover every byte")

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "RankTokenizer":
        tokens = [base64.b64decode(token, validate=True) for token in state["tokens"].split(" ")]
        return cls(state["name"], state["pattern"], tokens, state["eos_id"])

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "kind": "ranks",
            "name": self.name,
            "pattern": self.pattern,
            "tokens": b" ".join(map(base64.b64encode, self.tokens)).decode(),
            "eos_id": self.eos_id,
        }

    @cached_property
    def _encoding(self) -> "Encoding":
        from tiktoken import Encoding

        ranks = {token: rank for rank, token in enumerate(self.tokens) if token}
        return Encoding(
            self.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={DIVIDER: self.vocab_size}
        )

    def _encode_pieces(self, pieces: list[str], continued: bool) -> list[Ids]:
        joined = DIVIDER.join(pieces)
        try:
            ids = self._encoding.encode_to_numpy(joined, allowed_special={DIVIDER}, disallowed_special=()).copy()
        except UnicodeEncodeError:
            for piece in pieces:
                utf8(piece)
            raise
        dividers = np.flatnonzero(ids == self.vocab_size).tolist()
        if len(dividers) >= len(pieces):  # the text has a divider of its own
            return [np.array(self._encoding.encode_ordinary(piece), dtype=np.uint32) for piece in pieces]
        return [ids[start + 1 : end] for start, end in pairwise([-1, *dividers, len(ids)])]
