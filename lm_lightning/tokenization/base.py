"""The interface that every tokenizer has."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]


class Tokenizer(ABC):
    """Text to ids and back. Text that spells a special token is ordinary text, and no special id is ever added."""

    name: str
    vocab_size: int
    """The largest id plus one."""
    eos_id: int | None
    """The default document separator."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        """Encode each text on its own, on all cores, in time linear in its length."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes that an id stands for: empty for a special or unassigned id."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Everything `tokenizer_from_state` needs with no network, in types that load with `weights_only=True`."""

    @property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers that give equal ids."""
        raise NotImplementedError

    @property
    def byte_lengths(self) -> NDArray[np.int64]:
        """`len(token_bytes(i))` for every id."""
        raise NotImplementedError

    def spelled_bytes(self, text: str) -> int:
        """How many bytes of the text a reduced vocabulary has to spell in smaller pieces."""
        return 0

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes(int(token)) for token in ids).decode(errors="replace")

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Decode ids as they arrive, and give out whole characters only."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        for token in ids:
            if text := decoder.decode(self.token_bytes(token)):
                yield text
