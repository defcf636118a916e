"""Tokenizers that `transformers.AutoTokenizer` loads: how a checkpoint stores one, and a wrapper for any kind."""

import base64
import hashlib
import io
import json
import logging
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm_lightning.tokenization.base import STATE_VERSION, Ids, Tokenizer, utf8

log = logging.getLogger(__name__)


def pack(library: Any, sentencepiece_file: Path | None) -> str:
    """Zip the files of a `transformers` tokenizer, as base64. llama.cpp's converter reads `tokenizer.model`."""
    buffer = io.BytesIO()
    with TemporaryDirectory() as folder, zipfile.ZipFile(buffer, "w") as archive:
        library.save_pretrained(folder)
        files = {file.relative_to(folder).as_posix(): file for file in sorted(Path(folder).rglob("*.*"))}
        if sentencepiece_file:
            files["tokenizer.model"] = sentencepiece_file
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack(archive: str, folder: str | Path) -> None:
    zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).extractall(folder)


def load_archive(archive: str) -> Any:
    from transformers import AutoTokenizer

    with TemporaryDirectory() as folder:
        unpack(archive, folder)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


class TransformersTokenizer(Tokenizer):
    """A pretrained model's tokenizer whose tokens are not exact bytes, such as WordPiece or one written in Python.

    `transformers` does all the encoding and decoding. A token's bytes are those that it adds to a decoded text.
    """

    archive: str

    def __init__(self, name: str, archive: str, eos_id: int | None, bos_id: int | None, model_vocab_size: int) -> None:
        self.name, self.archive, self.eos_id, self.bos_id = name, archive, eos_id, bos_id
        vocab = sorted(self.as_transformers.get_vocab().items())
        self.vocab_size = min(max(token for _, token in vocab) + 1, model_vocab_size)
        self._digest = hashlib.sha256(json.dumps([type(self.as_transformers).__name__, vocab]).encode()).hexdigest()
        self._warned = False

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "kind": "transformers",
            "name": self.name,
            "archive": self.archive,
            "digest": self._digest,
            "eos_id": self.eos_id,
            "bos_id": self.bos_id,
            "model_vocab_size": self.vocab_size,
        }

    @cached_property
    def as_transformers(self) -> Any:
        return load_archive(self.archive)

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        encoded = []
        for text in texts:
            size = len(utf8(text))
            ids = self.as_transformers.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            encoded.append(self._checked(ids))
            if not self._warned and self.byte_lengths[ids].sum() != size:
                self._warned = True
                log.warning(
                    f"The tokenizer {self.name} does not keep the exact bytes of a text. BPB counts the bytes of the "
                    "decoded tokens, so it is not comparable with another tokenizer's."
                )
        return encoded

    def token_bytes(self, token: int) -> bytes:
        return self._tokens[token] if 0 <= token < self.vocab_size else b""

    def decode(self, ids: Iterable[int]) -> str:
        return self.as_transformers.decode([int(token) for token in ids], skip_special_tokens=True)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text in one piece, because a later token may change the spacing of an earlier one."""
        whole, prompt = self.decode([*after, *ids]), self.decode(after)
        if text := whole[len(commonprefix([whole, prompt])) :]:  # noqa: RUF071, as these are not paths
            yield text

    @cached_property
    def _tokens(self) -> list[bytes]:
        """Decode each token between two ordinary ones, because a token at either end of a text may lose a space."""
        library, tokens = self.as_transformers, [b""] * self.vocab_size
        special = set(library.all_special_ids)
        vocab = {token: string for string, token in library.get_vocab().items() if token not in special}
        word = vocab.get(next(iter(library.encode("a", add_special_tokens=False)), -1), vocab[max(vocab)])
        one, two = (library.convert_tokens_to_string([word] * count) for count in (1, 2))
        for token in vocab.keys() & range(self.vocab_size):
            text = library.convert_tokens_to_string([word, vocab[token], word])
            added = text[len(one) :][: len(text) - len(two)]
            tokens[token] = added.replace("\ufffd", "?").encode() or b"?"  # "?" is one byte of a longer character
        return tokens
