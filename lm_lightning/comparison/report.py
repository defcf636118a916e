"""Puts the sections in order, and writes them to the terminal, to Markdown, to CSV and to the page."""

import textwrap
from pathlib import Path

from lm_lightning import storage
from lm_lightning.comparison import page, scores, sections, tables
from lm_lightning.comparison.rounds import Round
from lm_lightning.comparison.sections import Section
from lm_lightning.errors import printable


def write(names: list[str], rounds: list[Round], output: Path) -> None:
    """Report on the runs that have finished. The first of `names` is the baseline."""
    ranked = [(each, standings) for each in rounds if (standings := each.standings())]
    ladder = [(each, standings) for each, standings in ranked if not each.terms.probe]
    tasks = [(each, standings) for each, standings in ranked if each.terms.probe]
    problems = [problem for each in rounds for problem in each.problems()]
    if not ranked:
        return

    sheets = {}
    if len(ladder) > 1:
        sheets["scaling"] = sections.scaling(names, ladder)
        budgets = ", ".join(f"{each.terms.length} at {each.terms.label}" for each, _ in ladder)
        rates = (
            "Each config's rates are tuned at each size." if rounds[0].tune else "The rates are not tuned: see --tune."
        )
        sheets["scaling"].description = f"A run has {budgets}. {rates} {ladder[0][0].terms.corpus}"
    if tasks:
        sheets["probes"] = sections.probes(names, tasks)
    parts, rows = list(sheets.values()), []
    for each, standings in ladder:
        label = each.terms.label
        parts.append(sections.ranking(f"At {label}" if label else "", each.terms.description, standings))
        rows += [row | ({"size": label} if label else {}) for row in parts[-1].rows]
    parts[0].notes += problems + scores.mixed_hardware([each for _, standings in ladder for each in standings])
    if rounds[0].tune:
        sheets["sweep"] = sections.sweeps(rounds)
        parts.append(sheets["sweep"])
    largest = ladder[-1][1] if ladder else []
    where = f", at {ladder[-1][0].terms.label}" if len(ladder) > 1 else ""
    parts += sections.positions(largest, where) if tasks else []
    parts += sections.curves(largest, where)

    for name in ("scaling", "probes", "sweep"):  # an earlier command with other options may have left one
        (output / f"{name}.csv").unlink(missing_ok=True)
    for name, found in ({"table": rows} | {name: section.rows for name, section in sheets.items()}).items():
        storage.write_text(output / f"{name}.csv", tables.spreadsheet(found))
    storage.write_text(output / "table.md", markdown(parts))
    storage.write_text(output / "report.html", page.render(names, parts, largest))
    print(f"\n{terminal(parts)}\n\nCurves and samples: {output / 'report.html'}")


def terminal(parts: list[Section]) -> str:
    blocks = []
    explained: set[str] = set()
    for part in parts:
        if part.table:
            notes = [*part.notes, *({part.table.key} - explained)]
            explained.add(part.table.key)
            blocks.append("\n".join(filter(None, [part.title, tables.terminal(part.table)])))
            blocks += ["\n".join(textwrap.fill(note, 110) for note in notes)] if notes else []
    return printable("\n\n".join(blocks))


def markdown(parts: list[Section]) -> str:
    blocks = []
    for part in parts:
        if part.table:
            blocks += [f"## {tables.as_markdown(part.title)}"] if part.title else []
            blocks.append(tables.markdown(part.table))
            blocks += map(tables.as_markdown, filter(None, [part.description, *part.notes, part.table.key]))
    return "\n\n".join(blocks) + "\n"
