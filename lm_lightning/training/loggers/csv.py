"""metrics.csv: one row a step. Lightning's own logger deletes the file when a run goes on."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lm_lightning import storage
from lm_lightning.training.folder import RunFolder
from lm_lightning.training.loggers.base import RunLogger


def _line(cells: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


class CsvLogger(RunLogger):
    row: dict[str, Any]  # the last one, which stands in the file from `offset` to `end`
    offset: int
    end: int

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        self.path, self.columns = folder.metrics, ["step"]
        self._rewrite(up_to=step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        metrics = {key: value for key, value in metrics.items() if key not in ("step", "epoch")}
        if new := [key for key in metrics if key not in self.columns]:
            self.columns += new
            self._rewrite(up_to=float("inf"))
        if step != int(self.row.get("step", -1)):
            self.row, self.offset = {"step": step}, self.end
        self.row |= metrics
        with self.path.open("r+b") as file:  # more values for the same step replace its row
            file.seek(self.offset)
            file.write(_line(self.row.get(column, "") for column in self.columns))
            self.end = file.truncate()

    @rank_zero_only
    def save(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _rows(self) -> Iterator[dict[str, str]]:
        if self.path.exists():
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                reader = csv.DictReader(line for line in file if line.endswith("\n"))  # a kill can cut the last line
                self.columns += [name for name in reader.fieldnames or () if name not in self.columns]
                yield from reader

    def _rewrite(self, up_to: float) -> None:
        self.row = {}
        rows = (row for row in self._rows() if int(row["step"]) <= up_to)
        row = next(rows, None)  # reads the header, too
        with storage.replacing(self.path) as file:
            self.offset = file.write(_line(self.columns))
            while row is not None:
                self.row, self.offset = row, file.tell()
                file.write(_line(row.get(column, "") for column in self.columns))
                row = next(rows, None)
            self.end = file.tell()
