"""From finished run folders to a ranking by BPB, with what the seeds say about each gap."""

import csv
import json
import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.comparison.terms import Entrant
from lm_lightning.errors import UserError, require
from lm_lightning.training.folder import RunFolder

AXES = ("train/tokens", "perf/flops", "perf/train_seconds")
T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # Student's t, two-sided, from 1 degree up
LONG_WAIT = 0.1


@dataclass
class Gap:
    """In BPB. The true gap is within `margin` of `size` with 95% confidence; one seed gives no margin."""

    size: float
    margin: float | None

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "cannot tell"
        return "within noise" if abs(self.size) <= self.margin else "worse" if self.size > 0 else "better"


def paired_gap(ours: dict[int, float], theirs: dict[int, float]) -> Gap:
    """A seed gives every config the same windows, so runs are compared seed by seed."""
    gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
    if len(gaps) < 2:
        return Gap(fmean(ours.values()) - fmean(theirs.values()), None)
    degrees = len(gaps) - 1
    t = T_95[degrees - 1] if degrees <= len(T_95) else 1.96 + 2.37 / degrees + 3.1 / degrees**2
    return Gap(fmean(gaps), t * stdev(gaps) / math.sqrt(len(gaps)))


class Standing:
    """A config's finished runs, by seed."""

    def __init__(self, entrant: Entrant, folders: dict[int, RunFolder]) -> None:
        self.entrant, self.name, self.folders = entrant, entrant.name, folders
        self.results = {seed: _results(folder) for seed, folder in folders.items()}
        self.by_seed = {seed: results["val/bpb"] for seed, results in self.results.items()}
        self.bpb = fmean(self.by_seed.values())
        self.spread = stdev(self.by_seed.values()) if len(folders) > 1 else None
        self.gap: Gap | None = None  # to the best, which has none

    def mean(self, key: str) -> float | None:
        values = [results[key] for results in self.results.values() if results.get(key) is not None]
        return fmean(values) if values else None

    def curves(self, key: str) -> list[dict[str, NDArray]]:
        """For each seed, the values of a metric and of `AXES` at the steps that have it."""
        return [curve for folder in self.folders.values() if len((curve := _curve(folder, key))[key])]


def _results(folder: RunFolder) -> dict[str, Any]:
    again = f"remove {folder.path}, and the same command runs it again"
    try:
        results = json.loads(folder.result.read_bytes())
    except ValueError as error:
        raise UserError(f"{folder.result} is damaged: {again}") from error
    require(results.get("val/bpb") is not None, f"{folder.result} has no finite val/bpb to rank by: {again}")
    return results


def _curve(folder: RunFolder, key: str) -> dict[str, NDArray]:
    require(folder.metrics.exists(), f"{folder.metrics} is missing: remove {folder.path}, to run it again")
    with folder.metrics.open(encoding="utf-8-sig", newline="") as file:
        rows = [[float(row.get(name) or "nan") for name in (key, *AXES)] for row in csv.DictReader(file)]
    values, tokens, *others = np.array(rows).reshape(-1, 1 + len(AXES)).T
    kept = np.isfinite(values)
    curve = {key: values[kept], AXES[0]: tokens[kept]}
    for name, column in zip(AXES[1:], others, strict=True):  # a validation can fall between two rows of perf/ values
        known = np.isfinite(column)
        curve[name] = np.interp(tokens[kept], [0, *tokens[known]], [0, *column[known]])
    return curve


def rank(entries: list[tuple[Entrant, list[RunFolder]]]) -> list[Standing]:
    """Best first, by the mean over seeds of the last validation's BPB. The folders are in order of seed."""
    standings = [
        Standing(entrant, finished)
        for entrant, folders in entries
        if (finished := {seed: folder for seed, folder in enumerate(folders) if folder.result.exists()})
    ]
    standings.sort(key=lambda standing: standing.bpb)
    for standing in standings[1:]:
        standing.gap = paired_gap(standing.by_seed, standings[0].by_seed)
    return standings


def findings(standings: list[Standing]) -> list[str]:
    """What may be concluded, and what makes the terms less than equal."""
    best, *others = standings
    sentences = {
        "worse": "{best} is ahead of {names} by more than the noise between seeds.",
        "within noise": "The gap from {best} to {names} is within the noise: more --seeds may settle it.",
        "cannot tell": "One seed cannot tell the gap from {best} to {names} from noise: pass --seeds 3 or more.",
    }
    notes = [
        sentence.format(best=best.name, names=", ".join(names))
        for verdict, sentence in sentences.items()
        if (names := [other.name for other in others if other.gap and other.gap.verdict == verdict])
    ]
    for standing in standings:
        name, entrant, wait = standing.name, standing.entrant, standing.mean("perf/data_wait") or 0
        if entrant.trained:
            notes.append(f"{name} starts from trained weights, whose cost is not counted here.")
        if not entrant.same_tokens:
            notes.append(
                f"{name} brings its own tokenizer ({entrant.tokenizer}), so its windows and token counts are not the "
                "others'. BPB can be compared across vocabularies; loss and PPL cannot."
            )
        if wait > LONG_WAIT:
            notes.append(f"{name} spent {wait:.0%} of its time waiting for data, which lowers its speed.")
    return notes
