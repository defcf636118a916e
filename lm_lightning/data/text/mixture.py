"""Which source supplies each training window. That depends only on the weights and the window's number.

A *phase* is a stretch of the run in which no source's share changes. Each phase counts its windows from its own start,
so that it does not make up for the shares of earlier phases.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_lightning.data.sources.source import Source
from lm_lightning.errors import require


class Phase(NamedTuple):
    tokens: int  # of the run, before the phase starts
    shares: list[float]  # one for each source, adding up to 1


def phases_of(sources: Sequence[Source]) -> list[Phase]:
    schedules = [source.weights for source in sources]
    phases: list[Phase] = []
    weights = [0.0] * len(sources)
    for tokens in sorted({tokens for each in schedules for tokens in each}):
        weights = [each.get(tokens, before) for each, before in zip(schedules, weights, strict=True)]
        require(sum(weights) > 0, f"Every source has weight 0 from token {tokens:,} on: give one of them more")
        shares = [weight / sum(weights) for weight in weights]
        if not phases or shares != phases[-1].shares:
            phases.append(Phase(tokens, shares))
    return phases


def schedule(shares: NDArray[np.float64], first: int, count: int) -> NDArray[np.int64]:
    """Return the sources of `count` windows of a phase, from its window number `first` on.

    Window k of a source is due at time (k + 1/2) / share, and windows are taken in order of that time.
    """
    if len(shares) == 1:
        return np.zeros(count, np.int64)
    # By window `first`, each source has supplied at least this many. So only a few earlier windows need sorting.
    taken = np.maximum(np.floor((first - len(shares)) * shares) - 1, 0)
    skipped = first - int(taken.sum())
    length = skipped + count
    with np.errstate(divide="ignore"):  # a source with no share is never due
        due = (taken[:, None] + np.arange(length) + 0.5) / shares[:, None]  # (sources, length)
    return np.argsort(due, axis=None, kind="stable")[skipped:length] // length


@dataclass(frozen=True)
class Mixture:
    """The phases, in windows. Window 0 is the run's window `start`, which is 0 unless a branch changed the mixture."""

    phases: Sequence[Phase]
    seq_len: int
    start: int = 0

    def sources(self, first: int, count: int) -> NDArray[np.int64]:
        """The sources of `count` windows, from number `first` on."""
        pieces = []
        for begin, end, shares in self._stretches():
            low, high = max(first, begin), int(min(first + count, end))
            if low < high:
                pieces.append(schedule(shares, low - begin, high - low))
        return np.concatenate(pieces)

    def tokens_of_each(self, tokens: float) -> list[float]:
        """About how many of the first `tokens` each source supplies."""
        totals = np.zeros(len(self.phases[0].shares))
        for begin, end, shares in self._stretches():
            totals += shares * max(0, min(tokens, end * self.seq_len) - begin * self.seq_len)
        return totals.tolist()

    def windows_to_read(self, source: int, windows: float) -> int:
        """The length of a run in which a source supplies this many windows, or all that it ever will."""
        length = 0.0
        for begin, end, shares in self._stretches():
            if shares[source] and windows > 0:
                length = min(begin + windows / shares[source], end)
                windows -= shares[source] * (end - begin)
        return self.start + round(length)

    def _stretches(self) -> Iterator[tuple[int, float, NDArray[np.float64]]]:
        """Yield each phase's first window, the window after its last, and its shares."""
        begins = [max(0, -(-phase.tokens // self.seq_len) - self.start) for phase in self.phases]
        for begin, end, phase in zip(begins, [*begins[1:], math.inf], self.phases, strict=True):
            if begin < end:
                yield begin, end, np.array(phase.shares)
