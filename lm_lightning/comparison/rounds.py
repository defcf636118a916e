"""A round: every arm at one size, or on one probe. What it still has to run follows from the files of its runs."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from lm_lightning.comparison import scores
from lm_lightning.comparison.arms import Arm
from lm_lightning.comparison.terms import Terms
from lm_lightning.training.run.folder import RunFolder

FIRST_POWERS = (0, -1, 1)  # a search first multiplies the arm's rates by 2 to each of these powers
FURTHEST_POWER = 10
SOLVED = 0.99  # at this accuracy on a probe, a better rate could show nothing more


def code_of(results: dict[str, Any], assumed: dict[str, str]) -> dict[str, str]:
    """The digests of the code that a run used. Where it does not say, they are the `assumed` ones."""
    return {key: results.get(key, value).removeprefix("unknown then ") for key, value in assumed.items()}


@dataclass(frozen=True)
class Run:
    path: Path
    arm: Arm = field(compare=False)
    power: int
    seed: int

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def results(self) -> dict[str, Any]:
        """Empty until the run has finished with the arm's present code."""
        results = scores.read_results(self.folder)
        return results if code_of(results, self.arm.code) == self.arm.code else {}


@dataclass
class Sweep:
    """One arm's search for its learning rate, on seed 0."""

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
    seeds: range
    tune: bool
    failures: dict[Run, str] = field(default_factory=dict)  # of this command; the next one tries them again

    def run(self, arm: Arm, power: int, seed: int) -> Run:
        rate = f"rate-x{2.0**power:g}" if power else ""
        return Run(self.output / "runs" / self.terms.label / rate / f"{arm.stem}-seed{seed}", arm, power, seed)

    def sweep(self, arm: Arm) -> Sweep:
        if not self.tune:
            return Sweep({}, 0, [])
        runs = [self.run(arm, power, 0) for power in range(-FURTHEST_POWER, FURTHEST_POWER + 1)]
        ended = {run.power: run.results for run in runs if run.results or run.folder.diverged.exists()}
        solved = {power for power, results in ended.items() if (results.get("val/accuracy") or 0) >= SOLVED}
        return search({power: scores.score(results, self.terms.metrics) for power, results in ended.items()}, solved)

    def ranked_runs(self, arm: Arm) -> list[Run]:
        best = self.sweep(arm).best
        return [] if best is None else [self.run(arm, best, seed) for seed in self.seeds]

    def wanted(self, arm: Arm) -> list[Run]:
        """An arm's runs that can start now."""
        runs = [self.run(arm, power, 0) for power in self.sweep(arm).pending] + self.ranked_runs(arm)
        return [run for run in runs if not run.results and run not in self.failures]

    def next_runs(self) -> list[Run]:
        """Seed by seed, so that a change in the machine's load affects all arms alike."""
        return sorted((run for arm in self.arms for run in self.wanted(arm)), key=lambda run: run.seed)

    def to_do(self, arm: Arm) -> int:
        """The least number of runs that an arm still needs. A search that widens needs more."""
        return len(self.wanted(arm)) + (len(self.seeds) if self.sweep(arm).pending else 0)

    def standings(self) -> list[scores.Standing]:
        entries = [(arm, [run.folder if run.results else None for run in self.ranked_runs(arm)]) for arm in self.arms]
        return scores.rank(entries, self.terms.metrics) if entries else []

    def runs(self) -> pd.DataFrame:
        """A row for each run that has a score: its `arm`, its `seed`, the `bpb` that ranks it, and its result.json."""
        frames = [each.runs.assign(arm=each.name, seed=each.runs.index + self.seeds.start) for each in self.standings()]
        return pd.concat(frames or [pd.DataFrame()], ignore_index=True)

    def problems(self) -> list[str]:
        """Every reason for which an arm is missing from this round, or lacks a seed."""
        failures, problems = dict(self.failures), list(self.terms.left_out)
        for arm in self.arms:
            for run in self.ranked_runs(arm):
                if run.results and math.isinf(scores.score(run.results, self.terms.metrics)):
                    failures[run] = f"it has no finite {', '.join(self.terms.metrics)}"
            sweep = self.sweep(arm)
            if sweep.best is None and sweep.at_edge:
                problems.append(f"{arm.name} diverged at every rate, down to {self.run(arm, min(sweep.bpb), 0).path}")
        return problems + [f"{run.path} failed (see its log.txt): {reason}" for run, reason in failures.items()]

    @property
    def arms(self) -> list[Arm]:
        return self.terms.arms
