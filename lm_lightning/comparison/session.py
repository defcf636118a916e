"""A comparison from start to finish: set the terms, show the plan, train the unfinished runs, and write the reports."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from lm_lightning import storage
from lm_lightning.cli import sizing
from lm_lightning.comparison import process, record, report, sections
from lm_lightning.comparison.arms import Entry, grid, starting_weights
from lm_lightning.comparison.rounds import Round, Run
from lm_lightning.comparison.terms import Request, Terms, set_terms
from lm_lightning.errors import UserError, first_few, printable, require
from lm_lightning.training import hardware
from lm_lightning.training.callbacks.signals import Stopped

log = logging.getLogger(__name__)


@dataclass
class Comparison:
    request: Request
    output: Path
    seeds: int
    dry_run: bool
    cleanup: ExitStack  # holds the folder's lock, from the first run to the end of the command
    trained: list[Round] = field(default_factory=list)

    def run(self) -> None:
        """A round for each size and each probe."""
        request, entries = self.request, grid(self.request.files, self.request.varied)
        seeds = range(1, self.seeds + 1) if request.tune else range(self.seeds)  # seed 0 chooses the rate
        sizes = {sizing.label(size): str(size) for size in sorted(map(sizing.parse_size, request.sizes))}
        rounds = [self._round(Terms(label), entries, seeds, size) for label, size in (sizes or {"": ""}).items()]
        require(any(each.arms for each in rounds), "\n".join(why for each in rounds for why in each.terms.left_out))
        rounds += [self._round(Terms(f"probe-{Path(file).stem}", file), entries, seeds, "") for file in request.probes]
        self.train(rounds)
        if not self.dry_run:
            self.report(rounds)

    def round(self, label: str, arms: dict[str, list[str]], seeds: range) -> Round:
        """A round whose arms are the first config, each with its own flags of `fit`."""
        entries = [(name, self.request.files[0], flags) for name, flags in arms.items()]
        made = self._round(Terms(label), entries, seeds, "".join(self.request.sizes[:1]))
        require(made.arms, "\n".join(made.terms.left_out))
        return made

    def _round(self, terms: Terms, entries: list[Entry], seeds: range, size: str) -> Round:
        set_terms(terms, self.request, entries, size, record.read(self.output)["from_first"])
        return Round(terms, self.output, seeds, self.request.tune)

    def train(self, rounds: list[Round]) -> None:
        """Show the plan and, unless this is a dry run, train the runs that have not finished."""
        if not (self.dry_run or self.trained):
            self.output.mkdir(parents=True, exist_ok=True)
            try:
                self.cleanup.enter_context(FileLock(self.output / ".lock", timeout=0))
            except Timeout:
                raise UserError(f"another comparison is running in {self.output}: wait, or {record.ANOTHER}") from None
        if edited := record.update(self.output, rounds, dry_run=self.dry_run):
            kept = f"The old runs are kept in {self.output / 'earlier'}, and are not ranked."
            log.warning(f"The code of {first_few(edited)} has changed, or the weights that it learns from. {kept}")
        arms = [arm for each in rounds for arm in each.arms]
        devices = {(arm.given.trainer.accelerator, str(arm.given.trainer.devices), arm.plan.world_size) for arm in arms}
        slots = process.slots(*devices.pop()) if len(devices) == 1 else [process.Slot()]
        print(report.terminal([sections.plan(rounds, len(slots))]), flush=True)
        if self.dry_run:
            return
        self.trained += rounds
        try:
            self._train(rounds, process.Workers(slots))
        except Stopped as stop:
            log.info("Stopped. Run the same command to resume.")
            raise SystemExit(128 + stop.signum) from None
        for arm in arms:  # result.json has digests of the code, the text and the teacher, but not of `init_from`
            require(
                starting_weights(arm.config, arm.corpus) == arm.code["init_from"],
                f"the checkpoint that {arm.name} starts from changed during the comparison: run the same command again",
            )

    def report(self, rounds: list[Round], extra: Sequence[report.Section] = ()) -> None:
        """Write the reports on these rounds. Then raise what went wrong in any round."""
        problems = [problem for each in self.trained for problem in each.problems()]
        report.write(sections.all_sections(rounds, problems, extra), self.output)
        if any(each.failures for each in self.trained):
            problems.append("The same command tries the unfinished runs again")
        require(not problems, "\n".join(problems))

    def _train(self, rounds: list[Round], workers: process.Workers) -> None:
        owners: dict[Run, Round] = {}
        with workers.stopping_on_signals():
            while True:
                wanted = [(each, run) for each in rounds for run in each.next_runs() if run not in workers.running]
                for each, run in wanted[: len(workers.free)]:
                    owners[run] = each
                    to_do = sum(other.to_do(arm) for other in rounds for arm in other.arms) - len(workers.running)
                    print(printable(f"[{len(owners)}/{len(owners) + to_do - 1}] {run.path}"), flush=True)
                    workers.start(run, self._arguments(run), run.path / "log.txt")
                if not workers.running:
                    return
                run, reason = workers.wait()
                if not (reason or run.results):
                    changed = "its code changed during the comparison, or its text or its teacher"
                    reason = changed if run.folder.result.exists() else "no result"
                is_bad_rate = owners[run].tune and run.seed == 0 and run.folder.diverged.exists()
                if reason and not is_bad_rate:
                    owners[run].failures[run] = reason
                    log.warning(f"{run.path} failed (see its log.txt): {reason}")

    def _arguments(self, run: Run) -> list[str]:
        path = self.output / "settings" / run.path.parent.relative_to(self.output / "runs") / f"{run.arm.stem}.yaml"
        config = run.arm.config_at(2.0**run.power)[0] if run.power else run.arm.config
        storage.write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        arguments = [f"--config={path}", f"--seed_everything={run.seed}", f"--run_dir={run.path.absolute()}"]
        trainer = config["trainer"]
        if hardware.is_cpu(trainer["accelerator"]) and not (trainer["precision"] or trainer["plugins"]):
            arguments.append(f"--trainer.precision={record.read(self.output)['cpu_precision']}")
        return arguments
