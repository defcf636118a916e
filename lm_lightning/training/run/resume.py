"""Which checkpoint a run resumes from, which options may change, and what resuming does to the run's folder."""

import inspect
import json
import logging
import math
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning as L
import yaml

from lm_lightning import storage
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, first_few, require
from lm_lightning.models import LanguageModel
from lm_lightning.optim import OptimSettings
from lm_lightning.step.weights import import_class
from lm_lightning.training import hardware
from lm_lightning.training.ranks import largest
from lm_lightning.training.run.folder import ANOTHER, RunFolder

log = logging.getLogger(__name__)

# The options that a resumed run must keep, and the exceptions among them.
FIXED = ("seed_everything", "model", "data", "objective", "optimizer", "lr_scheduler", "trainer.precision")
CLIPPING = ("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm")
FREE = ("model.compile", "model.activation_checkpointing")
FREE_IN_A_BRANCH = (*CLIPPING, *(f"model.optim.{name}" for name in asdict(OptimSettings()) if name != "name"))


@dataclass
class Start:
    """The checkpoint that a run resumes from."""

    path: Path
    step: int
    checkpoint: dict[str, Any]  # without the weights and the optimiser, which Lightning loads
    run: dict[str, Any]  # what `RunRecord` and the other callbacks stored
    named: str | None  # the --ckpt_path that this line of checkpoints descends from
    is_branch: bool = False  # whether the checkpoint comes from another folder
    has_new_data: bool = False  # whether a branch changes the sources, their weights or the validation sets


class RunRecord(L.Callback):
    """Stores what `fit` needs in every checkpoint, and says where a resumed run departs from its original plan."""

    def __init__(self, record: dict[str, Any], start: Start | None) -> None:
        """`record` holds the config, the global batch, the precision and the number of merged micro-batches."""
        self.start = start
        self.planned_lr: float | None = None  # the first group's next rate, by the checkpoint's schedule
        if start:
            self.record = record | {"lineage": start.run["lineage"], "named": start.named}
        else:  # all checkpoints that descend from one fresh start share a lineage
            self.record = record | {"lineage": secrets.token_hex(8), "named": None}

    def setup(self, trainer: L.Trainer, model: LanguageModel, stage: str) -> None:
        step, used = (self.start.step, self.start.run["hardware"]) if self.start else (0, [])
        ranks_agree = largest(trainer, step, -step) == [step, -step]  # the largest step is also the smallest
        require(ranks_agree, "the ranks found different checkpoints: all nodes must share the run folder")
        self.record["hardware"] = sorted({*used, hardware.device_name(trainer.strategy.root_device)})

    def on_save_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(storage.RUN, {}).update(self.record)

    def on_load_checkpoint(self, trainer: L.Trainer, model: LanguageModel, checkpoint: dict[str, Any]) -> None:
        self.planned_lr = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]
        before, now = checkpoint[storage.RUN]["global_batch"], self.record["global_batch"]
        if before != now and trainer.is_global_zero:
            log.warning(
                f"The global batch was {before} windows and is now {now}, so the steps from here differ from "
                f"the original run's. --global_batch_size {before} keeps it."
            )

    def on_train_start(self, trainer: L.Trainer, model: LanguageModel) -> None:
        if self.start and self.start.has_new_data:  # the parent's scores are of other text
            model.results = {name: value for name, value in model.results.items() if "val/" not in name}
        optimizer, last_lr = trainer.optimizers[0], model.totals.latest.get("lr")
        if self.planned_lr is None or last_lr is None or not trainer.is_global_zero:
            return
        is_as_planned = math.isclose(self.planned_lr, optimizer.param_groups[0]["lr"], rel_tol=0.1)
        lr = model.current_lr(optimizer)
        if not is_as_planned and not math.isclose(last_lr, lr, rel_tol=0.1):
            log.warning(
                f"The schedule follows the new budget and options, so the learning rate goes from {last_lr:.2e} to "
                f"{lr:.2e}. A branch can choose another --model.optim.lr."
            )


def _read(path: Path) -> Start:
    checkpoint = storage.read_checkpoint(path)
    run = checkpoint.get(storage.RUN, {})
    require("config" in run, f"{path} holds no run that fit can resume: start from its weights with --model.init_from")
    return Start(path, checkpoint["global_step"], storage.without_tensors(checkpoint), run, run["named"])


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
    """The start for `--ckpt_path`: a rewind if the checkpoint is in this folder, and otherwise a branch."""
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
    """Advice for a run whose last.ckpt is missing or damaged."""
    if saved := folder.steps_saved():
        path = max(saved, key=saved.__getitem__)
        return f"The newest good checkpoint is at step {saved[path]}: add --ckpt_path {path}"
    return f"There is no good checkpoint beside it; {ANOTHER}"


def require_same_run(start: Start, config: dict[str, Any], corpus: Corpus) -> None:
    """Refuse, by name, every changed option that would turn the rest of the run into a different run."""
    # Both configs are completed with today's defaults. So an option that is newer than the run must keep its default.
    defaults = storage.flatten(json.loads(json.dumps(asdict(OptimSettings()))), "model.optim.")
    for section in ("model", "data", "objective"):
        defaults |= _defaults(import_class(config[section]["class_path"]), section)
    before, now = (defaults | _fixed_options(each) for each in (start.run["config"], config))
    if config["trainer"]["precision"] and not before["trainer.precision"]:  # a flag may name what the default chose
        before["trainer.precision"] = start.run["precision"]

    free = (*FREE, *(f"data.{name}" for name in corpus.FREE_ON_RESUME))
    if start.is_branch:
        free += FREE_IN_A_BRANCH
        if corpus.sources():  # `Bookmark.branch` compares the settings that shape running text
            free += ("data",)
    before, now = dict.fromkeys(now, "unset") | before, dict.fromkeys(before, "unset") | now
    changed = [name for name in now if before[name] != now[name] and not _is_among(name, free)]
    if "data" in free and now["data.tokenizer"] not in (None, before["data.tokenizer"]):  # the weights keep their own
        changed.append("data.tokenizer")
    changed = [name for name in changed if name.endswith("class_path")] or changed  # another class has other options

    listed = first_few(f"{name} was {before[name]} and is now {now[name]}" for name in changed)
    remedy = ANOTHER
    if all(_is_among(name, FREE_IN_A_BRANCH) for name in changed):
        remedy = f"to branch from here, add --ckpt_path {start.path} and a new --run_dir"
    require(not changed, f"cannot resume from {start.path}: {listed}\nChange it back or, {remedy}")


def _is_among(name: str, options: tuple[str, ...]) -> bool:
    """Whether `name` is one of these options, or a key inside one."""
    return any(f"{name}.".startswith(f"{option}.") for option in options)


def _fixed_options(config: dict[str, Any]) -> dict[str, Any]:
    options = {name.replace(".dict_kwargs", ""): value for name, value in storage.flatten(config).items()}
    return {name: value for name, value in options.items() if _is_among(name, FIXED + CLIPPING)}


def _defaults(cls: type, prefix: str) -> dict[str, Any]:
    """The constructor's defaults, with those of the base classes that its `**kwargs` reach."""
    defaults = {}
    for base in reversed(cls.__mro__):
        for name, parameter in inspect.signature(base.__init__).parameters.items():  # type: ignore[misc]
            default = parameter.default
            defaults[f"{prefix}.{name}"] = list(default) if isinstance(default, tuple) else default
    return defaults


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
            storage.link_base(start.path, start.checkpoint[storage.KEY], folder.checkpoints)
            storage.link(start.path, folder.last)
    if is_same_run and folder.run_id and not folder.is_copy(start.run["config"] if start else config):
        folder.write_marker(folder.run_id)
    else:
        folder.new_id()
    storage.write_text(folder.config, text)
