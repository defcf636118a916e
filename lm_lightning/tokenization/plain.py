"""Tokenizers that need no vocabulary file: UTF-8 bytes, and the symbols of a generated corpus."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lm_lightning.errors import require
from lm_lightning.tokenization.base import MAX_VOCAB_SIZE, STATE_VERSION, Ids, Tokenizer, utf8
from lm_lightning.tokenization.bpe import transformers_bpe


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are bytes, and 256 is the separator."""

    name = "bytes"
    vocab_size = 257
    eos_id = 256

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(utf8(text), dtype=np.uint8).astype(np.uint32) for text in texts]

    def token_bytes(self, token: int) -> bytes:
        return bytes([token]) if 0 <= token < 256 else b""

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "kind": "bytes"}

    @cached_property
    def as_transformers(self) -> Any:
        return transformers_bpe(self)


class SymbolTokenizer(Tokenizer):
    """Writes each id as its number, so the text `3 17 0` is the ids 3, 17 and 0. Id 0 is the separator."""

    name = "symbols"
    eos_id = 0

    def __init__(self, vocab_size: int) -> None:
        require(0 < vocab_size <= MAX_VOCAB_SIZE, f"a vocabulary holds 1 to {MAX_VOCAB_SIZE} ids, not {vocab_size}")
        self.vocab_size = vocab_size

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array([self._id(word) for word in text.split()], dtype=np.uint32) for text in texts]

    def _id(self, word: str) -> int:
        require(
            word.isdecimal() and len(word) < 10 and int(word) < self.vocab_size,
            f"this model was trained on a probe, and reads numbers from 0 to {self.vocab_size - 1}, not {word[:20]!r}",
        )
        return int(word)

    def token_bytes(self, token: int) -> bytes:
        return f" {token}".encode()

    def added_bytes(self, text: str) -> int:
        return 1

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "kind": "symbols", "vocab_size": self.vocab_size}
