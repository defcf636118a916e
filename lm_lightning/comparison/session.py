"""A comparison from start to finish: set the terms, train the unfinished runs, and write the reports."""

import logging
import textwrap
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from lm_lightning import storage
from lm_lightning.comparison import page, record, scores, tables
from lm_lightning.comparison.process import fit_in_subprocess
from lm_lightning.comparison.terms import Terms, set_terms
from lm_lightning.errors import UserError, printable, require, require_positive
from lm_lightning.training.callbacks.signals import Stopped
from lm_lightning.training.run.folder import RunFolder

log = logging.getLogger(__name__)


def compare(
    files: list[str], overlays: list[str], flags: list[str], budget: dict[str, float], seeds: int, output: Path
) -> None:
    require_positive(**{"--seeds": seeds})
    record.check_output(output)
    with record.stored_data_rules(output):
        _compare(set_terms(files, overlays, flags, budget), seeds, output)


def _compare(terms: Terms, seeds: int, output: Path) -> None:
    folders = {
        entrant.name: [RunFolder(output / "runs" / f"{entrant.name}-seed{seed}") for seed in range(seeds)]
        for entrant in terms.entrants
    }
    output.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / ".lock", timeout=0):
            record.check_and_update(output, terms, _started(output))
            print(textwrap.fill(printable(terms.description), 110), flush=True)
            failures = _train(terms, folders, seeds, output)
            _report(terms, folders, failures, output)
    except Timeout:
        raise UserError(f"another comparison is running in {output}: wait for it, or {record.ANOTHER}") from None
    except Stopped as stop:
        log.info("Stopped. Run the same command to resume.")
        raise SystemExit(128 + stop.signum) from None
    require(not failures, "\n".join([*failures, "The same command tries the unfinished runs again"]))


def _started(output: Path) -> set[str]:
    """The configs that have a checkpoint or a result. The others may still be changed."""
    runs = map(RunFolder, output.glob("runs/*-seed*"))
    return {run.path.name.rpartition("-seed")[0] for run in runs if run.result.exists() or run.last.exists()}


def _train(terms: Terms, folders: dict[str, list[RunFolder]], seeds: int, output: Path) -> list[str]:
    """Train seed by seed, so that a change in the machine's load affects all configs alike. Return the failures."""
    failures = []
    runs = list(product(range(seeds), terms.entrants))
    for number, (seed, entrant) in enumerate(runs, start=1):
        folder = folders[entrant.name][seed]
        done = folder.result.exists()
        print(printable(f"[{number}/{len(runs)}] {folder.path}{', already done' if done else ''}"), flush=True)
        reason = None
        if not done:
            config = output / "settings" / f"{entrant.name}.yaml"
            storage.write_text(config, entrant.config)
            arguments = [f"--config={config}", f"--seed_everything={seed}", f"--run_dir={folder.path.absolute()}"]
            reason = fit_in_subprocess(arguments, folder.path / "log.txt")
        if reason or not scores.has_score(folder):
            failures.append(f"{folder.path.name} failed (see its log.txt): {reason or 'it has no finite val/bpb'}")
            log.warning(printable(failures[-1]))
    return failures


def _report(terms: Terms, folders: dict[str, list[RunFolder]], failures: list[str], output: Path) -> None:
    standings = scores.rank([(entrant, folders[entrant.name]) for entrant in terms.entrants])
    if standings:
        notes = scores.findings(standings) + failures
        storage.write_text(output / "table.md", tables.markdown(standings, [terms.description, *notes]))
        storage.write_text(output / "table.csv", tables.spreadsheet(standings))
        storage.write_text(output / "report.html", page.render(standings, terms.description, notes))
        print(f"\n{tables.terminal(standings, notes)}\n\nCurves and samples: {output / 'report.html'}")
