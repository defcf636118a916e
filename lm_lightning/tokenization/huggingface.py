"""Any `tokenizer.json` whose tokens stand for bytes: byte-level BPE, and SentencePiece's BPE and unigram models."""

import json
import logging
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.base import STATE_VERSION, Ids, utf8
from lm_lightning.tokenization.subword import BYTE_OF_CHAR, SubwordTokenizer

if TYPE_CHECKING:
    import tokenizers

log = logging.getLogger(__name__)

MAX_VOCAB_SIZE = 1 << 24
EXTRAS = ("bos_token", "pad_token", "unk_token", "chat_template")
FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

if hasattr(os, "register_at_fork"):  # The library's own threads do not survive a fork, and a child would wait for them.
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class HuggingFaceTokenizer(SubwordTokenizer):
    """A tokenizer of the `tokenizers` library, with no template, padding, truncation or dropout.

    Args:
        name: What reports call it.
        definition: The text of its `tokenizer.json`.
        eos_id: The default document separator.
        extras: Its chat template and the roles of its special tokens, which are kept for export alone.
    """

    def __init__(self, name: str, definition: str, eos_id: int | None, extras: dict[str, str]) -> None:
        self.name, self.definition, self.eos_id = name, definition, eos_id
        self.extras = {key: extras[key] for key in EXTRAS if isinstance(extras.get(key), str)}
        self.tokens = self._read_tokens()
        self.vocab_size = len(self.tokens)
        self._warned = False

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "HuggingFaceTokenizer":
        return cls(state["name"], state["definition"], state["eos_id"], state.get("extras", {}))

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "kind": "huggingface",
            "name": self.name,
            "definition": self.definition,
            "eos_id": self.eos_id,
            "extras": self.extras,
        }

    def added_bytes(self, text: str) -> int:
        start = text[:1] if text.startswith(" ") else "a" * bool(text)
        return int(self._spell(self._backend.encode(start).ids) == b" " + start.encode())

    def _encode_pieces(self, pieces: list[str], continued: bool) -> list[Ids]:
        originals = [utf8(piece) for piece in pieces]
        backend = self._continuing_backend if continued else self._backend
        encoded = [encoding.ids for encoding in backend.encode_batch_fast(pieces, add_special_tokens=False)]
        arrays = [np.array(ids, dtype=np.uint32) for ids in encoded]
        for original, ids in zip(originals, encoded, strict=True):
            if (spelled := self._spell(ids)) != original and spelled != b" " + original:
                self._report_loss(original, spelled, ids)
        return arrays

    def _spell(self, ids: list[int]) -> bytes:
        return b"".join(map(self.tokens.__getitem__, ids))

    def _report_loss(self, original: bytes, spelled: bytes, ids: list[int]) -> None:
        """A model that is asked for less than the text gets a better score than it has earned."""
        if self._marking_backend or not self.byte_lengths[ids].all():
            text = original.decode()
            encoding = (self._marking_backend or self._backend).encode(text)
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                lost = text[start:end]
                # SmolLM2's has no tokens for a few control characters, and one in a stream should not end a run.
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
    def _backend(self) -> "tokenizers.Tokenizer":
        return _build(json.loads(self.definition))

    @cached_property
    def _marking_backend(self) -> "tokenizers.Tokenizer | None":
        """BPE with no unknown token drops what it cannot spell. This copy gives such text an id past the last."""
        definition = json.loads(self.definition)
        model = definition["model"]
        if model.get("type", "BPE") != "BPE" or model.get("unk_token"):
            return None
        model["unk_token"] = "\0unknown"
        model["vocab"] |= {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        model["vocab"][model["unk_token"]] = self.vocab_size
        return _build(definition)

    @cached_property
    def _continuing_backend(self) -> "tokenizers.Tokenizer":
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
        spaces += [
            step["content"] for step in steps if step["type"] == "Replace" and step["pattern"] == {"String": " "}
        ]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        require(
            not marks_words and model["type"] != "WordLevel",
            f"The tokenizer {self.name} drops the spaces between words, so its tokens cannot be counted in bytes. "
            "Choose a byte-level or SentencePiece one, such as gpt2.",
        )

        def piece_bytes(piece: str) -> bytes:
            if byte_level and all(char in BYTE_OF_CHAR for char in piece):
                return bytes(map(BYTE_OF_CHAR.__getitem__, piece))
            if model.get("byte_fallback") and (match := FALLBACK_BYTE.fullmatch(piece)):
                return bytes.fromhex(match[1])
            return (piece.replace(spaces[0], " ") if spaces else piece).encode()

        table = {token: piece_bytes(piece) for piece, token in self._backend.get_vocab(with_added_tokens=False).items()}
        for token, added in self._backend.get_added_tokens_decoder().items():
            as_text = added.content.encode() if byte_level else piece_bytes(added.content)
            table[token] = b"" if added.special else as_text
        unknown = self._backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        if unknown is not None:
            table[unknown] = b""
        if max(table) >= MAX_VOCAB_SIZE:
            raise ValueError(f"it has an id of {max(table):,}")
        return [table.get(token, b"") for token in range(max(table) + 1)]


def _steps(definition: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every normaliser and pre-tokenizer, with sequences opened."""
    waiting = [definition.get("normalizer"), definition.get("pre_tokenizer")]
    while waiting:
        if step := waiting.pop():
            waiting += step.get("normalizers", []) + step.get("pretokenizers", [])
            yield step


def _build(definition: dict[str, Any]) -> "tokenizers.Tokenizer":
    import tokenizers

    definition.update(truncation=None, padding=None, post_processor=None)
    model = definition["model"]
    if model["type"] == "BPE":
        model["dropout"] = None
    if model["type"] == "Unigram":
        # A unigram model finds a special token in text by itself, so each gets a name that no text has.
        for added in definition["added_tokens"]:
            if added["special"] and added["id"] < len(model["vocab"]):
                added["content"] = model["vocab"][added["id"]][0] = f"\U0010ffff{added['content']}"
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.encode_special_tokens = True  # the library's name for "treat them as text"
    return backend
