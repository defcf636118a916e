"""The run folder: its files, its lock and its checkpoints."""

import json
import math
import secrets
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_lightning import storage
from lm_lightning.errors import UserError, require

FORMAT = 1
ANOTHER = "to start a new run, pass another --run_dir"


def write_results(path: str | Path, results: dict[str, Any]) -> None:
    """Flat JSON. JSON has no NaN or infinity, so those are null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in results.items()}
    storage.write_text(path, json.dumps(plain, indent=2) + "\n")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.last, self.best = self.checkpoints / "last.ckpt", self.checkpoints / "best.ckpt"
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.csv"
        self.result, self.marker = self.path / "result.json", self.path / "run.json"
        self._lock: FileLock | None = None

    def lock(self) -> None:
        """Held until `unlock` or the end of the process, however it ends."""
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

    @property
    def run_id(self) -> str | None:
        """What the loggers know this run by. None in a folder that holds no run."""
        if not self.marker.exists():
            return None
        try:
            marker = json.loads(self.marker.read_bytes())
            version, run_id = marker["format"], marker["id"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.marker} is damaged or not ours: remove it or, {ANOTHER}") from error
        require(version <= FORMAT, f"{self.path} was written by a newer lm_lightning: upgrade, to go on with it")
        return run_id

    def new_id(self) -> None:
        storage.write_text(self.marker, json.dumps({"format": FORMAT, "id": secrets.token_hex(6)}) + "\n")

    def require_unused(self) -> None:
        """A fresh run may replace only the beginnings of a run that never saved."""
        taken = [self.result, *self.checkpoints.glob("*.ckpt")] + ([] if self.run_id else [self.config, self.metrics])
        for path in taken:
            require(not path.exists(), f"{path} exists, and there is no last.ckpt to go on from; {ANOTHER}")

    def numbered(self) -> dict[int, Path]:
        """By step, oldest first."""
        found = {path.stem.removeprefix("step-"): path for path in self.checkpoints.glob("step-*.ckpt")}
        return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))

    def save(self, checkpoint: dict[str, Any], *, best: bool, last: bool, keep: int) -> None:
        """last.ckpt comes last: a kill before it replays the same steps, and writes the others again.

        They are copies and not links, so that damage to one spares the rest.
        """
        numbered = self.checkpoints / f"step-{checkpoint['global_step']:07d}.ckpt"
        first, *others = [self.best] * best + [numbered] * (last and keep > 0) + [self.last] * last
        storage.write_checkpoint(checkpoint, first)
        for path in others:
            copy(first, path)
        for path in list(self.numbered().values())[:-keep] if keep else ():
            path.unlink()

    def steps_saved(self) -> dict[Path, int]:
        """The step of each checkpoint that can be read."""
        steps = {}
        for path in sorted(self.checkpoints.glob("*.ckpt")):
            try:
                steps[path] = storage.read_checkpoint(path).get("global_step", 0)
            except UserError:
                continue
        return steps

    def set_aside_after(self, step: int) -> Path:
        """Before a run goes back to an earlier step, move what came after it to a folder of its own."""
        aside = next(path for n in count(1) if not (path := self.path / f"superseded-{n}").exists())
        aside.mkdir()
        saved = self.steps_saved()
        later = [path for path in self.checkpoints.glob("*.ckpt") if saved.get(path, math.inf) > step]
        if self.metrics.exists():
            copy(self.metrics, aside / self.metrics.name)
        for path in (*later, *filter(Path.exists, [self.result])):
            path.rename(aside / path.name)
        return aside


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, storage.replacing(target) as file:
        shutil.copyfileobj(original, file, 1 << 22)
