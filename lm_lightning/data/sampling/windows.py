"""Training windows in their global order: cut from token streams, or made by a function of the window's number."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import Event

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE
from lm_lightning.data.markers import Markers
from lm_lightning.data.rank import Arrays, stack
from lm_lightning.data.sampling.order import Order, Position, Reader, schedule

log = logging.getLogger(__name__)

Positions = tuple[Position, ...]
"""How far each source has been read."""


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


@dataclass(frozen=True)
class TokenWindows(Windows):
    """Windows cut from each source's tokens, and mixed by the sources' shares."""

    orders: Sequence[Order]
    shares: Sequence[float]
    names: Sequence[str]
    markers: Markers
    is_finite: bool

    def batches(self, start: Positions, total: int, rows: slice, stop: Event) -> Iterator[tuple[Arrays, Positions]]:
        ranks = total // (rows.stop - rows.start)
        readers = [Reader(order, position, stop, ranks) for order, position in zip(self.orders, start, strict=True)]
        weights, before = np.array(self.shares), start
        while True:
            sources = schedule(weights, [position.windows for position in before], total)
            _advance(readers, sources[: rows.start], read=False)
            read = _advance(readers, sources[rows], read=True)
            _advance(readers, sources[rows.stop :], read=False)
            tokens = np.empty((len(read), len(read[0])), np.int64)  # (batch, seq_len + 1)
            tokens[sources[rows].argsort(kind="stable")] = read  # the rows were read source by source
            after = tuple(reader.position for reader in readers)
            if rows.start == 0:
                self._log_repeats(before, after)
            yield self._fields(tokens) | {"source": sources[rows]}, after
            before = after

    def count(self) -> int | None:
        """The windows until every source has been read once."""
        if not self.is_finite:
            return None
        pairs = zip(self.orders, self.shares, strict=True)
        return max(round(order.build(check=False) / share) for order, share in pairs)

    def check(self, start: Positions) -> None:
        for order, position in zip(self.orders, start, strict=True):
            if position.windows == 0:
                order.check_length()

    def _fields(self, tokens: NDArray[np.int64]) -> Arrays:
        markers = self.markers
        if markers.bos is not None:
            tokens[:, 0] = markers.bos  # the first token is only context, so no target is lost
        if markers.document_bos is not None:
            doubled = tokens[:, 1] == markers.bos  # a document starts here: move the spare BOS to the end
            tokens[doubled] = np.roll(tokens[doubled], -1, axis=1)
        inputs, targets = tokens[:, :-1].copy(), tokens[:, 1:].copy()
        is_text = np.ones(targets.shape, bool)
        if markers.inserted_separator is not None:
            is_text &= targets != markers.separator
        if markers.document_bos is not None:
            is_text &= targets != markers.bos
            targets[targets == markers.bos] = IGNORE
        sizes = self.orders[0].store.tokenizer.byte_lengths.take(targets, mode="clip") * is_text
        return {"inputs": inputs, "targets": targets, "bytes": sizes, "is_text": is_text}

    def _log_repeats(self, before: Positions, after: Positions) -> None:
        """Report a stream or a mixed source that starts again, after 1, 2, 4, 8... passes."""
        for name, order, old, new in zip(self.names, self.orders, before, after, strict=True):
            passes = new.cursor.passes
            unexpected = len(self.orders) > 1 or order.collection.streamed
            if unexpected and passes.bit_length() > old.cursor.passes.bit_length():
                log.info(f"{name} repeats: it has been read {passes} time{'s' if passes > 1 else ''}")


def _advance(readers: Sequence[Reader], sources: NDArray[np.int64], *, read: bool) -> list[NDArray]:
    """Move each source's reader past its windows among `sources`."""
    counts = np.bincount(sources).tolist()
    return [row for reader, count in zip(readers, counts, strict=False) for row in reader.advance(count, read=read)]
