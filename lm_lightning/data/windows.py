"""Windows, which are the rows of a batch, and how far a run has read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Split = Literal["validation", "test"]

Arrays = dict[str, NDArray]
"""The fields of a `Batch` as NumPy arrays, either for a whole batch or, without the first axis, for one window."""


@dataclass(frozen=True)
class Cursor:
    """Where a group of shards starts. A run on running text can resume from here without reading anything earlier."""

    passes: int = 0
    band: int = 0  # a set of files whose parts are shuffled together
    part: int = 0  # within the band
    documents: int = 0  # before the group in this pass, for `max_documents`
    tokens: int = 0  # likewise, for `max_tokens`


@dataclass(frozen=True)
class Position:
    """How much of a source has been trained on."""

    cursor: Cursor = Cursor()
    used: int = 0  # windows used from the cursor's group
    windows: int = 0  # windows used in the whole run, or since a branch changed the mixture


Positions = tuple[Position, ...]
"""One position for each source."""


class Windows(ABC):
    """An endless sequence of training windows. Window number j depends only on the settings, the seed and j."""

    @abstractmethod
    def batches(self, start: Positions, total: int, rows: slice, stop: Event) -> Iterator[tuple[Arrays, Positions]]:
        """Take `total` windows at a time. Yield this rank's `rows` of them, and the position after all of them.

        `stop` is set when no more batches are wanted, so that background work can end.
        """

    @abstractmethod
    def count(self) -> int | None:
        """The windows in one pass, or None if there are no passes."""

    @abstractmethod
    def next_pass(self, position: Position) -> Position:
        """Where a source's next pass starts."""

    def check(self, start: Positions) -> None:  # noqa: B027 (optional)
        """Raise a `UserError` if training could not start from this position."""


@dataclass(frozen=True)
class NumberedWindows(Windows):
    """Windows that a function makes from their numbers. Each rank makes only its own.

    Args:
        window: Gives window number j, for any j from 0 up, and always the same one. A window is a dict of NumPy
            arrays with `inputs`, `targets` and any other field of a batch.
        per_pass: The windows in one pass, for budgets that count epochs.
        compared: How many of the first windows a resume compares with those that the run started on.
    """

    window: Callable[[int], Arrays]
    per_pass: int | None = None
    compared: int = 8

    def batches(self, start: Positions, total: int, rows: slice, stop: Event) -> Iterator[tuple[Arrays, Positions]]:
        done = start[0].windows  # the first source's position counts all windows
        while True:
            numbers = range(done, done + total)[rows]
            done += total
            yield stack([self.window(number) for number in numbers]), (Position(windows=done), *start[1:])

    def count(self) -> int | None:
        return self.per_pass

    def next_pass(self, position: Position) -> Position:
        left_in_pass = -position.windows % (self.per_pass or 1)
        return Position(windows=position.windows + left_in_pass)


class ScoringWindows(Protocol):
    """A list of windows of one shape, or anything else that has a length and can be iterated many times."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Arrays]: ...


def stack(windows: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([window[name] for window in windows]) for name in windows[0]}
