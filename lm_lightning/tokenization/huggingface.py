"""Hugging Face tokenizers, the bytes that their tokens stand for, and the files that a checkpoint keeps of them."""

import base64
import hashlib
import io
import json
import logging
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers

from lm_lightning.errors import require
from lm_lightning.tokenization.base import MAX_VOCAB_SIZE, STATE_VERSION, Ids, utf8
from lm_lightning.tokenization.bpe import BYTE_OF_CHAR
from lm_lightning.tokenization.subword import SubwordTokenizer

log = logging.getLogger(__name__)

EXTRAS = ("bos_token", "pad_token", "unk_token", "chat_template")
FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
ANCHOR = "\x01"
"""A character that merges with no other.

SentencePiece puts a space before every text. To encode the middle of a text, encode it after this character, and then
drop the character's ids.
"""

if hasattr(os, "register_at_fork"):  # The library's threads do not survive a fork, and a child would wait for them.
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class HuggingFaceTokenizer(SubwordTokenizer):
    """A Hugging Face tokenizer, with no template, padding, truncation or dropout.

    Args:
        name: The name shown in reports.
        eos_id: The default document separator.
        bos_id: The token that its template puts before a text.
        archive: Its `transformers` files, if it has any. See `pack`.
        model_vocab_size: The number of ids of the pretrained model that it belongs to, if any. Such a tokenizer
            cannot be exchanged for another, so text that it cannot spell gives a warning and not an error.
        definition: The text of its `tokenizer.json`, if its tokens stand for exact bytes, as in byte-level BPE and
            SentencePiece. Any other kind, such as WordPiece or one written in Python, is run by `transformers`.
        extras: Its chat template and the roles of its special tokens, for `as_transformers` when there is no archive.
    """

    decoding_errors = "replace"  # as the library does

    def __init__(
        self,
        name: str,
        eos_id: int | None,
        bos_id: int | None,
        archive: str | None,
        model_vocab_size: int | None,
        definition: str | None = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.definition, self.archive = name, definition, archive
        self.eos_id, self.bos_id, self.model_vocab_size = eos_id, bos_id, model_vocab_size
        self.extras = {key: value for key, value in (extras or {}).items() if key in EXTRAS and isinstance(value, str)}
        self._warned = False
        table = self._exact_bytes(json.loads(definition)) if definition else _decoded_bytes(self.as_transformers)
        if max(table) >= MAX_VOCAB_SIZE:
            raise ValueError(f"it has an id of {max(table):,}")
        self.tokens = [table.get(token, b"") for token in range(max(table) + 1)]
        self.vocab_size = len(self.tokens[:model_vocab_size])  # Gemma 3 has one more special token than its model
        require(
            not definition or self._backend.get_vocab_size(with_added_tokens=False) <= self.vocab_size,
            f"the tokenizer in {name} has {len(self.tokens)} ids, and does not fit its model's {model_vocab_size}",
        )

    def state(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in ("name", "eos_id", "bos_id", "archive", "model_vocab_size")}
        if self.definition:
            state |= {"kind": "huggingface", "definition": self.definition, "extras": self.extras}
        else:  # the fingerprint leaves out the archive, so a digest of the vocabulary stands for it
            vocabulary = [type(self.as_transformers).__name__, sorted(self.as_transformers.get_vocab().items())]
            state |= {"kind": "transformers", "digest": hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()}
        return {"version": STATE_VERSION} | state

    @cached_property
    def as_transformers(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if self.archive:
            with TemporaryDirectory() as folder:
                unpack(self.archive, folder)
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        backend = tokenizers.Tokenizer.from_str(self.definition or "")
        backend.no_padding()
        backend.no_truncation()
        eos = None if self.eos_id is None else backend.id_to_token(self.eos_id)
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, **self.extras)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        definition = json.loads(self.definition or "") | {"truncation": None, "padding": None, "post_processor": None}
        model = definition["model"]
        if model["type"] == "BPE":
            model["dropout"] = None
        if model["type"] == "Unigram":
            # A unigram model matches special tokens as ordinary pieces, so each is renamed to something no text has.
            for added in definition["added_tokens"]:
                if added["special"] and added["id"] < len(model["vocab"]):
                    added["content"] = model["vocab"][added["id"]][0] = f"\U0010ffff{added['content']}"
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        backend.encode_special_tokens = True  # the library's name for "treat them as text"
        return backend

    # Encoding

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        if self.definition:
            return super().encode_batch(texts)
        encoded = []
        for text in texts:
            size = len(utf8(text))
            ids = self.as_transformers.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            encoded.append(self.checked(ids))
            if self.byte_lengths[ids].sum() != size:
                self._warn_once("does not keep the exact bytes of a text")
        return encoded

    def _encode_chunks(self, chunks: list[str], continued: bool) -> list[Ids]:
        originals = [utf8(chunk) for chunk in chunks]
        anchor = ANCHOR if continued and self.added_bytes("a") else ""
        anchor_length = len(self._backend.encode(anchor).ids)
        encodings = self._backend.encode_batch_fast([anchor + chunk for chunk in chunks], add_special_tokens=False)
        encoded = []
        for original, encoding in zip(originals, encodings, strict=True):
            ids = encoding.ids[anchor_length:]
            encoded.append(self.checked(ids))
            spelled = self._spell(ids)
            if spelled not in (original, b" " + original):
                self._report_change(original.decode(), spelled.decode(errors="ignore"))
        return encoded

    def checked(self, ids: list[int]) -> Ids:
        """The ids as an array. Refuses an added token that has no row in the model's embedding."""
        array = np.array(ids, dtype=np.uint32)
        largest = array.max(initial=0)
        require(
            largest < self.vocab_size,
            f"The text has token {largest} of {self.name}, but the model has only {self.vocab_size} ids. "
            "Remove that added token from the text.",
        )
        return array

    def _report_change(self, text: str, spelled: str) -> None:
        """Refuse text that the tokens leave out, and warn of text that they change. Either would skew the score."""
        if not self.model_vocab_size:
            normalised = self._backend.normalizer.normalize_str(text) if self._backend.normalizer else text
            lost = "".join(filter(self._lacks, Counter(normalised) - Counter(spelled)))
            require(
                not lost,
                f"The tokenizer {self.name} has no token for {lost[:40]!r}, which would go unscored. "
                "Remove that text, or use a --data.tokenizer that covers every byte, such as gpt2.",
            )
        if not self._warned:
            text, spelled = text.removeprefix(" "), spelled.removeprefix(" ")
            at = len(commonprefix([text, spelled]))  # noqa: RUF071, as these are not paths
            nearby = slice(max(at - 10, 0), at + 10)
            self._warn_once(f"changes some text ({text[nearby]!a} becomes {spelled[nearby]!a})")

    def _lacks(self, char: str) -> bool:
        """Whether a character becomes the unknown token, or is dropped by a BPE model that has no such token."""
        splitter = self._backend.pre_tokenizer
        symbols = "".join(word for word, _ in splitter.pre_tokenize_str(char)) if splitter else char
        spellings = [self._backend.model.tokenize(symbol) for symbol in symbols]
        is_unknown = any(not self.tokens[token.id] for spelling in spellings for token in spelling)
        # SmolLM2's tokenizer drops a few control characters, and one in a stream should not end a run.
        return is_unknown or (not all(spellings) and (char.isprintable() or char in "\t\n"))

    def _warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"The tokenizer {self.name} {problem}. BPB counts the bytes of its tokens, "
                "so it is not quite comparable with another tokenizer's."
            )

    # From ids to bytes and text

    def added_bytes(self, text: str) -> int:
        if not (self.definition and text):
            return 0
        start = " " if text.startswith(" ") else "a"
        return int(self._spell(self._backend.encode(start).ids) == b" " + start.encode())

    def decode(self, ids: Iterable[int]) -> str:
        if self.definition:
            return super().decode(ids)
        return self.as_transformers.decode([int(token) for token in ids], skip_special_tokens=True)

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        if self.definition:
            yield from super().decode_stream(ids)
            return
        # A later token may change the spacing of an earlier one, so the text comes in one piece.
        whole, prompt = self.decode([*after, *ids]), self.decode(after)
        if text := whole.removeprefix(commonprefix([whole, prompt])):  # noqa: RUF071, as these are not paths
            yield text

    def _spell(self, ids: list[int]) -> bytes:
        return b"".join(map(self.tokens.__getitem__, ids))

    def _exact_bytes(self, definition: dict[str, Any]) -> dict[int, bytes]:
        """The bytes of each id, read from the notation of the `tokenizer.json`."""
        model, steps = definition["model"], list(_steps(definition))
        byte_level = any(step["type"] == "ByteLevel" for step in steps)
        spaces = [step["replacement"] for step in steps if step["type"] == "Metaspace"]
        replacements = [step for step in steps if step["type"] == "Replace"]
        spaces += [step["content"] for step in replacements if step["pattern"] == {"String": " "}]
        require(
            keeps_spaces(definition),
            f"The tokenizer {self.name} drops the spaces between words, so its tokens cannot be counted in bytes. "
            "Choose a byte-level or SentencePiece one, such as gpt2.",
        )

        def bytes_of(piece: str) -> bytes:
            if byte_level and all(char in BYTE_OF_CHAR for char in piece):
                return bytes(map(BYTE_OF_CHAR.__getitem__, piece))
            if model.get("byte_fallback") and (match := FALLBACK_BYTE.fullmatch(piece)):
                return bytes.fromhex(match[1])
            return (piece.replace(spaces[0], " ") if spaces else piece).encode()

        table = {token: bytes_of(piece) for piece, token in self._backend.get_vocab(with_added_tokens=False).items()}
        for token, added in self._backend.get_added_tokens_decoder().items():
            as_text = added.content.encode() if byte_level else bytes_of(added.content)
            table[token] = b"" if added.special else as_text
        unknown = self._backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        if unknown is not None:
            table[unknown] = b""
        return table


def _decoded_bytes(library: Any) -> dict[int, bytes]:
    """The bytes that each id adds to a decoded text. A token at either end may lose a space, so it gets neighbours."""
    pieces = {token: piece for piece, token in library.get_vocab().items()}
    table = dict.fromkeys(pieces, b"")
    ordinary = pieces.keys() - set(library.all_special_ids)
    candidates = [*library.encode("a", add_special_tokens=False)[:1], max(ordinary)]
    neighbour = next(pieces[token] for token in candidates if token in ordinary)
    one, two = (library.convert_tokens_to_string([neighbour] * count) for count in (1, 2))
    for token in ordinary:
        text = library.convert_tokens_to_string([neighbour, pieces[token], neighbour])
        added = text[len(one) :][: len(text) - len(two)]
        table[token] = added.replace("\ufffd", "?").encode() or b"?"  # "?" is one byte of a longer character
    return table


def keeps_spaces(definition: dict[str, Any]) -> bool:
    """Whether a `tokenizer.json` has the spaces in its tokens. WordPiece and word-level models do not."""
    model = definition["model"]
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    return not marks_words and model["type"] != "WordLevel"


def id_rules(definition: str) -> list[Any]:
    """The parts of a `tokenizer.json` that decide the ids, without settings that are off or only affect offsets."""

    def without_defaults(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value and key != "trim_offsets"}

    parsed = json.loads(definition)
    return [without_defaults(part) for part in (parsed["model"], *_steps(parsed), *parsed["added_tokens"])]


def _steps(definition: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield every normaliser and pre-tokenizer, also those inside a sequence."""
    waiting = [definition.get("normalizer"), definition.get("pre_tokenizer")]
    while waiting:
        if step := waiting.pop():
            waiting += step.get("normalizers", []) + step.get("pretokenizers", [])
            if step["type"] != "Sequence":
                yield step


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
