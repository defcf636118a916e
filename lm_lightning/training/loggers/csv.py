"""metrics.csv, with one row for each step. Lightning's CSVLogger cannot resume: it deletes the file."""

import csv
import io
import logging
import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lm_lightning import storage
from lm_lightning.errors import UserError, explained, printable
from lm_lightning.training.loggers.base import RunLogger, numbers
from lm_lightning.training.run.folder import RunFolder

log = logging.getLogger(__name__)

Rows = dict[int, dict[str, float]]  # the metrics of each step


def read_metrics(path: Path) -> Rows:
    rows: Rows = {}
    with explained(f"{path} is not a table of steps and numbers", ValueError, csv.Error):
        text = path.read_text("utf-8-sig")
        names, *lines = csv.reader(io.StringIO(text or "step"))
        if lines and len(lines[-1]) < len(names) and not text.endswith("\n"):  # a crash cut this line short
            lines.pop()
        if "step" not in names:
            raise ValueError("its first line names no column `step`")
        for number, cells in enumerate(lines, start=2):
            if not any(cells):
                continue
            row = dict(zip(names, cells, strict=False))
            if len(cells) != len(names) or not row["step"]:
                raise ValueError(f"line {number} lacks a step, or does not match the header")
            step = int(row.pop("step"))
            if step in rows:
                raise ValueError(f"line {number} repeats step {step}")
            rows[step] = {name: int(cell) if cell.isdecimal() else float(cell) for name, cell in row.items() if cell}
    return dict(sorted(rows.items()))


class CsvLogger(RunLogger):
    """Writes `save_dir`/metrics.csv. Each row reaches the file at once, and later values for its step join it."""

    def __init__(self, save_dir: str | Path = ".") -> None:
        super().__init__()
        self._path = Path(save_dir) / "metrics.csv"
        self._opened = False
        self._columns: list[str] = []
        self._tail: Rows = {}  # the last rows, which can change without rewriting the file
        self._tail_offset = 0  # where they start in the file

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        self._cut_after(step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = max(self._tail, default=0) if step is None else step
        if not self._opened and "train/loss" in metrics:  # in a plain Trainer, this is where training resumed
            self._cut_after(step)
        values = numbers(metrics)
        if self._tail and step >= min(self._tail) and values.keys() <= set(self._columns):
            self._tail.setdefault(step, {}).update(values)
            with self._path.open("r+b") as file:
                file.seek(self._tail_offset)
                file.write(self._lines(self._tail))
                self._keep_tail(self._tail, end=file.truncate())
        else:  # a new column, or an old step
            rows = self._read()
            rows.setdefault(step, {}).update(values)
            self._rewrite(rows)

    def sync(self) -> None:
        if self._tail:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())

    def _read(self) -> Rows:
        """The rows so far. A file that cannot be read is set aside, so that it does not stop the run."""
        try:
            return read_metrics(self._path) if self._path.exists() else {}
        except UserError as error:
            names = (self._path.with_stem(f"metrics-unreadable-{number}") for number in count(1))
            aside = self._path.rename(next(path for path in names if not path.exists()))
            log.warning(printable(f"{error}. It is now {aside.name}, and a new file starts at this step."))
            return {}

    def _cut_after(self, last: int) -> None:
        self._opened = True
        self._rewrite({step: row for step, row in self._read().items() if step <= last})

    def _rewrite(self, rows: Rows) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in rows.values() for name in row)]))
        content = _encode([["step", *self._columns]]) + self._lines(rows)
        with storage.replacing(self._path) as file:
            file.write(content)
        self._keep_tail(rows, end=len(content))

    def _keep_tail(self, rows: Rows, end: int) -> None:
        """Keep two rows, because `self.log` counts steps from 0 and so reports for the row before the last."""
        self._tail = dict(sorted(rows.items())[-2:])
        self._tail_offset = end - len(self._lines(self._tail))

    def _lines(self, rows: Rows) -> bytes:
        return _encode([step, *(rows[step].get(name, "") for name in self._columns)] for step in sorted(rows))


def _encode(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()
