"""Pack whole conversations into windows, with as little padding as their lengths allow."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

GROUP = 10_000
"""Conversations are packed this many at a time, so that the time grows only linearly."""
CANDIDATES = 256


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
