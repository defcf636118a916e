"""Pack whole conversations into windows, with as little padding as their lengths allow."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE, PADDING
from lm_lightning.data.chat.conversations import Tokenised
from lm_lightning.data.windows import Arrays

GROUP = 10_000
"""Conversations are packed this many at a time, so that the time grows only linearly."""
CANDIDATES = 256


@dataclass
class ChatWindows:
    """Windows that hold the given conversations, whole, and then padding."""

    conversations: Tokenised
    members: list[list[int]]
    seq_len: int
    byte_lengths: NDArray[np.int64]
    is_packed: bool

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Arrays:
        window = self.window(self.members[index])
        if not self.is_packed:
            del window["documents"]
        return window

    def window(self, members: list[int]) -> Arrays:
        start = 0
        inputs, targets, documents = (np.full(self.seq_len, value, np.int64) for value in (0, IGNORE, PADDING))
        for number, member in enumerate(members):
            ids, is_scored = self.conversations[member]
            end = start + len(ids)
            inputs[start:end], documents[start:end] = ids, number
            targets[start : end - 1] = np.where(is_scored[1:], inputs[start + 1 : end], IGNORE)
            start = end
        sizes = self.byte_lengths.take(targets, mode="clip") * (targets != IGNORE)
        return {"inputs": inputs, "targets": targets, "bytes": sizes, "is_text": sizes > 0, "documents": documents}


def pack(lengths: NDArray[np.int64], size: int, rng: np.random.Generator) -> list[list[int]]:
    """Put each index in one window, whose lengths add up to at most `size`.

    A window starts with the longest conversation left, and a random choice of the others fills it exactly if it can.
    """
    windows, length = [], lengths.tolist().__getitem__
    for group in np.array_split(rng.permutation(len(lengths)), -(-len(lengths) // GROUP) or 1):
        left = sorted(group.tolist(), key=length)
        while left:
            window = [left.pop()]
            room = size - length(window[0])
            if fitting := bisect_right(left, room, key=length):
                count = min(fitting, CANDIDATES + room // length(left[0]))
                places = rng.choice(fitting, count, replace=False).tolist()
                chosen = [places[at] for at in _fullest([length(left[place]) for place in places], room)]
                window += [left.pop(place) for place in sorted(chosen, reverse=True)]
            windows.append(window)
    return windows


def _fullest(lengths: list[int], room: int) -> list[int]:
    """Subset sum: the indices, as early as possible, of the lengths with the largest sum that is at most `room`."""
    sums = [1]  # bit s of sums[n] is set if some of the first n lengths add up to s
    for length in lengths:
        sums.append((sums[-1] | sums[-1] << length) & ((2 << room) - 1))
        if sums[-1] >> room:
            break
    total, chosen = sums.pop().bit_length() - 1, []
    for index in reversed(range(len(sums))):
        if not sums[index] >> total & 1:
            chosen.append(index)
            total -= lengths[index]
    return chosen
