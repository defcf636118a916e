"""The special tokens that a corpus puts around its documents."""

from dataclasses import dataclass
from typing import Self

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization import Tokenizer


@dataclass(frozen=True)
class Markers:
    """The tokens in a window that stand for no text."""

    separator: int
    insert: str  # where a document gets the separator: before, after or none
    bos: int | None = None  # starts every window, for a model that needs it

    @classmethod
    def of(cls, tokenizer: Tokenizer, separator_id: int | None, insert: str, rules: int) -> Self:
        separator = tokenizer.eos_id if separator_id is None else separator_id
        if separator is None:
            raise UserError(f"{tokenizer.name} has no end-of-text token: give a separator as --data.separator_id")
        require(
            0 <= separator < tokenizer.vocab_size,
            f"--data.separator_id {separator} is not an id of {tokenizer.name}: use 0 to {tokenizer.vocab_size - 1}",
        )
        return cls(separator, insert, tokenizer.bos_id if rules >= 2 else None)

    @property
    def inserted_separator(self) -> int | None:
        return None if self.insert == "none" else self.separator

    @property
    def document_bos(self) -> int | None:
        """The BOS that starts each document and is never a target. None if the separator is that same token."""
        return None if self.bos == self.inserted_separator else self.bos
