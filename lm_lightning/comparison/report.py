"""Writes sections to the terminal, to Markdown, to CSV and to a page. In each, the user's text stays text."""

import re
import textwrap
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from lm_lightning import storage
from lm_lightning.comparison import charts
from lm_lightning.errors import printable


@dataclass
class Section:
    title: str = ""
    table: pd.DataFrame | None = None  # of strings
    notes: list[str] = field(default_factory=list)
    key: str = ""  # how to read it
    figure: Figure | None = None
    sheets: dict[str, pd.DataFrame] = field(default_factory=dict)  # unrounded values, by the name of their CSV file
    samples: dict[str, tuple[str, str]] = field(default_factory=dict)  # each arm's prompt, and what it wrote


def write(parts: list[Section], output: Path) -> None:
    for name in ("table", "scaling", "probes", "sweep"):  # an earlier command with other options may have left one
        (output / f"{name}.csv").unlink(missing_ok=True)
    for name in {name for part in parts for name in part.sheets}:
        frame = pd.concat(part.sheets[name] for part in parts if name in part.sheets)
        frame = frame.replace(r"^([\s=+@-])", r"'\1", regex=True)  # or a spreadsheet would run the text as a formula
        storage.write_text(output / f"{name}.csv", frame.to_csv(index=False, lineterminator="\n"))
    storage.write_text(output / "table.md", markdown(parts))
    page = jinja2.Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
    storage.write_text(output / "report.html", printable(page.render(sections=parts, svg=charts.svg)))
    print(printable(f"\n{terminal(parts)}\n\nCurves and samples: {output / 'report.html'}"))


def terminal(parts: list[Section]) -> str:
    blocks, keys = [], {""}
    for part in (part for part in parts if part.table is not None or part.notes):
        lines = [part.title] if part.title else []
        if part.table is not None:
            lines += [part.table.to_string(index=False), ""]
        for note in [*part.notes, *({part.key} - keys)]:
            lines += textwrap.wrap(note, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        keys.add(part.key)
        blocks.append("\n".join(lines))
    return printable("\n\n".join(blocks))


def markdown(parts: list[Section]) -> str:
    blocks = []
    for part in (part for part in parts if part.table is not None or part.notes):
        if part.title:
            blocks.append(f"## {_escaped(part.title)}")
        if part.table is not None:
            rows = [list(map(_escaped, row)) for row in (part.table.columns, *part.table.to_numpy())]
            rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        blocks += [_escaped(text) for text in (*part.notes, part.key) if text]
    return "\n\n".join(blocks) + "\n"


def _escaped(text: object) -> str:
    """Escape markup with character references. Some Markdown dialects ignore a backslash before `<`."""
    marks = r"[<>&|*`\[\]\\~$]|(?<![^\W_])_|_(?![^\W_])|^[#=]|^[+-](?!\d)"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", printable(" ".join(str(text).split())))
