"""Stop a run cleanly on a signal, or when its data fails.

Lightning's own handlers stop in the middle of a step, exit with code 0, and can hang under DDP.
"""

import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import lightning as L

from lm_lightning.data.background import stop_requested
from lm_lightning.errors import UserError
from lm_lightning.training.callbacks.loop_state import weights_may_be_swapped
from lm_lightning.training.ranks import Followed, SharedError, largest

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Stopped(SystemExit):
    """The run has saved and stopped on a signal. The exit code is 128 plus the signal's number, as in a shell."""

    def __init__(self, signum: int) -> None:
        super().__init__(128 + signum)
        self.signum = signum


class SafeSignals(L.Callback):
    """On Ctrl-C, SIGTERM or SIGUSR1 to any rank, finish the step, save, and raise `Stopped` on all ranks.

    When the data fails on any rank, as a stream does in an outage, all ranks save the last whole step and stop too.
    Put this callback first, so that no other has begun the next step when it saves.

    Args:
        save: Where to save, or a function that saves, such as `Checkpoints.save`.
    """

    def __init__(self, save: str | Path | Callable[[L.Trainer], None] = "checkpoints/last.ckpt") -> None:
        self.save = save if callable(save) else lambda trainer: trainer.save_checkpoint(save, weights_only=False)
        self.signum = 0
        self.data_failed = False
        self._is_fetching = False
        self._previous_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self._install(trainer)
        self._is_fetching = True

    def on_sanity_check_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self._install(trainer)

    def _install(self, trainer: L.Trainer) -> None:
        """Lightning has just installed its handlers, so ours replace them."""
        self._launcher = trainer.strategy.launcher
        self._pid = os.getpid()
        if threading.current_thread() is threading.main_thread() and not self._previous_handlers:
            self._previous_handlers = {signum: signal.signal(signum, self._handle) for signum in STOP_SIGNALS}

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker has inherited the handler, and `terminate` must still end it
            if signum == signal.SIGTERM:
                os._exit(0)
            return
        if signum == signal.SIGINT:
            if self.signum:
                os._exit(128 + signum)
            os.write(2, b"\nSaving at the end of this step. A second Ctrl-C stops at once.\n")
        elif self._launcher and not self.signum:
            self._launcher.kill(signum)  # the ranks that this one started may be waiting for the network
        self.signum = self.signum or signum
        stop_requested.set()

    def on_train_batch_start(self, trainer: L.Trainer, model: L.LightningModule, batch: Any, batch_idx: int) -> None:
        self._is_fetching = False
        # A rank whose data has failed never gets here. It joins this exchange from `on_exception`, and passes True.
        signum, failed = largest(trainer, self.signum, False)
        self.signum = self.signum or int(signum)
        if failed or (signum and batch_idx % trainer.accumulate_grad_batches == 0):
            self.save(trainer)
            raise Stopped(int(signum)) if signum else Followed

    def on_train_batch_end(self, *_: Any) -> None:
        self._is_fetching = True

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """A pre-empted job has no time to finish a long validation. `ExactResume` repeats it."""
        if trainer.state.fn != "fit" or weights_may_be_swapped(trainer):
            return
        if signum := int(largest(trainer, self.signum)[0]):
            if not trainer.sanity_checking:  # before step 1 there is nothing to save
                self.save(trainer)
            raise Stopped(signum)

    def on_exception(self, trainer: L.Trainer, model: L.LightningModule, error: BaseException) -> None:
        try:
            is_this_ranks_alone = isinstance(error, UserError) and not isinstance(error, SharedError)
            if self._is_fetching and trainer.training and is_this_ranks_alone:
                self.signum = int(largest(trainer, self.signum, True)[0])
                self.save(trainer)
                self.data_failed = True
        finally:
            self.on_train_end()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for signum, handler in self._previous_handlers.items():
            signal.signal(signum, handler)
        self._previous_handlers = {}
        self._is_fetching = False
        stop_requested.clear()
