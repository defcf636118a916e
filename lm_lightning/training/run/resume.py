"""Which checkpoint a run resumes from, and what that does to its folder."""

import logging
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import yaml

from lm_lightning import storage
from lm_lightning.errors import UserError, require
from lm_lightning.storage import RUN
from lm_lightning.training.ranks import Ranks
from lm_lightning.training.run.folder import ANOTHER, RunFolder

log = logging.getLogger(__name__)


@dataclass
class Start:
    """What `fit` needs to know of the checkpoint that it resumes from. Lightning loads the rest."""

    path: Path
    step: int
    description: dict[str, Any]  # of the model
    run: dict[str, Any]  # what `RunRecord` and the other callbacks stored
    others: dict[str, Any]  # the small entries, among them the corpus's state
    named: str | None  # the --ckpt_path that this line of checkpoints descends from
    is_branch: bool = False  # the checkpoint comes from another folder

    @property
    def scored_tokens(self) -> int:
        return int(self.description["totals"]["tokens"])


class RunRecord(L.Callback):
    """Stores the run's config and ancestry in every checkpoint, so that `fit` can resume from it."""

    def __init__(
        self, config: dict[str, Any], global_batch: int, merged: int, precision: str, start: Start | None
    ) -> None:
        self.step = start.step if start else 0
        # All checkpoints that descend from one fresh start share a lineage.
        lineage, named = (start.run["lineage"], start.named) if start else (secrets.token_hex(8), None)
        self.record = {"config": config, "lineage": lineage, "named": named, "global_batch": global_batch}
        self.record |= {"merged": merged, "precision": precision}
        if start and (before := start.run["global_batch"]) != global_batch:
            log.warning(
                f"The global batch was {before} windows and is now {global_batch}, so the steps from here differ from "
                f"the original run's. --global_batch_size {before} keeps it."
            )

    def setup(self, trainer: L.Trainer, model: Any, stage: str) -> None:
        require(
            Ranks(trainer).largest(self.step, -self.step) == [self.step, -self.step],
            "the ranks found different checkpoints: all nodes must share the run folder",
        )

    def on_save_checkpoint(self, trainer: L.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RUN, {}).update(self.record)


def _read(path: Path) -> Start:
    checkpoint = storage.read_checkpoint(path)
    run = checkpoint.get(RUN, {})
    require("config" in run, f"{path} holds no run that fit can resume: start from its weights with --model.init_from")
    large = (*storage.WEIGHTS, "averaging_state", "optimizer_states", "callbacks")
    others = {key: value for key, value in checkpoint.items() if key not in large}
    return Start(path, checkpoint["global_step"], checkpoint[storage.KEY], run, others, run["named"])


def find_start(folder: RunFolder, ckpt_path: str | None) -> Start | None:
    """Return the named checkpoint, else the folder's last one, else None for a fresh run. Nothing is written."""
    if ckpt_path not in (None, "last"):
        return _named_start(folder, folder.best if ckpt_path == "best" else storage.checkpoint_file(str(ckpt_path)))
    if folder.last.exists():
        try:
            return _read(folder.last)
        except UserError as error:
            raise UserError(f"{error}\n{_way_back(folder)}") from error
    saved = folder.steps_saved()
    if saved and folder.result.exists():
        raise UserError(f"{folder.last} is missing\n{_way_back(folder)}")
    require(ckpt_path is None, f"there is no {folder.last} to resume from")
    if saved:  # a kill during the very first save can leave a checkpoint under its other names only
        return _read(max(saved, key=saved.__getitem__))
    folder.require_unused()
    return None


def _named_start(folder: RunFolder, path: Path) -> Start:
    try:
        last = _read(folder.last)
    except UserError:
        last = None
    whole_path, home = path.resolve(), folder.path.resolve()
    is_inside = whole_path.is_relative_to(home)
    name = str(whole_path.relative_to(home) if is_inside else whole_path)  # relative, so that it survives a rename
    if last and last.named in (name, str(whole_path)):  # repeating a command must not undo its own progress
        log.info(f"This run has already resumed from {path}, so it resumes from its last checkpoint.")
        return last

    start = _read(path)
    start.named, start.is_branch = name, not is_inside
    if last:
        require(last.run["lineage"] == start.run["lineage"], f"{folder.path} holds another run than {path}; {ANOTHER}")
    elif not is_inside:
        folder.require_unused()
    return start


def _way_back(folder: RunFolder) -> str:
    if saved := folder.steps_saved():
        path = max(saved, key=saved.__getitem__)
        return f"The newest good checkpoint is at step {saved[path]}: add --ckpt_path {path}"
    return f"There is no good checkpoint beside it; {ANOTHER}"


def open_folder(folder: RunFolder, start: Start | None, config: dict[str, Any]) -> None:
    """Make the folder ready for training from `start`. A fresh run, a branch, a rewind and a copy each get a new id."""
    folder.lock()
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if start is None:
        folder.require_unused()
        is_same_run = folder.config.exists() and folder.config.read_bytes() == text.encode()  # it died before saving
    else:
        is_same_run = folder.last.exists() and start.path.samefile(folder.last)
        if not is_same_run and (folder.last.exists() or folder.result.exists()):
            log.info(f"What this run had after step {start.step} is now in {folder.set_aside_after(start.step)}.")
        if not folder.last.exists():
            storage.link_base(start.path, start.description, folder.checkpoints)
            storage.link(start.path, folder.last)
    if is_same_run and folder.run_id and not folder.is_copy():
        folder.write_marker(folder.run_id)
    else:
        folder.new_id()
    storage.write_text(folder.config, text)
