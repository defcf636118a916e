"""The interface that every tokenizer has."""

import codecs
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.errors import UserError

Ids = NDArray[np.uint32]
STATE_VERSION = 1


class Tokenizer(ABC):
    """Text to ids and back. Text that spells a special token is ordinary text, and no special id is ever added."""

    name: str
    vocab_size: int
    """The largest id plus one."""
    eos_id: int | None
    """The default document separator."""
    bos_id: int | None = None
    """The token that the model expects before every text, if any. Callers add it: `encode` does not."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        """Encode each text on its own, on all cores, in time linear in its length."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes that an id stands for: empty for a special or unassigned id."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Everything `tokenizer_from_state` needs with no network, in types that load with `weights_only=True`."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers that give equal ids."""
        return hashlib.sha256(json.dumps(_essence(self.state()), sort_keys=True).encode()).hexdigest()

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        """`len(token_bytes(i))` for every id."""
        return np.array([len(self.token_bytes(token)) for token in range(self.vocab_size)], dtype=np.int64)

    def added_bytes(self, text: str) -> int:
        """How many bytes of the text's first token are not in the text: the space that SentencePiece puts in front."""
        return 0

    def spelled_bytes(self, text: str) -> int:
        """How many bytes of the text a reduced vocabulary has to spell in smaller pieces."""
        return 0

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Decode a text from its start. `decode_stream` is for a continuation, whose first space is its own."""
        text = b"".join(self.token_bytes(int(token)) for token in ids).decode(errors="replace")
        return text.removeprefix(" " * self.added_bytes("a"))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Decode ids as they arrive, and give out whole characters only."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        for token in ids:
            if text := decoder.decode(self.token_bytes(int(token))):
                yield text

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached: it is large, or it belongs to a library that does not pickle it whole."""
        cls = type(self)
        return {key: value for key, value in vars(self).items() if type(getattr(cls, key, None)) is not cached_property}


def utf8(text: str) -> bytes:
    """The bytes of a text. Half of a surrogate pair, which JSON and file names can smuggle into a str, has none."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(error.start - 20, 0) : error.end + 20]
        raise UserError(
            f"The text is not valid Unicode: it has a lone surrogate, {text[error.start]!a}, in {nearby!a}. Remove it."
        ) from None


def _essence(state: dict[str, Any]) -> dict[str, Any]:
    """A state without what has no effect on the ids."""
    kept = state.keys() - {"name", "extras"}
    return {key: _essence(state[key]) if isinstance(state[key], dict) else state[key] for key in kept}
