"""Byte-level BPE, run by tiktoken: its own encodings, and vocabularies trained on a corpus."""

import base64
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers
from tiktoken import Encoding

from lm_lightning.errors import require
from lm_lightning.tokenization.base import MAX_VOCAB_SIZE, STATE_VERSION, Ids, Tokenizer, utf8
from lm_lightning.tokenization.byte_level import BYTE_OF_CHAR, byte_level_table, pre_tokenizer, transformers_bpe
from lm_lightning.tokenization.subword import SubwordTokenizer

log = logging.getLogger(__name__)

GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
MARKS_PATTERN = (
    r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}\x{200C}\x{200D}]++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++\z|\s+(?!\S)|\s"
)
"""GPT-2's pattern, but a word includes its combining marks and joiners, such as the vowel signs of Hindi."""
DIVIDER = "\U0010ffff"
"""A Unicode noncharacter. Texts are joined with it, so that one call encodes many."""
MAX_TOKEN_BYTES = 64
TRAINING_CHUNK = re.compile(r".{1,1000}(?:\Z|(?<=\S)(?=\s))|.{1,1000}", re.DOTALL)
"""The trainer's time is quadratic in a word's length. So it gets short chunks, cut at a word's end if possible."""


class RankTokenizer(SubwordTokenizer):
    """A tiktoken encoding.

    Args:
        name: The name shown in reports.
        pattern: The regular expression that splits text into words.
        tokens: The bytes of each id, empty for a special or unassigned one. A lower id is merged first.
        eos_id: The default document separator.
    """

    def __init__(self, name: str, pattern: str, tokens: list[bytes], eos_id: int | None) -> None:
        self.name, self.pattern, self.tokens, self.eos_id = name, pattern, tokens, eos_id
        self.vocab_size = len(tokens)
        # tiktoken panics if a token repeats or a byte is missing.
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
    def as_transformers(self) -> Any:
        if self.pattern not in (GPT2_PATTERN, MARKS_PATTERN):  # `tokenizers` matches other patterns differently
            return None
        return transformers_bpe(self, None if self.pattern == GPT2_PATTERN else self.pattern)

    @cached_property
    def _encoding(self) -> Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens) if token}
        special = {DIVIDER: self.vocab_size}
        return Encoding(self.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens=special)

    def _encode_chunks(self, chunks: list[str], continued: bool) -> list[Ids]:
        joined = DIVIDER.join(chunks)
        try:
            ids = self._encoding.encode_to_numpy(joined, allowed_special={DIVIDER}, disallowed_special=()).copy()
        except UnicodeEncodeError:
            for chunk in chunks:
                utf8(chunk)
            raise
        dividers = np.flatnonzero(ids == self.vocab_size).tolist()
        if len(dividers) >= len(chunks):  # a text contains the divider
            return [np.array(self._encoding.encode_ordinary(chunk), dtype=np.uint32) for chunk in chunks]
        return [ids[start + 1 : end] for start, end in pairwise([-1, *dividers, len(ids)])]


def train_bpe(texts: Iterable[str], vocab_size: int, *, keep_marks: bool = True) -> Tokenizer:
    """Learn a vocabulary: the 256 bytes, then the merges, then EOS. The same texts always give the same ids.

    Merges stay within words. `keep_marks=False` uses GPT-2's words, which end at every combining mark.
    """
    require(
        256 < vocab_size <= MAX_VOCAB_SIZE,
        f"--data.tokenizer bpe:{vocab_size} is out of range: the size must be from 257 (the bytes and a separator) "
        f"to {MAX_VOCAB_SIZE}",
    )

    def chunks() -> Iterator[str]:
        for text in texts:
            utf8(text)
            yield from TRAINING_CHUNK.findall(text)

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer(MARKS_PATTERN if keep_marks else None)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        initial_alphabet=list(BYTE_OF_CHAR),
        max_token_length=MAX_TOKEN_BYTES,
        show_progress=False,
    )
    backend.train_from_iterator(chunks(), trainer)
    tokens = [*byte_level_table(backend.get_vocab()), b""]
    if len(tokens) < vocab_size:
        log.info(f"The text has only enough distinct words for {len(tokens):,} of the {vocab_size:,} tokens asked for")
    return RankTokenizer(f"bpe:{vocab_size}", MARKS_PATTERN if keep_marks else GPT2_PATTERN, tokens, len(tokens) - 1)
