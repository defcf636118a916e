"""Reads finished runs into frames, and ranks the arms by BPB."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lm_lightning.comparison.arms import Arm
from lm_lightning.comparison.verdicts import Gap, gap_to_first
from lm_lightning.errors import UserError, require
from lm_lightning.training.loggers.csv import read_metrics
from lm_lightning.training.run.folder import RunFolder

AXES = {"train/tokens": "Training tokens", "perf/flops": "Training FLOPs", "perf/train_seconds": "Seconds of training"}


@dataclass
class Standing:
    arm: Arm
    runs: pd.DataFrame  # a row for each finished run: its result.json, its `folder`, and the `bpb` that ranks it
    name: str
    bpb: float
    gap: Gap | None = None  # to the best arm, for which it stays None

    def mean(self, key: str) -> float:
        """The mean over the seeds, or NaN if no run has the key."""
        return float(self.runs[key].astype(float).mean()) if key in self.runs else np.nan


def read_results(folder: RunFolder) -> dict[str, Any]:
    """The contents of result.json, which are empty for a run that has not finished."""
    try:
        return dict(json.loads(folder.result.read_bytes())) if folder.result.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder.result} is damaged: remove {folder.path} to run it again") from error


def score(results: dict[str, Any], metrics: Sequence[str]) -> float:
    """The mean of some metrics, or infinity if one is missing or not finite."""
    return float(np.mean([np.inf if results.get(key) is None else results[key] for key in metrics]))


def history(folder: RunFolder) -> pd.DataFrame:
    """A run's metrics.csv. A validation can fall between two logged steps, so its FLOPs and time are interpolated."""
    frame = pd.DataFrame(read_metrics(folder.metrics).values() if folder.metrics.exists() else [])
    require("train/tokens" in frame, f"{folder.metrics} is missing or damaged: remove {folder.path} to run it again")
    frame = frame.reindex(columns=frame.columns.union(list(AXES))).dropna(subset="train/tokens")
    for axis in ("perf/flops", "perf/train_seconds"):
        known = frame.dropna(subset=axis)
        frame[axis] = np.interp(frame["train/tokens"], [0, *known["train/tokens"]], [0, *known[axis]])
    return frame


def rank(entries: list[tuple[Arm, list[RunFolder | None]]], metrics: Sequence[str] = ("val/bpb",)) -> list[Standing]:
    """Sort arms by their mean score. Every arm lists a folder for each seed, or None if that run does not count."""
    standings = []
    for arm, folders in entries:
        results = {place: read_results(each) | {"folder": each} for place, each in enumerate(folders) if each}
        bpbs = {place: score(row, metrics) for place, row in results.items()}
        if rows := {place: results[place] | {"bpb": bpb} for place, bpb in bpbs.items() if np.isfinite(bpb)}:
            runs = pd.DataFrame(rows.values(), index=list(rows))
            standings.append(Standing(arm, runs, arm.name, runs["bpb"].mean()))
    standings.sort(key=lambda standing: standing.bpb)
    table = pd.DataFrame([standing.runs["bpb"] for standing in standings]).to_numpy()
    for place, standing in enumerate(standings[1:], 1):
        standing.gap = gap_to_first(table, place)
    return standings
