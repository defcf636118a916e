"""Lightning's `Trainer` with this project's defaults."""

import logging
from types import MethodType
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import ReduceLROnPlateau, instantiate_class
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lm_lightning.errors import explained, require
from lm_lightning.models import LanguageModel
from lm_lightning.training import hardware
from lm_lightning.training.callbacks import AtomicCheckpointIO
from lm_lightning.training.callbacks.progress import Progress
from lm_lightning.training.callbacks.stock import StepTimer
from lm_lightning.training.loggers import CsvLogger, TensorBoardLogger
from lm_lightning.training.ranks import end_with_parent, started_by_rank_zero
from lm_lightning.training.run.folder import RunFolder
from lm_lightning.training.run.plan import PLANNED

log = logging.getLogger(__name__)

REFUSED = "the trainer's options do not work here"


def _as_list(value: Any) -> list[Any]:
    """The objects in a trainer option, which may be a list, one object, a flag or None."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _has(objects: list[Any], kind: type) -> bool:
    return any(isinstance(each, kind) for each in objects)


def build_trainer(options: dict[str, Any], loggers: list[Logger]) -> L.Trainer:
    """`options` are the user's trainer options, instantiated. The user's loggers are added to `loggers`."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.INFO if options["profiler"] else logging.WARNING)
    hardware.configure_allocator()
    require((options["gradient_clip_val"] or 0) >= 0, "--trainer.gradient_clip_val cannot be negative")

    callbacks, plugins = _as_list(options["callbacks"]), _as_list(options["plugins"])
    require(
        not _has(plugins, AsyncCheckpointIO),
        "AsyncCheckpointIO is not supported: a checkpoint must be on disk before an older one is deleted",
    )
    if not _has(plugins, CheckpointIO):
        plugins.append(AtomicCheckpointIO())
    if options["enable_progress_bar"] is not False and not _has(callbacks, ProgressBar):
        callbacks.append(Progress())
    loggers = [] if options["logger"] is False else loggers + _as_list(options["logger"])
    ours: dict[str, Any] = {
        "callbacks": callbacks,
        "plugins": plugins,
        "logger": loggers or False,
        "max_time": None,  # `StepTimer` takes its place
        # True would add a default ModelCheckpoint beside our own callback.
        "enable_checkpointing": options["enable_checkpointing"] is not False and _has(callbacks, Checkpoint),
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,  # `fit` logs the whole config
        "use_distributed_sampler": False,
    }
    if hardware.is_only_slurm_task() and not _has(plugins, ClusterEnvironment):
        # Lightning expects SLURM to start a task for each device. With this plugin, it starts the ranks itself.
        require(options["num_nodes"] == 1, "this SLURM job has one task: for several nodes, pass --ntasks-per-node")
        plugins.append(LightningEnvironment())
    elif options["devices"] == "auto":
        ours |= hardware.launched_layout()
    with explained(REFUSED, MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError):
        if options["max_time"]:
            callbacks.append(StepTimer(options["max_time"]))
        trainer = L.Trainer(**options | ours)
        if isinstance(trainer.strategy, ParallelStrategy) and trainer.strategy.cluster_environment:
            trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)

    visible = trainer.accelerator.auto_device_count()
    if options["devices"] == "auto" and trainer.num_devices < visible and trainer.is_global_zero:
        log.warning(
            f"The run uses {trainer.num_devices} of each node's {visible} devices, one for each process that was "
            f"launched. To use them all, pass --ntasks-per-node={visible} to SLURM, or --nproc-per-node to torchrun."
        )
    if trainer.strategy.root_device.type == "cpu":
        hardware.keep_freed_memory()
        if options["accelerator"] == "auto":
            hardware.warn_of_unusable_gpu()
    if started_by_rank_zero(trainer):
        end_with_parent()
    return trainer


def training_trainer(options: dict[str, Any], folder: RunFolder) -> L.Trainer:
    """The trainer of a run. `Plan.apply` sets its budget later, once the corpus is known."""
    options = {name: value for name, value in options.items() if name not in PLANNED}
    if not _chooses_precision(options):
        options["precision"] = hardware.training_precision(options["accelerator"])
    options["default_root_dir"] = options["default_root_dir"] or folder.path
    options |= {"min_epochs": 0, "max_epochs": 1, "check_val_every_n_epoch": None}  # the run is one long epoch
    trainer = build_trainer(options, [CsvLogger(folder.path), TensorBoardLogger(folder.path)])
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:  # apart from our own last.ckpt
            callback.dirpath = f"{trainer.default_root_dir}/checkpoints/lightning"
    if trainer.strategy.root_device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    return trainer


def _chooses_precision(options: dict[str, Any]) -> bool:
    return bool(options["precision"]) or _has(_as_list(options["plugins"]), Precision)


def keep_precision(trainer: L.Trainer, options: dict[str, Any], own: str) -> str:
    """Give a resumed run its `own` precision in place of this machine's default. Return the one to record."""
    default, device = trainer.precision, trainer.strategy.root_device.type
    if _chooses_precision(options) or own == default:
        return default
    if own == "32-true":
        trainer.strategy.precision_plugin = Precision()
    elif own == "bf16-mixed" or (own == "16-mixed" and device == "cuda"):
        trainer.strategy.precision_plugin = MixedPrecision(own, device)  # type: ignore[arg-type]
    else:
        log.warning(f"This run started in precision {own}, which cannot run here, so it continues in {default}.")
        return own
    log.info(f"This run keeps its precision, {own}. A new run on this machine would use {default}.")
    return own


def replace_optimizer(model: LanguageModel, optimizer: dict | None, scheduler: dict | None) -> None:
    """Apply `--optimizer` and `--lr_scheduler`. A corpus has no epochs, so the scheduler counts steps."""
    if optimizer:
        log.info("--optimizer replaces the optimiser and schedule of --model.optim.")
    else:
        log.info("--lr_scheduler replaces the schedule of --model.optim.")

    def configure_optimizers(self: LanguageModel) -> Any:
        with explained("--optimizer or --lr_scheduler cannot be built", ValueError, TypeError, KeyError):
            built = instantiate_class(self.parameters(), optimizer) if optimizer else self.build_optimizer()
            if not scheduler:
                return built
            schedule = instantiate_class(built, scheduler)
        config = {"scheduler": schedule, "interval": "step"}
        if isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):  # it steps at each validation
            config["monitor"] = schedule.monitor if isinstance(schedule, ReduceLROnPlateau) else "val/loss"
            config["frequency"] = self.trainer.val_check_interval
        return {"optimizer": built, "lr_scheduler": config}

    model.configure_optimizers = MethodType(configure_optimizers, model)  # type: ignore[method-assign]
