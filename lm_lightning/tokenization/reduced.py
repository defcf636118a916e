"""A vocabulary cut down to the tokens that a corpus uses."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.base import STATE_VERSION, Ids, Tokenizer

PAD, SEP, EOS = 0, 1, 2
FIRST_KEPT = 3
NOT_KEPT = PAD
"""Marks a base id that was not kept. Text never encodes to PAD, so the value is free."""


class ReducedTokenizer(Tokenizer):
    """Ids 0, 1 and 2 are PAD, SEP and EOS; the used tokens follow in ascending order, then the missing bytes.

    Any other token is spelled with as few kept tokens as possible, so that every byte of a text is scored.

    Args:
        base: The full tokenizer.
        used_tokens: The base ids to keep.
        add_bytes: Also keep a token for every byte. Without them, text that cannot be spelled is refused.
    """

    def __init__(self, base: Tokenizer, used_tokens: Sequence[int], *, add_bytes: bool = True) -> None:
        kept = np.unique(np.asarray(used_tokens, dtype=np.int64)).tolist()
        require(
            not kept or (kept[0] >= 0 and kept[-1] < base.vocab_size),
            f"A reduced vocabulary can keep only ids from 0 to {base.vocab_size - 1}, which are those of {base.name}",
        )
        self.base, self.used_tokens, self.add_bytes = base, kept, add_bytes
        if add_bytes:
            singles = {base.token_bytes(token): token for token in np.flatnonzero(base.byte_lengths == 1).tolist()}
            kept = kept + sorted(singles[byte] for byte in singles.keys() - set(map(base.token_bytes, kept)))
        self._kept = kept
        self._spellings: dict[int, list[int]] = {}
        self.name = f"{base.name} (reduced)"
        self.vocab_size = FIRST_KEPT + len(kept)
        self.eos_id = EOS

    def state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "kind": "reduced",
            "base": self.base.state(),
            "used_tokens": list(self.used_tokens),
            "add_bytes": self.add_bytes,
        }

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [self.reduce(ids) for ids in self.base.encode_batch(texts)]

    def reduce(self, base_ids: NDArray[np.integer]) -> Ids:
        """Map base ids, EOS included, to reduced ids. A token that was not kept becomes several ids."""
        ids = self._from_base[base_ids]
        if ids.all():
            return ids
        missing = ids == NOT_KEPT
        spellings = [self._spell(token) for token in base_ids[missing].tolist()]

        # Make room for each spelling, and then fill the gaps.
        counts = np.ones(len(ids), dtype=np.int64)
        counts[missing] = [len(spelling) for spelling in spellings]
        ids = np.repeat(ids, counts)
        ids[ids == NOT_KEPT] = [token for spelling in spellings for token in spelling]
        return ids

    def spelled_bytes(self, text: str) -> int:
        ids = self.base.encode_batch([text])[0]
        return int(self.base.byte_lengths[ids[self._from_base[ids] == NOT_KEPT]].sum())

    def added_bytes(self, text: str) -> int:
        return self.base.added_bytes(text)

    def token_bytes(self, token: int) -> bytes:
        return self.base.token_bytes(self._kept[token - FIRST_KEPT]) if FIRST_KEPT <= token < self.vocab_size else b""

    @cached_property
    def _from_base(self) -> Ids:
        table = np.full(self.base.vocab_size, NOT_KEPT, dtype=np.uint32)
        table[self._kept] = np.arange(FIRST_KEPT, self.vocab_size)
        if self.base.eos_id is not None and not self.base.token_bytes(self.base.eos_id):
            table[self.base.eos_id] = EOS
        return table

    @cached_property
    def _from_bytes(self) -> dict[bytes, int]:
        return {self.token_bytes(token): token for token in range(FIRST_KEPT, self.vocab_size)}

    def _spell(self, base_id: int) -> list[int]:
        """Find the shortest sequence of kept tokens with the same bytes, by dynamic programming."""
        if base_id in self._spellings:
            return self._spellings[base_id]
        data = self.base.token_bytes(base_id)
        shortest: dict[int, list[int]] = {0: []}  # by the number of bytes spelled
        for end in range(1, len(data) + 1):
            pieces = ((ids, self._from_bytes.get(data[start:end])) for start, ids in shortest.items())
            if ways := [[*ids, piece] for ids, piece in pieces if piece is not None]:
                shortest[end] = min(ways, key=len)
        if not shortest.get(len(data)):
            what = repr(data.decode(errors="backslashreplace")) if data else f"the special token {base_id}"
            raise UserError(
                f"The reduced vocabulary cannot spell {what}: it has only the tokens of the text it was made from. "
                "If the checkpoint came from `convert`, convert it again with --add_bytes."
            )
        return self._spellings.setdefault(base_id, shortest[len(data)])
