"""The ranking as a table: for a terminal, for Markdown and for a spreadsheet."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence

from lm_lightning.comparison.scores import Standing
from lm_lightning.errors import printable
from lm_lightning.training.console import short

# Means over the seeds, by heading.
COUNTS = {
    "Parameters": "parameters/total",
    "Non-embedding": "parameters/non_embedding",
    "Tokens": "train/tokens",
    "Tokens/s": "perf/tokens_per_s",
}
EXPORTED = (*COUNTS.values(), "parameters/active", "perf/flops", "perf/train_seconds", "perf/memory_gb")
HEADINGS = ("Config", "Seeds", "BPB", "Gap to best", "Verdict", *COUNTS, "Memory")
KEY = (
    "BPB is bits per byte on the validation text at the end of training, lower is better: the mean ± standard "
    "deviation over seeds. A gap's ± is its 95% confidence interval, from runs paired by seed."
)


def cells(standing: Standing) -> list[str]:
    def about(value: str, spread: float | None) -> str:
        return value if spread is None else f"{value} ± {spread:.4f}"

    gap, memory = standing.gap, standing.mean("perf/memory_gb")
    return [
        standing.name,
        str(len(standing.by_seed)),
        about(f"{standing.bpb:.4f}", standing.spread),
        about(f"{gap.size:+.4f}", gap.margin) if gap else "",
        gap.verdict if gap else "lowest",
        *(short(standing.mean(key) or 0) for key in COUNTS.values()),
        f"{memory:.2f} GB" if memory else "",
    ]


def terminal(standings: list[Standing], notes: list[str]) -> str:
    rows = [HEADINGS, *map(cells, standings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return printable("\n".join([*lines, "", *(textwrap.fill(note, 110) for note in [*notes, KEY])]))


def markdown(standings: list[Standing], notes: list[str]) -> str:
    def line(row: Sequence[str]) -> str:
        return f"| {' | '.join(row)} |"

    rows = [[_as_markdown(name), *rest] for name, *rest in map(cells, standings)]
    table = [line(HEADINGS), line(["---", *["---:"] * (len(HEADINGS) - 1)]), *map(line, rows)]
    return "\n\n".join(["\n".join(table), *map(_as_markdown, notes), KEY]) + "\n"


def _as_markdown(text: str) -> str:
    """As character references, which every dialect reads as text; a backslash does not tame `<` in all of them."""
    marks = r"[<>&|*`\[\]\\~$]|(?<![^\W_])_|_(?![^\W_])|^[#=+-]"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def spreadsheet(standings: list[Standing]) -> str:
    """Unrounded, under the names that result.json uses."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["config", "seeds", "val/bpb", "spread", "gap", "gap_margin", "verdict", *EXPORTED, "tokenizer"])
    for standing in standings:
        gap = standing.gap
        row = [standing.name, len(standing.by_seed), standing.bpb, standing.spread]
        row += [gap.size, gap.margin, gap.verdict] if gap else [None, None, "lowest"]
        writer.writerow(map(_as_cell, [*row, *map(standing.mean, EXPORTED), standing.entrant.tokenizer]))
    return text.getvalue()


def _as_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value
