"""Reads a run's .wandb file, for which wandb has no public reader: protobuf records in LevelDB's log format."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BLOCK, HEADER = 32768, 7
WHOLE, LAST_PIECE = 1, 4


def read_records(path: Path) -> Iterator[Any]:
    """Up to the first record that a kill has cut short."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    with path.open("rb") as file:
        at, pieces = HEADER, b""  # the file's own header is as long as a record's
        while block := file.read(BLOCK):
            while at + HEADER <= len(block):
                _, length, kind = struct.unpack_from("<IHB", block, at)
                at += HEADER + length
                if at > len(block) or not kind:
                    return
                pieces += block[at - length : at]
                if kind in (WHOLE, LAST_PIECE):
                    yield Record.FromString(pieces)
                    pieces = b""
            at = 0


def last_row(path: Path) -> int:
    """W&B's step number of the last row of metrics, or -1."""
    return max((record.history.step.num for record in read_records(path) if record.HasField("history")), default=-1)
