"""The interface of every tokenizer."""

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
MAX_VOCAB_SIZE = 1 << 24
END_OF_TEXT = "<|endoftext|>"
NOT_IN_FINGERPRINT = {"name", "extras", "archive", "bos_id", "model_vocab_size"}
"""The keys of a state that do not change the ids that `encode` returns."""


class Tokenizer(ABC):
    """Turns text into ids and back. `encode` adds no special id, and reads the name of a special token as text."""

    name: str
    vocab_size: int
    """The largest id plus one."""
    eos_id: int | None
    """The default document separator."""
    bos_id: int | None = None
    """The token that the model expects before every text, if any. Callers add it: `encode` does not."""
    archive: str | None = None
    """The tokenizer's `transformers` files, if it was loaded from such files. See `huggingface.pack`."""
    chat_template: str | None = None
    """The Jinja template that the model was fine-tuned with, if it was. See `chat.ChatTemplate`."""
    new_tokens: Sequence[str] = ()
    """The tokens that the user added. A message may spell these, even if they are special."""
    decoding_errors = "ignore"
    """What `decode_stream` does with bytes that are not valid UTF-8."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        """Encode each text separately."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes that an id stands for: empty for a special or unassigned id."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain data from which `tokenizer_from_state` rebuilds the tokenizer with no network."""

    def stored(self) -> dict[str, Any]:
        """What a checkpoint keeps: the state, with any chat template and new tokens."""
        extras = {"chat_template": self.chat_template, "new_tokens": list(self.new_tokens)}
        return self.state() | {key: value for key, value in extras.items() if value}

    @cached_property
    def as_transformers(self) -> Any:
        """The same tokenizer as a stock `transformers` object, or None if that library cannot express it."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for tokenizers that give equal ids."""
        return hashlib.sha256(json.dumps(_id_settings(self.state()), sort_keys=True).encode()).hexdigest()

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        """`len(token_bytes(i))` for every id."""
        return np.array([len(self.token_bytes(token)) for token in range(self.vocab_size)], dtype=np.int64)

    def added_bytes(self, text: str) -> int:
        """The number of bytes that encoding adds to the text, such as the space that SentencePiece puts in front."""
        return 0

    def spelled_bytes(self, text: str) -> int:
        """The number of bytes of the text that a reduced vocabulary has to spell with smaller tokens."""
        return 0

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Decode a whole text, without the space that SentencePiece put in front of it."""
        text = b"".join(self.token_bytes(int(token)) for token in ids).decode(errors="replace")
        return text.removeprefix(" " * self.added_bytes("a"))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Decode ids as they arrive, in whole characters. They continue the prompt `after`, so a first space stays."""
        decoder = codecs.getincrementaldecoder("utf-8")(self.decoding_errors)
        for token in ids:
            if text := decoder.decode(self.token_bytes(int(token))):
                yield text
        if text := decoder.decode(b"", final=True):
            yield text

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached properties out of a pickle. They are large, and some lose settings when pickled."""
        cls = type(self)
        return {key: value for key, value in vars(self).items() if type(getattr(cls, key, None)) is not cached_property}


def utf8(text: str) -> bytes:
    """Encode text as UTF-8. Refuse half of a surrogate pair, which JSON or a file name can put in a str."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(error.start - 20, 0) : error.end + 20]
        raise UserError(
            f"The text is not valid Unicode: it has a lone surrogate, {text[error.start]!a}, in {nearby!a}. Remove it."
        ) from None


def _id_settings(state: dict[str, Any]) -> dict[str, Any]:
    kept = state.keys() - NOT_IN_FINGERPRINT
    return {key: _id_settings(state[key]) if isinstance(state[key], dict) else state[key] for key in kept}
