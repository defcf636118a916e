"""Continue with smaller micro-batches when memory runs out."""

import gc
import logging
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch

from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, is_out_of_memory
from lm_lightning.training.callbacks.exact_resume import ExactResume
from lm_lightning.training.callbacks.loop_state import callbacks_of, weights_may_be_swapped
from lm_lightning.training.run.plan import largest_divisor

log = logging.getLogger(__name__)

COUNTED_IN_MICRO_BATCHES = ("accumulate_grad_batches", "limit_train_batches", "limit_val_batches", "val_check_interval")


class OutOfMemoryRetry(L.Callback):
    """Halve the micro-batch and double the accumulation when memory runs out. Each step keeps its windows.

    A callback cannot catch an error, so call this callback's `fit` in place of the trainer's.

    Args:
        save: A function such as `Checkpoints.save`. It is called when memory runs out, in case no retry helps.
    """

    def __init__(self, save: Callable[[L.Trainer], None] | None = None) -> None:
        self.save = save
        self._is_updating = False
        self._scratch: tempfile.TemporaryDirectory | None = None
        self._saved: Path | None = None  # the state to retry from, if training had begun
        self._can_retry = False

    def fit(
        self, trainer: L.Trainer, model: L.LightningModule, corpus: Corpus, ckpt_path: str | Path | None = None
    ) -> None:
        for needed in (ExactResume(), self):
            if not any(isinstance(callback, type(needed)) for callback in callbacks_of(trainer)):
                callbacks_of(trainer).insert(0, needed)
        self._saved = self._scratch = None
        try:
            while not self._try_fit(trainer, model, corpus, self._saved or ckpt_path):
                self._shrink(trainer, corpus)
                gc.collect()
                torch.cuda.empty_cache()
        finally:
            if self._scratch:
                self._scratch.cleanup()

    def _try_fit(
        self, trainer: L.Trainer, model: L.LightningModule, corpus: Corpus, ckpt_path: str | Path | None
    ) -> bool:
        self._saved, self._can_retry = None, False
        try:
            trainer.fit(model, datamodule=corpus, ckpt_path=ckpt_path)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._is_updating = True

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._is_updating = False

    def on_exception(self, trainer: L.Trainer, model: L.LightningModule, error: BaseException) -> None:
        """Save the last whole step. Several ranks cannot, as the others are waiting for this one's gradients."""
        is_whole = trainer.optimizers and not self._is_updating and not weights_may_be_swapped(trainer)
        self._can_retry = bool(is_out_of_memory(error) and is_whole and trainer.world_size == 1)
        if self._can_retry and not trainer.sanity_checking:  # a resumed run would skip the sanity check
            if self.save:
                self.save(trainer)
            Path(trainer.default_root_dir).mkdir(parents=True, exist_ok=True)
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix=".retry-", dir=trainer.default_root_dir)
            self._saved = Path(self._scratch.name, "retry.ckpt")
            trainer.save_checkpoint(self._saved, weights_only=False)

    def _shrink(self, trainer: L.Trainer, corpus: Corpus) -> None:
        if corpus.batch_size == 1 or self._is_updating:
            raise UserError(
                "out of memory, and a smaller micro-batch cannot help: try --model.activation_checkpointing true, "
                "a shorter --data.seq_len, --model.optim.name adamw8bit, or configs/trainer/fsdp.yaml"
            )
        counts = {name: getattr(trainer, name) for name in COUNTED_IN_MICRO_BATCHES}
        counts = {name: count for name, count in counts.items() if isinstance(count, int)}
        size = largest_divisor(corpus.batch_size * math.gcd(*counts.values()), corpus.batch_size // 2)
        counts = {name: count * corpus.batch_size // size for name, count in counts.items()}
        accumulation = counts["accumulate_grad_batches"]
        if not self._can_retry:
            flags = f"--data.batch_size {size} --trainer.accumulate_grad_batches {accumulation}"
            raise UserError(f"out of memory. The same run takes less with {flags}")
        log.warning(f"Out of memory: continuing with micro-batches of {size}, {accumulation} to a step.")
        corpus.batch_size = size
        for name, count in counts.items():
            setattr(trainer, name, count)
