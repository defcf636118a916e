"""Callbacks that plant a fault in a run, or watch it."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision

from lm_lightning.data import SourceUnavailable


class Signal(L.Callback):
    """Signals this process during a step: the one after `step` others, or the validation after it."""

    def __init__(self, step: int, name: str = "SIGTERM", times: int = 1, validating: bool = False, rank: int = 0):
        self.step, self.name, self.times, self.validating, self.rank = step, name, times, validating, rank

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.validating, trainer.global_rank) == (self.step, self.validating, self.rank):
            times, self.times = self.times, 0
            for _ in range(times):
                signal.raise_signal(getattr(signal, self.name))

    on_validation_batch_start = on_train_batch_start


class Slow(L.Callback):
    """Leaves time for a signal to arrive."""

    def on_train_batch_start(self, *_):
        time.sleep(0.01)


class KillWhileSaving(L.Callback):
    """SIGKILL at the n-th name that a checkpoint gets: with the file half written, or just before it is linked."""

    def __init__(self, nth: int):
        self.left = nth

    def on_train_start(self, trainer, _):
        fsync, link = os.fsync, os.link

        def fatal_link(*paths):
            self.left -= 1
            if self.left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            link(*paths)

        def fatal(descriptor):
            self.left -= ".ckpt" in str(Path(f"/proc/self/fd/{descriptor}").readlink())
            if self.left == 0:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            fsync(descriptor)

        os.fsync, os.link = fatal, fatal_link


class FullDisk(L.Callback):
    """From a step on, a limit on file size stands in for a full disk."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


class NotFinite(L.Callback):
    """Poisons one rank's gradient in steps first to last, counted from 1."""

    def __init__(self, first: int, last: int, rank: int = 0):
        self.steps, self.rank = range(first, last + 1), rank

    def on_train_start(self, trainer, model):
        def poison(grad):
            return grad * torch.nan if trainer.global_step + 1 in self.steps else grad

        if trainer.global_rank == self.rank:
            model.blocks[0].up.weight.register_hook(poison)


class SteepLayer(L.Callback):
    """On one rank, gives a layer a finite output whose slope is infinite."""

    def __init__(self, name: str, rank: int = 0):
        self.name, self.rank = name, rank

    def on_train_start(self, trainer, model):
        if trainer.global_rank == self.rank:
            model.get_submodule(self.name).register_forward_hook(lambda layer, _, x: x + (0 * x).sqrt())


class HugeLoss(L.Callback):
    """Magnifies the logits in steps first to last, counted from 1."""

    def __init__(self, first: int, last: int):
        self.steps = range(first, last + 1)

    def on_train_batch_start(self, trainer, model, *_):
        model.logit_scale = 1000.0 if trainer.global_step + 1 in self.steps else 1.0


class SmallMemory(L.Callback):
    """From a step on, more than `fits` windows at once ask for more memory than any machine has."""

    def __init__(self, fits: int, step: int = 0):
        self.fits, self.step = fits, step

    def on_train_start(self, trainer, model):
        def allocate(module, args):
            if len(args[0]) > self.fits and trainer.global_step >= self.step and trainer.training:
                torch.empty(2**58, dtype=torch.uint8, device=model.device)

        model.norm.register_forward_pre_hook(allocate)


class Outage(L.Callback):
    """One rank's source fails for good after some micro-batches."""

    def __init__(self, after: int, rank: int = 0):
        self.left, self.rank = after, rank

    def on_train_start(self, trainer, _):
        advance = trainer.datamodule.bookmark.progress.advance

        def failing(*args):
            self.left -= 1
            if self.left < 0:
                raise SourceUnavailable("the source is gone")
            advance(*args)

        if trainer.global_rank == self.rank:
            trainer.datamodule.bookmark.progress.advance = failing


class Windows(L.Callback):
    """Appends every training window, with its step, to a file."""

    def __init__(self, path: str):
        self.path = Path(path)

    def on_train_batch_start(self, trainer, model, batch, index):
        with self.path.open("a") as file:
            file.write("".join(json.dumps([trainer.global_step, row]) + "\n" for row in batch["inputs"].tolist()))


class Resident(L.Callback):
    """Appends the resident size in bytes to a file, every 500 steps."""

    def __init__(self, path: str):
        self.path = Path(path)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % 500 == 0:
            with self.path.open("a") as file:
                print(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), file=file)


class NoWaiting(L.Callback):
    """Makes CUDA raise if the host waits for it during the second and third steps."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (1, 2) else "default")


class WeightTypes(L.Callback):
    """Prints the type of a weight as the forward pass sees it."""

    def on_train_start(self, trainer, model):
        model.blocks[0].up.register_forward_pre_hook(
            lambda layer, _: print(f"computes with {layer.weight.dtype}") if trainer.training else None
        )


class StandInCompiler(L.Callback):
    """Gives this process the compiler of `compilers.py`."""

    def setup(self, *_, **__):
        from pytest import MonkeyPatch

        from tests.training.compilers import Compiler

        Compiler(MonkeyPatch())


class ScaledHalf(MixedPrecision):
    """float16 with a loss scaler, which Lightning would not choose on a CPU. Its first scale suits tiny batches."""

    def __init__(self, device: str = "cpu"):
        super().__init__("16-mixed", device, torch.amp.GradScaler(device, init_scale=256, growth_interval=3))


def plant(name, /, **arguments):
    return ["--trainer.callbacks+", json.dumps({"class_path": f"{__name__}.{name}", "init_args": arguments})]
