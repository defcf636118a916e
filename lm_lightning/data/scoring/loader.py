"""The loader for validation, test and predict."""

from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import numpy as np

from lm_lightning.batch import IGNORE, Batch
from lm_lightning.data.rank import Arrays, Rank, stack
from lm_lightning.errors import require

BLANK = {"targets": IGNORE, "bytes": 0, "is_text": False}
"""What turns a copy of a window into padding."""


class ScoringWindows(Protocol):
    """A list of windows of one shape, or anything else that has a length and can be iterated many times."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Arrays]: ...


class ScoringLoader:
    """Gives each window to one rank. All ranks get the same number of batches, padded with rows that score nothing."""

    def __init__(self, windows: ScoringWindows, batch_size: int, rank: Rank) -> None:
        require(len(windows), "The held-out text is too short to score: give more of it")
        self.windows, self.rank = windows, rank
        self.size = min(batch_size, -(-len(windows) // rank.count))  # a larger batch would only add padding

    def __len__(self) -> int:
        return -(-len(self.windows) // (self.size * self.rank.count))

    def __iter__(self) -> Iterator[Batch]:
        windows, total = iter(self.windows), self.size * self.rank.count
        while taken := list(islice(windows, total)):
            blank = {name: np.full_like(taken[0][name], value) for name, value in BLANK.items() if name in taken[0]}
            taken += [taken[0] | blank] * (total - len(taken))
            yield self.rank.batch(stack(taken[self.rank.rows(self.size)]))
