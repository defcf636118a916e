"""Any `tokenizer.json` whose tokens stand for bytes: byte-level BPE, and SentencePiece's BPE and unigram models."""

import json
import logging
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tokenizers

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.auto import load_archive
from lm_lightning.tokenization.base import MAX_VOCAB_SIZE, STATE_VERSION, Ids, utf8
from lm_lightning.tokenization.byte_level import BYTE_OF_CHAR
from lm_lightning.tokenization.subword import SubwordTokenizer

log = logging.getLogger(__name__)

EXTRAS = ("bos_token", "pad_token", "unk_token", "chat_template")
FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

if hasattr(os, "register_at_fork"):  # The library's threads do not survive a fork, and a child would wait for them.
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class HuggingFaceTokenizer(SubwordTokenizer):
    """A tokenizer of the `tokenizers` library, with no template, padding, truncation or dropout.

    Args:
        name: The name shown in reports.
        definition: The text of its `tokenizer.json`.
        eos_id: The default document separator.
        extras: Its chat template and the roles of its special tokens, for `as_transformers` when there is no archive.
        bos_id: The token that its template puts before a text.
        archive: Its `transformers` files.
        model_vocab_size: The number of ids of the pretrained model that it belongs to, if any. Such a tokenizer
            cannot be exchanged for another, so text that it cannot spell gives a warning and not an error.
    """

    decoding_errors = "replace"  # as the library does

    def __init__(
        self,
        name: str,
        definition: str,
        eos_id: int | None,
        extras: dict[str, Any],
        bos_id: int | None = None,
        archive: str | None = None,
        model_vocab_size: int | None = None,
    ) -> None:
        self.name, self.definition, self.archive = name, definition, archive
        self.eos_id, self.bos_id, self.model_vocab_size = eos_id, bos_id, model_vocab_size
        self.extras = {key: extras[key] for key in EXTRAS if isinstance(extras.get(key), str)}
        self.tokens = self._read_tokens()
        self.vocab_size = len(self.tokens[:model_vocab_size])  # Gemma 3 has one more special token than its model
        self._warned = False
        require(
            self._backend.get_vocab_size(with_added_tokens=False) <= self.vocab_size,
            f"the tokenizer in {name} has {len(self.tokens)} ids, and does not fit its model's {model_vocab_size}",
        )

    def state(self) -> dict[str, Any]:
        keys = ("name", "definition", "eos_id", "extras", "bos_id", "archive", "model_vocab_size")
        return {"version": STATE_VERSION, "kind": "huggingface"} | {key: getattr(self, key) for key in keys}

    @cached_property
    def as_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        if self.archive:
            return load_archive(self.archive)
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()
        eos = None if self.eos_id is None else backend.id_to_token(self.eos_id)
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, **self.extras)

    def added_bytes(self, text: str) -> int:
        start = text[:1] if text.startswith(" ") else "a" * bool(text)
        return int(self._spell(self._backend.encode(start).ids) == b" " + start.encode())

    def _encode_chunks(self, chunks: list[str], continued: bool) -> list[Ids]:
        originals = [utf8(chunk) for chunk in chunks]
        backend = self._continuing_backend if continued else self._backend
        encoded = [encoding.ids for encoding in backend.encode_batch_fast(chunks, add_special_tokens=False)]
        arrays = [self._checked(ids) for ids in encoded]
        for original, ids in zip(originals, encoded, strict=True):
            if (spelled := self._spell(ids)) != original and spelled != b" " + original:
                self._report_loss(original, spelled, ids)
        return arrays

    def _spell(self, ids: list[int]) -> bytes:
        return b"".join(map(self.tokens.__getitem__, ids))

    def _report_loss(self, original: bytes, spelled: bytes, ids: list[int]) -> None:
        """Refuse text that the tokens leave out, and warn of text that they change. Either would skew the score."""
        if not self.model_vocab_size and (self._marking_backend or not self.byte_lengths[ids].all()):
            text = original.decode()
            encoding = (self._marking_backend or self._backend).encode(text)
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                lost = text[start:end]
                # SmolLM2's tokenizer lacks a few control characters, and one in a stream should not end a run.
                matters = token < self.vocab_size or any(char.isprintable() or char in "\t\n" for char in lost)
                if matters and not (token < self.vocab_size and self.tokens[token]):
                    raise UserError(
                        f"The tokenizer {self.name} has no token for {lost[:40]!r}, which would go "
                        "unscored. Remove that text, or use a --data.tokenizer that covers every byte, such as gpt2."
                    )
        if not self._warned:
            self._warned = True
            original, spelled = original.removeprefix(b" "), spelled.removeprefix(b" ")
            at = next((i for i, (a, b) in enumerate(zip(original, spelled, strict=False)) if a != b), len(spelled))
            before, after = (data[max(at - 10, 0) : at + 10].decode(errors="ignore") for data in (original, spelled))
            log.warning(
                f"The tokenizer {self.name} changes some text ({before!a} becomes {after!a}). "
                "The model is scored on the changed text, so its BPB is not quite comparable with another tokenizer's."
            )

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return _build(json.loads(self.definition))

    @cached_property
    def _marking_backend(self) -> tokenizers.Tokenizer | None:
        """BPE with no unknown token drops what it cannot spell. This copy marks such text with a new id."""
        definition = json.loads(self.definition)
        model = definition["model"]
        if model.get("type", "BPE") != "BPE" or model.get("unk_token"):
            return None
        model["unk_token"] = "\0unknown"
        model["vocab"] |= {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        model["vocab"][model["unk_token"]] = self.vocab_size
        return _build(definition)

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        """The same tokenizer, except that it puts no space in front of its input."""
        if not self.added_bytes("a"):
            return self._backend
        definition = json.loads(self.definition)
        for step in _steps(definition):
            if step["type"] == "Prepend":
                step["prepend"] = ""
            elif step["type"] == "Metaspace":
                step["prepend_scheme"] = "never"
                step.pop("add_prefix_space", None)
            elif step["type"] == "ByteLevel":
                step["add_prefix_space"] = False
        return _build(definition)

    def _read_tokens(self) -> list[bytes]:
        definition = json.loads(self.definition)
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
        if max(table) >= MAX_VOCAB_SIZE:
            raise ValueError(f"it has an id of {max(table):,}")
        return [table.get(token, b"") for token in range(max(table) + 1)]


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


def _build(definition: dict[str, Any]) -> tokenizers.Tokenizer:
    definition.update(truncation=None, padding=None, post_processor=None)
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
