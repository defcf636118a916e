"""The shard file: the tokens of one part of a source, immutable and memory-mapped.

It holds the tokens (uint16 or uint32), the end offset of each document (int64), a JSON footer, and the footer's length.
The footer has a CRC-32 of everything before it.
"""

import json
import mmap
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lm_lightning.data.background import check_cancelled
from lm_lightning.data.cache import VERSION, keep_while_open
from lm_lightning.data.readers import Passage

BATCH_CHARS = 2**21


@dataclass
class Counts:
    documents: int = 0
    bytes: int = 0
    tokens: int = 0  # without separators
    width: int = 0  # how many documents the shard counts as toward `shuffle_documents`
    dropped: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class Shard:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            keep_while_open(file)
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        body = len(data) - 8 - int.from_bytes(data[-8:], "little")
        footer = json.loads(data[max(body, 0) : -8])
        self.tokens = np.frombuffer(data, footer["dtype"], footer["length"])
        self.ends = np.frombuffer(data, "<i8", footer["ends"], offset=self.tokens.nbytes)
        self.counts = Counts(**footer["counts"] | {"dropped": Counter(footer["counts"]["dropped"])})
        self.checksum: int = footer["crc32"]
        if footer["version"] != VERSION or self.tokens.nbytes + self.ends.nbytes != body:
            raise ValueError(f"{path} does not match its footer")

    def is_intact(self, vocab_size: int) -> bool:
        """Read the whole shard and compare it with its checksum."""
        return zlib.crc32(self.ends.data, zlib.crc32(self.tokens.data)) == self.checksum


def shard_trailer(dtype: np.dtype, length: int, checksum: int, ends: list[int], counts: Counts) -> bytes:
    """The rest of a shard file, after `length` tokens whose CRC-32 is `checksum`."""
    offsets = np.array(ends, "<i8").tobytes()
    layout = {"version": VERSION, "dtype": dtype.str, "length": length, "ends": len(ends)}
    footer = json.dumps(layout | {"counts": vars(counts), "crc32": zlib.crc32(offsets, checksum)}).encode()
    return offsets + footer + len(footer).to_bytes(8, "little")


def in_batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Batch the text for the tokenizer: enough to keep all cores busy, and little enough to keep memory flat."""
    batch, chars = [], 0
    for passage in passages:
        batch.append(passage)
        if (chars := chars + len(passage.text) + 64) >= BATCH_CHARS:
            check_cancelled()
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
