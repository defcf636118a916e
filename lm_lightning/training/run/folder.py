"""The run folder: its files, its lock and its identity."""

import json
import math
import secrets
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_lightning import storage
from lm_lightning.data import Corpus
from lm_lightning.data.loaders import scored_share
from lm_lightning.data.windows import Split
from lm_lightning.errors import UserError, require
from lm_lightning.migrate import run_marker

FORMAT = 1
ANOTHER = "to start a new run, pass another --run_dir"


def split_report(corpus: Corpus, split: Split) -> dict[str, Any]:
    """What a reader needs to compare a score on this split with another."""
    facts = corpus.text.report(split, scored_share(corpus, split))
    return {"corpus": corpus.text.name, "split": split, "partial": corpus.is_partial(split)} | facts


def collect_results(
    metrics: dict[str, float], prefix: str, report: dict[str, Any], trained_share: float | None
) -> dict[str, Any]:
    """A model's metrics, without those by position or layer. Two facts about the split are popped from `report`."""
    results: dict[str, Any] = {
        name: value for name, value in metrics.items() if "/position/" not in name and not name.startswith("layers/")
    }
    if report:
        results |= {f"{prefix}/{name}": report.pop(name) for name in ("partial", "xz_bpb")}
        results["trained_share"] = trained_share
    return results


def write_results(path: str | Path, results: dict[str, Any]) -> None:
    """Write flat JSON. JSON has no NaN or infinity, so those become null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in results.items()}
    storage.write_text(path, json.dumps(plain, indent=2) + "\n")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.result = self.path / "result.json"
        self.diverged = self.path / "diverged.txt"  # in place of the result, with the reason
        self.marker = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self._lock: FileLock | None = None

    def lock(self) -> None:
        """Keep other runs out, until `unlock` or the end of the process."""
        if self._lock:
            return
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)
        except Timeout:
            raise UserError(f"another live run is using {self.path}: wait for it or, {ANOTHER}") from None
        except OSError as error:
            raise UserError(f"cannot write in {self.path}: {error.strerror}; pass another --run_dir") from error
        self._lock = lock

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _read_marker(self) -> dict[str, Any]:
        if not self.marker.exists():
            return {}
        try:
            marker = json.loads(self.marker.read_bytes())
            version, _ = marker["format"], marker["id"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.marker} is damaged or not ours: remove it or, {ANOTHER}") from error
        require(version <= FORMAT, f"{self.path} was written by a newer lm_lightning: upgrade, to resume it")
        return marker

    @property
    def run_id(self) -> str | None:
        """The id by which the loggers know this run. It is None in a folder that holds no run."""
        return self._read_marker().get("id")

    def new_id(self) -> None:
        self.write_marker(secrets.token_hex(6))

    def write_marker(self, run_id: str) -> None:
        marker = {"format": FORMAT, "id": run_id, "path": str(self.path.resolve())}
        storage.write_text(self.marker, json.dumps(marker) + "\n")

    def is_copy(self, config: dict[str, Any]) -> bool:
        """Whether the run last trained, with this config, in another folder that still holds it."""
        with suppress(UserError, OSError):
            before = RunFolder(run_marker(self._read_marker(), config)["path"])
            return not before.path.samefile(self.path) and before.run_id == self.run_id
        return False

    def require_unused(self) -> None:
        """A fresh run may overwrite only the files of a run that never saved."""
        taken = [self.result, *self.checkpoints.glob("*.ckpt")]
        if not self.run_id:
            taken += [self.config, self.metrics]
        for path in taken:
            require(not path.exists(), f"{path} exists, and there is no last.ckpt to resume from; {ANOTHER}")

    def keep_newest(self, keep: int) -> None:
        """Delete all but the newest `keep` numbered checkpoints. With 0, which turns them off, delete none."""
        found = {path.stem.removeprefix("step-"): path for path in self.checkpoints.glob("step-*.ckpt")}
        for step in sorted(filter(str.isdecimal, found), key=int)[:-keep]:
            found[step].unlink()

    def steps_saved(self) -> dict[Path, int]:
        """The step of each checkpoint that can be read."""
        steps = {}
        for path in sorted(self.checkpoints.glob("*.ckpt")):
            with suppress(UserError):
                steps[path] = storage.read_checkpoint(path).get("global_step", 0)
        return steps

    def set_aside_after(self, step: int) -> Path:
        """Before a run goes back to an earlier step, move what came after that step to a folder of its own."""
        names = (self.path / f"superseded-{number}" for number in count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir()
        saved = self.steps_saved()
        later = [path for path in self.checkpoints.glob("*.ckpt") if saved.get(path, math.inf) > step]
        if self.metrics.exists():
            shutil.copyfile(self.metrics, aside / self.metrics.name)
        for path in (*later, *filter(Path.exists, [self.result])):
            path.rename(aside / path.name)
        return aside
