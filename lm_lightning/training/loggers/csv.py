"""metrics.csv, with one row for each step. Lightning's CSVLogger cannot resume: it deletes the file."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lm_lightning import storage
from lm_lightning.errors import UserError, printable, require
from lm_lightning.training.loggers.base import RunLogger
from lm_lightning.training.run.folder import RunFolder

Rows = dict[int, dict[str, float]]  # the metrics of each step
REMEDY = "save it as a UTF-8 CSV file of plain numbers, with the original header first"


def read_metrics(path: Path) -> Rows:
    """Read a metrics.csv, also after a spreadsheet has saved it with semicolons, tabs or decimal commas."""
    try:
        text = path.read_text("utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        header, *lines = csv.reader(io.StringIO(text or "step"), delimiter=delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a UTF-8 CSV file: {REMEDY}") from error
    names = [name.strip() for name in header]
    require("step" in names, f"the first line of {path} names no column `step`: {REMEDY}")
    if lines and len(lines[-1]) < len(names) and not text.endswith("\n"):  # a kill cut this line short
        lines.pop()
    marks = {mark for cells in lines for mark in ",." if mark in "".join(cells)}
    require(len(marks) < 2, f"{path} has both commas and points in its numbers, which is ambiguous: {REMEDY}")

    rows: Rows = {}
    for number, cells in enumerate(lines, start=2):
        require(not any(cells[len(names) :]), f"line {number} of {path} has more cells than the header: {REMEDY}")
        try:
            if row := {name: _parse(cell) for name, cell in zip(names, cells, strict=False) if cell.strip()}:
                step = int(row.pop("step"))
                require(step not in rows, f"line {number} of {path} repeats step {step}: remove that line")
                rows[step] = row
        except (ValueError, KeyError, OverflowError) as error:
            problem = printable(f"line {number} of {path} is not a step and its numbers ({error})")
            raise UserError(f"{problem}: {REMEDY}") from error
    return dict(sorted(rows.items()))


def _parse(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell.replace(",", "."))


def _encode(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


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
        self._path = folder.metrics
        self._drop_rows_after(step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = max(self._tail, default=0) if step is None else step
        if not self._opened and "train/loss" in metrics:  # in a plain Trainer, this is where training resumed
            self._drop_rows_after(step)
        values = {
            name: int(value) if isinstance(value, int) else float(value)
            for name, value in metrics.items()
            if name not in ("step", "epoch")
        }
        if self._tail and step >= min(self._tail) and values.keys() <= set(self._columns):
            self._tail[step] = self._tail.get(step, {}) | values
            self._write_tail()
        else:
            rows = self._read()
            self._rewrite(rows | {step: rows.get(step, {}) | values})

    def sync(self) -> None:
        if self._tail:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())

    def _read(self) -> Rows:
        return read_metrics(self._path) if self._path.exists() else {}

    def _drop_rows_after(self, last: int) -> None:
        self._opened = True
        self._rewrite({step: row for step, row in self._read().items() if step <= last})

    def _rewrite(self, rows: Rows) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in rows.values() for name in row)]))
        content = _encode([["step", *self._columns]]) + self._lines(rows)
        with storage.replacing(self._path) as file:
            file.write(content)
        self._keep_tail(rows, end=len(content))

    def _write_tail(self) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._tail_offset)
            file.write(self._lines(self._tail))
            self._keep_tail(self._tail, end=file.truncate())

    def _keep_tail(self, rows: Rows, end: int) -> None:
        """Keep two rows, because `self.log` counts steps from 0 and so reports for the row before the last."""
        self._tail = dict(sorted(rows.items())[-2:])
        self._tail_offset = end - len(self._lines(self._tail))

    def _lines(self, rows: Rows) -> bytes:
        return _encode([step, *(rows[step].get(name, "") for name in self._columns)] for step in sorted(rows))
