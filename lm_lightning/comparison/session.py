"""A comparison from start to finish: set the terms, show the plan, train the unfinished runs, and write the reports."""

import logging
import textwrap
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from lm_lightning import storage
from lm_lightning.comparison import process, record, report, tables
from lm_lightning.comparison.rounds import Round, Run
from lm_lightning.comparison.terms import Request, all_terms
from lm_lightning.errors import UserError, printable, require, require_positive
from lm_lightning.training import hardware
from lm_lightning.training.callbacks.signals import Stopped

log = logging.getLogger(__name__)


@dataclass
class Comparison:
    request: Request
    output: Path
    seeds: int = 3
    tune: bool = False
    dry_run: bool = False

    def run(self) -> None:
        require_positive(**{"--seeds": self.seeds})
        record.check_output(self.output)
        rounds = [Round(terms, self.output, self.seeds, self.tune) for terms in all_terms(self.request)]
        slots = process.slots(*rounds[0].terms.devices)
        if self.dry_run:
            _show_plan(rounds, len(slots))
            return
        self.output.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.output / ".lock", timeout=0):
                record.check_and_update(self.output, [(each.terms, each.started()) for each in rounds])
                _show_plan(rounds, len(slots))
                _train(rounds, process.Workers(slots))
                report.write([Path(file).stem for file in self.request.files], rounds, self.output)
        except Timeout:
            raise UserError(
                f"another comparison is running in {self.output}: wait for it, or {record.ANOTHER}"
            ) from None
        except Stopped as stop:
            log.info("Stopped. Run the same command to resume.")
            raise SystemExit(128 + stop.signum) from None
        again = ["The same command tries the unfinished runs again"] if any(each.failures for each in rounds) else []
        problems = [problem for each in rounds for problem in each.problems()]
        require(not problems, "\n".join([*problems, *again]))


def _show_plan(rounds: list[Round], slots: int) -> None:
    rows, total = [], 0.0
    for each in rounds:
        counts = [(each.to_do(entrant), entrant.flops) for entrant in each.terms.entrants]
        flops = sum(count * (cost or 0) for count, cost in counts)
        total += flops
        runs = str(sum(count for count, _ in counts))
        rows.append([each.terms.label or "all", each.terms.length, runs, f"{flops:.1e}" if flops else ""])
    notes = [rounds[0].terms.description]
    if rounds[0].tune:
        notes.append("A search for a rate takes three runs, and one more each time that its best rate is at an edge.")
    to_do = sum(int(row[2]) for row in rows)
    notes.append(f"To do: {to_do} runs{f' and {total:.1e} FLOPs' if total else ''}, {slots} at a time.")
    print(tables.terminal(tables.Table(["Plan", "A run", "Runs to do", "FLOPs"], rows)))
    for note in notes:
        print(textwrap.fill(printable(note), 110), flush=True)
    for each in rounds:
        for reason in each.terms.left_out:
            log.warning(reason)


def _train(rounds: list[Round], workers: process.Workers) -> None:
    owners: dict[Run, Round] = {}
    with workers.stopping_on_signals():
        while True:
            wanted = {run: each for each in rounds for run in each.wanted() if run not in workers.running}
            for run, each in list(wanted.items())[: len(workers.free)]:
                owners[run] = each
                to_do = sum(other.to_do(entrant) for other in rounds for entrant in other.terms.entrants)
                total = len(owners) + to_do - len(workers.running) - 1
                print(printable(f"[{len(owners)}/{total}] {run.path}"), flush=True)
                workers.start(run, _arguments(run, each), run.path / "log.txt")
            if not workers.running:
                return
            run, reason = workers.wait()
            reason = reason or (None if run.is_done else "it ended without a result")
            if reason and owners[run].record_failure(run, reason):
                log.warning(f"{owners[run].name(run)} failed (see its log.txt): {reason}")


def _arguments(run: Run, owner: Round) -> list[str]:
    folder = owner.output / "settings" / run.path.parent.relative_to(owner.output / "runs")
    config = folder / f"{run.entrant.name}.yaml"
    storage.write_text(config, run.entrant.config_at(2.0**run.power))
    arguments = [f"--config={config}", f"--seed_everything={run.seed}", f"--run_dir={run.path.absolute()}"]
    is_chosen = any(run.entrant.settings.get(name) for name in ("trainer.precision", "trainer.plugins"))
    if hardware.is_cpu(owner.terms.devices[0]) and not is_chosen:
        arguments.append(f"--trainer.precision={record.cpu_precision(owner.output)}")
    return arguments
