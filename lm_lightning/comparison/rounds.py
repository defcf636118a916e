"""A round: every config at one size, or on one probe. What it still has to run follows from the files of its runs."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from lm_lightning.comparison import scores
from lm_lightning.comparison.terms import Entrant, Terms
from lm_lightning.training.run.folder import RunFolder

FIRST_POWERS = (0, -1, 1)  # a search first multiplies the config's rates by 2 to each of these powers
FURTHEST_POWER = 10
SOLVED = 0.99  # at this accuracy on a probe, a better rate could show nothing more


def factor(power: int) -> str:
    return f"x{2.0**power:g}"


@dataclass(frozen=True)
class Run:
    path: Path
    entrant: Entrant = field(compare=False)
    power: int
    seed: int

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def is_done(self) -> bool:
        return self.folder.result.exists()


@dataclass
class Sweep:
    """One config's search for its learning rate, on seed 0."""

    bpb: dict[int, float]  # by power; infinite where the run diverged
    best: int | None  # None until the search has ended with a rate that trains
    pending: list[int]
    at_edge: bool = False  # the search ended at its limit


def search(bpb: dict[int, float], solved: set[int]) -> Sweep:
    """Given the scores so far, name the powers to try next, or the best one once both of its neighbours are worse."""
    if pending := [power for power in FIRST_POWERS if power not in bpb]:
        return Sweep(bpb, None, pending)
    best = min(bpb, key=lambda power: (bpb[power], abs(power)))
    trains = math.isfinite(bpb[best])
    beyond = [power for power in (best - 1, best + 1) if power not in bpb] if trains else [min(bpb) - 1]
    if not beyond or best in solved:
        return Sweep(bpb, best, [])
    if abs(beyond[0]) <= FURTHEST_POWER:
        return Sweep(bpb, None, beyond)
    return Sweep(bpb, best if trains else None, [], at_edge=True)


@dataclass
class Round:
    terms: Terms
    output: Path
    seeds: int
    tune: bool
    failures: dict[Run, str] = field(default_factory=dict)  # of this command; the next one tries them again

    @property
    def path(self) -> Path:
        return self.output / "runs" / self.terms.label

    def run(self, entrant: Entrant, power: int, seed: int) -> Run:
        rate = f"rate-{factor(power)}" if power else ""
        return Run(self.path / rate / f"{entrant.name}-seed{seed}", entrant, power, seed)

    def started(self) -> set[str]:
        """The configs that have a checkpoint or an outcome. The others may still be changed."""
        runs = map(RunFolder, [*self.path.glob("*-seed*"), *self.path.glob("rate-x*/*-seed*")])
        kept = [run for run in runs if any(map(Path.exists, (run.result, run.last, run.diverged)))]
        return {run.path.name.rpartition("-seed")[0] for run in kept}

    def sweep(self, entrant: Entrant) -> Sweep:
        if not self.tune:
            return Sweep({}, 0, [])
        bpb: dict[int, float] = {}
        solved: set[int] = set()
        while (sweep := search(bpb, solved)).pending:
            ended = [run for power in sweep.pending if self._has_ended(run := self.run(entrant, power, 0))]
            if not ended:
                break
            for run in ended:
                results = scores.read_results(run.folder)
                bpb[run.power] = math.inf if results.get("val/bpb") is None else results["val/bpb"]
                solved |= {run.power} if (results.get("val/accuracy") or 0) >= SOLVED else set()
        return sweep

    def _has_ended(self, run: Run) -> bool:
        return run.is_done or run.folder.diverged.exists()

    def wanted(self) -> list[Run]:
        """The runs that can start now, seed by seed, so that a change in the machine's load affects all alike."""
        runs = []
        for entrant in self.terms.entrants:
            sweep = self.sweep(entrant)
            runs += [self.run(entrant, power, 0) for power in sweep.pending]
            if sweep.best is not None:
                runs += [self.run(entrant, sweep.best, seed) for seed in range(self.seeds)]
        runs.sort(key=lambda run: (run.seed, abs(run.power), run.power))
        return [run for run in runs if not run.is_done and run not in self.failures]

    def to_do(self, entrant: Entrant) -> int:
        """The least number of runs that a config still needs. A search that widens needs more."""
        sweep = self.sweep(entrant)
        return sum(run.entrant is entrant for run in self.wanted()) + (self.seeds - 1) * bool(sweep.pending)

    def record_failure(self, run: Run, reason: str) -> bool:
        """Return False if the failure is a result: in a search, a rate that diverges is simply a bad rate."""
        if self.tune and run.seed == 0 and run.folder.diverged.exists():
            return False
        self.failures[run] = reason
        return True

    def standings(self) -> list[scores.Standing]:
        best = [(entrant, power) for entrant in self.terms.entrants if (power := self.sweep(entrant).best) is not None]
        return scores.rank(
            [
                (entrant, [self.run(entrant, power, seed).folder for seed in range(self.seeds)])
                for entrant, power in best
            ]
        )

    def name(self, run: Run) -> str:
        return run.path.relative_to(self.output / "runs").as_posix()

    def problems(self) -> list[str]:
        """Every reason for which a config is missing from this round, or lacks a seed."""
        failures, problems = dict(self.failures), list(self.terms.left_out)
        for entrant in self.terms.entrants:
            sweep = self.sweep(entrant)
            if sweep.best is not None:
                runs = [self.run(entrant, sweep.best, seed) for seed in range(self.seeds)]
                failures |= {
                    run: "it has no finite val/bpb" for run in runs if run.is_done and not scores.has_score(run.folder)
                }
            elif sweep.at_edge:
                where = f" in {self.terms.label}" if self.terms.label else ""
                problems.append(
                    f"{entrant.name} diverged at every rate{where}, down to {factor(min(sweep.bpb))} its own"
                )
        return problems + [f"{self.name(run)} failed (see its log.txt): {reason}" for run, reason in failures.items()]
