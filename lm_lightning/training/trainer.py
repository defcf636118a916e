"""Lightning's `Trainer` with this project's defaults."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lm_lightning.errors import UserError, require
from lm_lightning.training import hardware
from lm_lightning.training.callbacks import AtomicCheckpointIO
from lm_lightning.training.callbacks.budget import StepTimer
from lm_lightning.training.callbacks.progress import Progress
from lm_lightning.training.ranks import end_with_parent, started_by_rank_zero

log = logging.getLogger(__name__)


def as_list(value: Any) -> list[Any]:
    """The objects in a trainer option, which may be a list, one object, a flag or None."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


@contextmanager
def explaining_options(*errors: type[Exception]) -> Iterator[None]:
    """Turn Lightning's refusal of an option into a message."""
    refusals: tuple[type[Exception], ...] = (MisconfigurationException, *errors)
    try:
        yield
    except refusals as error:
        raise UserError(f"the trainer's options do not work here: {' '.join(str(error).split())}") from error


def build_trainer(options: dict[str, Any], loggers: list[Any]) -> L.Trainer:
    """`options` are the user's trainer options, instantiated. The user's loggers are added to `loggers`."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.INFO if options["profiler"] else logging.WARNING)
    hardware.configure_allocator()
    require((options["gradient_clip_val"] or 0) >= 0, "--trainer.gradient_clip_val cannot be negative")

    callbacks, plugins = as_list(options["callbacks"]), as_list(options["plugins"])
    require(
        not any(isinstance(plugin, AsyncCheckpointIO) for plugin in plugins),
        "AsyncCheckpointIO is not supported: a checkpoint must be on disk before an older one is deleted",
    )
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if options["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(Progress())
    ours: dict[str, Any] = {
        "callbacks": callbacks,
        "plugins": plugins,
        "logger": options["logger"] is not False and (loggers + as_list(options["logger"]) or False),
        "max_time": None,
        # True would add a default ModelCheckpoint beside our own callback.
        "enable_checkpointing": options["enable_checkpointing"] is not False
        and any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_model_summary": bool(options["enable_model_summary"]),
        "enable_autolog_hparams": False,  # `fit` logs the whole config
        "use_distributed_sampler": False,
    }
    if _is_only_slurm_task(plugins):
        # Lightning expects SLURM to start a task for each device. With this plugin, it starts the ranks itself.
        require(options["num_nodes"] == 1, "this SLURM job has one task: for several nodes, pass --ntasks-per-node")
        plugins.append(LightningEnvironment())
    elif options["devices"] == "auto":
        ours |= hardware.launched_layout()
    with explaining_options(ValueError, TypeError, RuntimeError, ImportError):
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


def _is_only_slurm_task(plugins: list[Any]) -> bool:
    """Whether SLURM started just this process, and neither torchrun nor a plugin describes the other ranks."""
    is_described = TorchElasticEnvironment.detect() or any(isinstance(each, ClusterEnvironment) for each in plugins)
    return os.environ.get("SLURM_NTASKS") == "1" and not is_described
