"""Byte-level BPE, run by tiktoken: its own encodings, vocabularies trained on a corpus, and their export."""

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
from tokenizers import Regex, pre_tokenizers

from lm_lightning.errors import require
from lm_lightning.tokenization.base import END_OF_TEXT, MAX_VOCAB_SIZE, STATE_VERSION, Ids, Tokenizer, utf8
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

# The files of byte-level BPE write each byte as one printable character. Visible Latin-1 bytes stand for themselves,
# and the others take the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
CHAR_OF_BYTE = {byte: char for char, byte in BYTE_OF_CHAR.items()}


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
        return transformers_bpe(self, self.pattern)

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


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn a vocabulary: the 256 bytes, then the merges, then EOS. The same texts always give the same ids."""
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
    backend.pre_tokenizer = _pre_tokenizer(MARKS_PATTERN)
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
    return RankTokenizer(f"bpe:{vocab_size}", MARKS_PATTERN, tokens, len(tokens) - 1)


def printed(data: bytes) -> str:
    """Write a token's bytes as printable characters."""
    return "".join(map(CHAR_OF_BYTE.__getitem__, data))


def byte_level_table(vocab: dict[str, int]) -> list[bytes]:
    """The bytes of each token, in order of id. The ids must have no gaps."""
    return [bytes(map(BYTE_OF_CHAR.__getitem__, token)) for token in sorted(vocab, key=vocab.__getitem__)]


def _pre_tokenizer(pattern: str) -> Any:
    """Split text into words of printable characters."""
    if pattern == GPT2_PATTERN:  # the library's own pattern
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def transformers_bpe(tokenizer: Tokenizer, pattern: str = GPT2_PATTERN) -> Any:
    """Build a `transformers` tokenizer that merges as tiktoken does: any two neighbours that form a token."""
    from transformers import PreTrainedTokenizerFast

    vocab = {printed(data): token for token in range(tokenizer.vocab_size) if (data := tokenizer.token_bytes(token))}
    halves = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    if tokenizer.eos_id is not None:
        vocab[END_OF_TEXT] = tokenizer.eos_id
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = _pre_tokenizer(pattern), tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT if END_OF_TEXT in vocab else None)
