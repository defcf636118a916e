"""Ranks finished runs by BPB, and tests each gap against the noise between seeds."""

import json
import math
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from lm_lightning.comparison.terms import Entrant
from lm_lightning.data import leaks
from lm_lightning.errors import UserError, require
from lm_lightning.training.loggers.csv import read_metrics
from lm_lightning.training.run.folder import RunFolder

AXES = ("train/tokens", "perf/flops", "perf/train_seconds")
LONG_WAIT = 0.1  # the share of time spent waiting for data that is worth a note


@dataclass
class Gap:
    """A difference in BPB. Its 95% confidence interval is `size` ± `margin`. One seed gives no margin."""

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
    return Gap(fmean(gaps), float(stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)))


class Standing:
    """A config's finished runs, by seed."""

    def __init__(self, entrant: Entrant, folders: dict[int, RunFolder]) -> None:
        self.entrant = entrant
        self.name = entrant.name
        self.folders = folders
        self.results = {seed: read_results(folder) for seed, folder in folders.items()}
        self.by_seed = {seed: results["val/bpb"] for seed, results in self.results.items()}
        self.bpb = fmean(self.by_seed.values())
        self.spread = stdev(self.by_seed.values()) if len(folders) > 1 else None
        self.gap: Gap | None = None  # to the best config, for which it stays None

    def mean(self, key: str) -> float | None:
        values = [results[key] for results in self.results.values() if results.get(key) is not None]
        return fmean(values) if values else None

    @property
    def probe_keys(self) -> list[str]:
        """A probe's metrics: its accuracies and its chance."""
        return [key for key in next(iter(self.results.values())) if key.startswith(("val/accuracy", "val/chance"))]

    def devices(self) -> set[str]:
        """The hardware that its runs used."""
        return {name for results in self.results.values() for name in results.get("hardware", [])}

    def loss_by_position(self) -> list[tuple[NDArray, NDArray]]:
        """For each seed, the N and the last value of each `val/position/N`."""
        curves = []
        for folder in self.folders.values():
            last = {key: value for row in read_metrics(folder.metrics).values() for key, value in row.items()}
            found = {int(key.rpartition("/")[2]): last[key] for key in last if key.startswith("val/position/")}
            curves += [tuple(np.array(sorted(found.items())).T)] if found else []
        return curves

    def curves(self, key: str) -> list[dict[str, NDArray]]:
        """For each seed, the values of a metric and of `AXES` at the steps that have it."""
        return [curve for folder in self.folders.values() if len((curve := _curve(folder, key))[key])]


def read_results(folder: RunFolder) -> dict[str, Any]:
    """The contents of result.json, which are empty for a run that has not finished."""
    try:
        return dict(json.loads(folder.result.read_bytes())) if folder.result.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder.result} is damaged: remove {folder.path} to run it again") from error


def has_score(folder: RunFolder) -> bool:
    return read_results(folder).get("val/bpb") is not None


def _curve(folder: RunFolder, key: str) -> dict[str, NDArray]:
    require(folder.metrics.exists(), f"{folder.metrics} is missing: remove {folder.path} to run it again")
    rows = [[row.get(name, math.nan) for name in (key, *AXES)] for row in read_metrics(folder.metrics).values()]
    values, tokens, *others = np.array(rows).reshape(-1, 1 + len(AXES)).T
    require(np.isfinite(tokens).any(), f"{folder.metrics} has no {AXES[0]}: remove {folder.path} to run it again")
    kept = np.isfinite(values) & np.isfinite(tokens)
    curve = {key: values[kept], AXES[0]: tokens[kept]}
    for name, column in zip(AXES[1:], others, strict=True):  # a validation can fall between two logged steps
        known = np.isfinite(column) & np.isfinite(tokens)
        curve[name] = np.interp(tokens[kept], [0, *tokens[known]], [0, *column[known]])
    return curve


def rank(entries: list[tuple[Entrant, list[RunFolder]]]) -> list[Standing]:
    """Sort configs by their final BPB, averaged over seeds. Each config's folders are in order of seed."""
    standings = [
        Standing(entrant, finished)
        for entrant, folders in entries
        if (finished := {seed: folder for seed, folder in enumerate(folders) if has_score(folder)})
    ]
    standings.sort(key=lambda standing: standing.bpb)
    for standing in standings[1:]:
        standing.gap = paired_gap(standing.by_seed, standings[0].by_seed)
    return standings


def mixed_hardware(standings: list[Standing]) -> list[str]:
    """A note, if the comparison was continued on another machine."""
    devices = sorted({name for standing in standings for name in standing.devices()})
    note = f"The runs used different hardware ({'; '.join(devices)}), so their times and speeds cannot be compared."
    return [note] if len(devices) > 1 else []


def findings(standings: list[Standing]) -> list[str]:
    """The conclusions, followed by every reason to be careful with them."""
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
    if best.bpb >= (best.mean("val/xz_bpb") or math.inf):
        notes.append("No config beats xz on this text, so the ranking says little: raise the budget.")
    if any(standing.mean("val/partial") for standing in standings):
        notes.append("A score marked partial covers only a part of the validation text (--trainer.limit_val_batches).")
    elif len({results.get("val/bytes") for standing in standings for results in standing.results.values()}) > 1:
        notes.append("The runs were scored on different amounts of text, so rank them again in a new --output.")
    for standing in standings:
        name, entrant = standing.name, standing.entrant
        wait = standing.mean("perf/data_wait") or 0
        if len(standing.by_seed) < max(len(other.by_seed) for other in standings):
            notes.append(f"{name}'s mean leaves out its failed runs, which flatters it if they diverged.")
        if warning := leaks.mark(standing.mean("trained_share")):
            notes.append(f"{name}: {warning}")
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
