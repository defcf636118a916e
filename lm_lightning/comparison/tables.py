"""The ranking as a table for the terminal, for Markdown and for a spreadsheet."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence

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


def cells(standing: Standing) -> list[str]:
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
    """Escape markup with character references. Some Markdown dialects ignore a backslash before `<`."""
    marks = r"[<>&|*`\[\]\\~$]|(?<![^\W_])_|_(?![^\W_])|^[#=+-]"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def spreadsheet(standings: list[Standing]) -> str:
    """CSV with unrounded values, under the names that result.json uses."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    ranking = ("config", "seeds", "val/bpb", "spread", "gap", "gap_margin", "verdict")
    writer.writerow([*ranking, *EXPORTED, "tokenizer", *CONTEXT])
    for standing in standings:
        gap = standing.gap
        row = [standing.name, len(standing.by_seed), standing.bpb, standing.spread]
        row += [gap.size, gap.margin, gap.verdict] if gap else [None, None, "lowest"]
        row += [*map(standing.mean, EXPORTED), standing.entrant.tokenizer, *map(standing.mean, CONTEXT)]
        writer.writerow(map(_as_cell, row))
    return text.getvalue()


def _as_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value
