"""A run keeps the precision that it started with, although the default depends on the machine."""

import logging
from typing import Any

import lightning as L
from lightning.pytorch.plugins import MixedPrecision, Precision

from lm_lightning.checkpoint import import_class
from lm_lightning.training.run.resume import Start
from lm_lightning.training.trainer import as_list

log = logging.getLogger(__name__)


def keep_precision(trainer: L.Trainer, options: dict[str, Any], start: Start | None) -> str:
    """Give a resumed run its own precision in place of this machine's default, and return the run's precision.

    `options` are the trainer's options, in plain values. A precision that they choose is left alone.
    """
    plugins = [import_class(plugin["class_path"]) for plugin in as_list(options["plugins"])]
    if start is None or options["precision"] or any(issubclass(plugin, Precision) for plugin in plugins):
        return trainer.precision

    default, device = trainer.precision, trainer.strategy.root_device.type
    # A checkpoint that names no precision had the default of its release, which was float32 on every CPU.
    own = start.run.get("precision", "32-true" if device == "cpu" else default)
    if own == default:
        return own
    if own == "32-true":
        trainer.strategy.precision_plugin = Precision()
    elif own == "bf16-mixed" or (own == "16-mixed" and device == "cuda"):
        trainer.strategy.precision_plugin = MixedPrecision(own, device)
    else:
        log.warning(f"This run started in precision {own}, which cannot run here, so it continues in {default}.")
        return own
    log.info(f"This run keeps its precision, {own}. A new run on this machine would use {default}.")
    return own
