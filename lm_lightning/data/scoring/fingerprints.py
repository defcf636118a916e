"""Hashes that are equal for two copies of a text, wherever each starts and whatever its spacing is.

A fingerprint is of a whole text, of a short line, or of a passage of 64 bytes. A passage starts wherever the hash of
the next 8 bytes is small, which is at about one offset in 16. Whitespace is removed first.

A *sketch* is a bottom-k sample: the k smallest fingerprints, sorted. It holds every fingerprint up to its last entry.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

WIDTH, SPACING = 64, 16
SHORT = 2 * WIDTH  # a shorter text has too few passages to be found by them
SHORTEST_LINE = 32  # unrelated texts share shorter lines
SKETCH_SIZE = 2**15
END = np.array([2**64 - 1], np.uint64)  # the last entry of a sketch that leaves nothing out
MIX = np.uint64(0x9E3779B97F4A7C15)


def squeeze(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, b" \t\r\n")


def of_wholes(texts: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")


def of_passages(texts: Sequence[bytes], *, skip_shared: bool = False) -> Hashes:
    """`skip_shared` leaves out the passages that several of the texts have, such as a licence or an instruction."""
    data, ends = b"".join(texts) + bytes(8), np.cumsum([len(text) for text in texts], dtype=np.int64)
    words = np.ndarray(len(data) - 8, "<u8", data, strides=1)  # the 8 bytes from each offset
    starts = np.flatnonzero(words * MIX < np.uint64(2**64 // SPACING))
    owners = np.searchsorted(ends, starts, side="right")
    is_within_text = starts + WIDTH <= ends[owners]
    starts, owners = starts[is_within_text], owners[is_within_text]
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, WIDTH, 8):
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ words[starts + offset]) * MIX
    if not skip_shared:
        return hashes
    _, once_for_each_text = np.unique(hashes ^ owners.astype(np.uint64), return_index=True)
    hashes, counts = np.unique(hashes[once_for_each_text], return_counts=True)
    return hashes[counts == 1]


def short_lines(texts: Iterable[str]) -> Counter[bytes]:
    """The lines that could be rows in another layout of the same data, and how many of the texts have each."""
    lines = (line for text in texts for line in set(map(squeeze, text.split("\n"))))
    return Counter(line for line in lines if SHORTEST_LINE <= len(line) < SHORT)


def of_documents(texts: Sequence[str]) -> Hashes:
    """The fingerprints of all three kinds."""
    squeezed = [squeeze(text) for text in texts]
    return np.concatenate([of_passages(squeezed), of_wholes([*squeezed, *short_lines(texts)])])


def sketch(hashes: Hashes, earlier: Hashes = END) -> Hashes:
    """The sketch of some fingerprints, together with those of an earlier sketch."""
    return np.union1d(hashes[hashes <= earlier[-1]], earlier)[:SKETCH_SIZE]


def merge(first: Hashes, second: Hashes) -> Hashes:
    return sketch(first, second) if second[-1] <= first[-1] else sketch(second, first)


def share_in(hashes: Hashes, sketches: Sequence[Hashes]) -> float:
    """Estimate the share of some fingerprints that the sketches' texts have. Each sketch's range is a fair sample."""
    is_found, shares = np.isin(hashes, np.concatenate([END, *sketches])), [0.0]
    for limit in {each[-1] for each in sketches}:
        sample = is_found[hashes <= limit]
        fewest = 1 if limit == END[0] else 5  # one match in a tiny sample says little about the rest
        shares.append(float(sample.sum() / max(len(sample), fewest)))
    return max(shares)
