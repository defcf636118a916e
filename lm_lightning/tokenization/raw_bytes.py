"""Text as its UTF-8 bytes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lm_lightning.tokenization.base import STATE_VERSION, Ids, Tokenizer, utf8
from lm_lightning.tokenization.byte_level import transformers_bpe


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
        return transformers_bpe(self, None)
