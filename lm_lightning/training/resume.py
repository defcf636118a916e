"""Which checkpoint a run goes on from, and whether it is still the same run."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_lightning import storage
from lm_lightning.errors import UserError, require
from lm_lightning.training.folder import ANOTHER, RunFolder

log = logging.getLogger(__name__)

RUN = "lm_lightning_run"
"""The part of a checkpoint that only `fit` writes."""
FREE_IN_MODEL = ("compile", "activation_checkpointing")
FIXED_IN_TRAINER = ("precision", "gradient_clip_val", "gradient_clip_algorithm")


@dataclass
class Start:
    path: Path
    checkpoint: dict[str, Any]
    named: str | None  # the --ckpt_path that this line of checkpoints descends from

    @property
    def step(self) -> int:
        return self.checkpoint["global_step"]

    @property
    def tokens(self) -> int:
        return int(self.checkpoint[storage.KEY]["totals"]["tokens"])

    @property
    def run(self) -> dict[str, Any]:
        return self.checkpoint[RUN]


def _read(path: Path, named: str | None = None) -> Start:
    checkpoint = storage.read_checkpoint(path)
    require(RUN in checkpoint, f"{path} holds no run to go on with: start from its weights with --model.init_from")
    return Start(path, checkpoint, named or checkpoint[RUN]["named"])


def find_start(folder: RunFolder, ckpt_path: str | None) -> Start | None:
    """The named checkpoint, else the folder's last one, else None for a fresh run. Nothing is written."""
    named = None if ckpt_path in (None, "last") else Path(folder.best if ckpt_path == "best" else str(ckpt_path))
    try:
        last = _read(folder.last) if folder.last.exists() else None
    except UserError as error:
        if named is None:
            raise UserError(f"{error}\n{_way_back(folder)}") from error
        last = None
    if named is None:
        if last is None and any(folder.checkpoints.glob("*.ckpt")) and folder.result.exists():
            raise UserError(f"{folder.last} is missing\n{_way_back(folder)}")
        require(last or ckpt_path is None, f"there is no {folder.last} to go on from")
        return last or _newest(folder)
    if last and last.named == str(named.resolve()):  # the same command again must not undo its own progress
        log.info(f"This run has already gone on from {named}, so it goes on from its last checkpoint.")
        return last
    start = _read(named, str(named.resolve()))
    if folder.last.exists() or any(folder.checkpoints.glob("*.ckpt")):
        lineage = (
            last.run["lineage"] if last else start.run["lineage"] if named.parent.samefile(folder.checkpoints) else None
        )
        require(lineage == start.run["lineage"], f"{folder.path} holds another run than {named}; {ANOTHER}")
    else:
        folder.require_unused()
    return start


def _newest(folder: RunFolder) -> Start | None:
    """Without last.ckpt: a kill during the very first save can leave the other copies."""
    if saved := folder.steps_saved():
        return _read(max(saved, key=saved.__getitem__))
    folder.require_unused()
    return None


def _way_back(folder: RunFolder) -> str:
    if saved := folder.steps_saved():
        path = max(saved, key=saved.__getitem__)
        return f"The newest good checkpoint is at step {saved[path]}: add --ckpt_path {path}"
    return f"There is no good checkpoint beside it; {ANOTHER}"


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each option of a class by its name. An option that is itself a dict stays whole, so that a new key shows."""
    if isinstance(value, dict) and ("class_path" in value or name == "model.optim"):
        options = {key: inner for key, inner in value.items() if key not in ("init_args", "dict_kwargs")}
        for key, inner in (options | value.get("init_args", {}) | value.get("dict_kwargs", {})).items():
            yield from _flatten(inner, f"{name}.{key}")
    else:
        yield name, value


def require_same_run(start: Start, config: dict[str, Any], free_in_data: frozenset[str]) -> None:
    """Refuse by name every change that would make the rest of the run another run."""
    free = {f"model.{name}" for name in FREE_IN_MODEL} | {f"data.{name}" for name in free_in_data}

    def fixed(settings: dict[str, Any]) -> dict[str, Any]:
        values = {f"trainer.{name}": settings["trainer"][name] for name in FIXED_IN_TRAINER}
        for name in ("seed_everything", "model", "data"):
            values |= dict(_flatten(settings[name], name))
        return {name: value for name, value in values.items() if name not in free}

    before, now = fixed(start.run["config"]), fixed(config)
    # An option on one side only belongs to another class, which is a change of its own, or to another version.
    changed = [name for name in now if name in before and before[name] != now[name]]
    changed = [name for name in changed if name.endswith("class_path")] or changed
    listed = "; ".join(f"{name} was {before[name]} and is now {now[name]}" for name in changed)
    require(not changed, f"cannot go on from {start.path}: {listed}\nChange it back or, {ANOTHER}")
