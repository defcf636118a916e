"""Tables for the terminal, for Markdown and for a spreadsheet, and the table of a ranking."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lm_lightning.comparison.scores import Standing
from lm_lightning.errors import printable
from lm_lightning.training.console import short

# {heading: key in result.json}. A cell is the mean over seeds.
COUNTS = {
    "Parameters": "parameters/total",
    "Non-embedding": "parameters/non_embedding",
    "Tokens": "train/tokens",
    "Tokens/s": "perf/tokens_per_s",
}
EXPORTED = (*COUNTS.values(), "parameters/active", "perf/flops", "perf/train_seconds", "perf/memory_gb")
CONTEXT = ("val/xz_bpb", "val/partial")
HEADINGS = ("Config", "Seeds", "BPB", "Gap to best", "Verdict", "xz BPB", *COUNTS, "Memory")
KEY = (
    "BPB is bits per byte on the validation text after training, as the mean ± standard deviation over seeds. Lower "
    "is better. A gap's ± is its 95% confidence interval, from runs paired by seed. xz BPB is what the xz compressor "
    "needs for the same text."
)


@dataclass
class Table:
    """The first cell of a row names a config."""

    headings: Sequence[str]
    rows: list[list[str]]
    key: str = ""  # how to read it
    bold: set[tuple[int, int]] = field(default_factory=set)  # (row, column)


def ranking(standings: list[Standing]) -> Table:
    rows, bold = [_cells(standing) for standing in standings], {(row, 2) for row in range(len(standings))}
    if (chance := standings[0].mean("val/chance")) is None:
        return Table(HEADINGS, rows, KEY, bold)
    for row, standing in zip(rows, standings, strict=True):  # a probe has an accuracy, and no text to compress
        row[HEADINGS.index("xz BPB")] = f"{standing.mean('val/accuracy') or 0:.3f}"
    key = f"{KEY.partition(' xz BPB')[0]} On a probe, an answer counts as one byte, and chance is {chance:.3g}."
    return Table([heading.replace("xz BPB", "Accuracy") for heading in HEADINGS], rows, key, bold)


def _cells(standing: Standing) -> list[str]:
    def about(value: str, spread: float | None) -> str:
        return value if spread is None else f"{value} ± {spread:.4f}"

    gap = standing.gap
    xz, memory = standing.mean("val/xz_bpb"), standing.mean("perf/memory_gb")
    return [
        standing.name,
        str(len(standing.by_seed)),
        about(f"{standing.bpb:.4f}", standing.spread) + (" (partial)" if standing.mean("val/partial") else ""),
        about(f"{gap.size:+.4f}", gap.margin) if gap else "",
        gap.verdict if gap else "lowest",
        f"{xz:.2f}" if xz else "",
        *(short(standing.mean(key) or 0) for key in COUNTS.values()),
        f"{memory:.2f} GB" if memory else "",
    ]


def terminal(table: Table) -> str:
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    return printable("\n".join(lines))


def markdown(table: Table) -> str:
    def line(row: Iterable[str]) -> str:
        return f"| {' | '.join(row)} |"

    rows = [map(as_markdown, row) for row in table.rows]
    alignment = ["---", *["---:"] * (len(table.headings) - 1)]
    return "\n".join([line(map(as_markdown, table.headings)), line(alignment), *map(line, rows)])


def as_markdown(text: str) -> str:
    """Escape markup with character references. Some Markdown dialects ignore a backslash before `<`."""
    marks = r"[<>&|*`\[\]\\~$]|(?<![^\W_])_|_(?![^\W_])|^[#=]|^[+-](?!\d)"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def ranking_rows(standings: list[Standing]) -> list[dict[str, object]]:
    """Unrounded values, under the names that result.json uses."""
    rows = []
    for standing in standings:
        gap = standing.gap
        row: dict[str, object] = {"config": standing.name, "seeds": len(standing.by_seed), "val/bpb": standing.bpb}
        row |= {"spread": standing.spread, "gap": gap and gap.size, "gap_margin": gap and gap.margin}
        row |= {"verdict": gap.verdict if gap else "lowest"} | {key: standing.mean(key) for key in EXPORTED}
        row |= {"tokenizer": standing.entrant.tokenizer}
        rows.append(row | {key: standing.mean(key) for key in (*CONTEXT, *standing.probe_keys)})
    return rows


def spreadsheet(rows: list[dict[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _as_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value
