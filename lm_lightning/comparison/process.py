"""Runs each `fit` in a process of its own, which isolates its peak memory and any crash."""

import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lm_lightning.errors import printable
from lm_lightning.training.callbacks.signals import STOP_SIGNALS, Stopped

PRELOADED = ["lm_lightning.cli.commands.fit", "torch._dynamo", "torch.utils.tensorboard"]
POLL_SECONDS = 0.2
PLAIN_OUTPUT = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}


class Slot(NamedTuple):
    """The hardware for one run at a time."""

    gpus: str | None = None  # its CUDA_VISIBLE_DEVICES, if the runs share out the GPUs
    fork: bool = False


def slots(accelerator: Any, devices: Any, world_size: int) -> list[Slot]:
    """As many slots as the GPUs allow, for runs with these trainer options."""
    gpus = torch.cuda.device_count() if accelerator in ("auto", "gpu", "cuda") else 0
    if not gpus:  # CUDA does not survive a fork, and several ranks start by repeating the command line
        return [Slot(fork=sys.platform == "linux" and world_size == 1 and accelerator in ("auto", "cpu"))]
    if not str(devices).isdecimal() or gpus < 2 * world_size:
        return [Slot()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(gpus)]
    return [Slot(",".join(names[at : at + world_size])) for at in range(0, gpus - world_size + 1, world_size)]


class Child(NamedTuple):
    exit_code: Callable[[], int | None]  # None while it runs
    stop: Callable[[], None]  # sends SIGTERM


class Workers:
    """Starts runs in free slots, and reports them as they end. In `stopping_on_signals`, a signal saves them all."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free = list(slots)
        self.running: dict[Hashable, tuple[Child, Slot, Path]] = {}
        self._caught: int | None = None

    def start(self, key: Hashable, arguments: list[str], log: Path) -> None:
        slot = self.free.pop(0)
        log.parent.mkdir(parents=True, exist_ok=True)
        self.running[key] = launch(["fit", *arguments], log, slot), slot, log
        if self._caught:
            self.running[key][0].stop()

    def wait(self) -> tuple[Any, str | None]:
        """The key of the next run to end and, if it failed, the reason. After a signal, raise `Stopped` instead."""
        while self.running:
            for key, (child, slot, log) in list(self.running.items()):
                code = child.exit_code()
                if sys.stderr.isatty():
                    width, line = shutil.get_terminal_size().columns - 1, _last_words(log) if code is None else ""
                    print(f"  {line}"[:width].ljust(width), end="\r", file=sys.stderr, flush=True)
                if code is not None:
                    del self.running[key]
                    self.free.append(slot)
                if code is not None and not self._caught:
                    reason = f"ended by {signal.Signals(-code).name}" if code < 0 else _last_words(log)
                    return key, reason if code else None
            time.sleep(POLL_SECONDS)
        raise Stopped(self._caught or signal.SIGTERM)

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def stop_all(signum: int | None = None, _: object = None) -> None:
            self._caught = self._caught or signum
            for child, _, _ in self.running.values():
                child.stop()  # the terminal sends SIGINT too, and a second SIGINT would stop a run without saving

        previous = {signum: signal.signal(signum, stop_all) for signum in STOP_SIGNALS}
        try:
            yield
        finally:
            stop_all()  # after an error here, no run is left behind
            for signum, handler in previous.items():
                signal.signal(signum, handler)


def launch(argv: list[str], log: Path, slot: Slot) -> Child:
    """Start a command, and append its output to `log`."""
    environment = os.environ | PLAIN_OUTPUT | ({"CUDA_VISIBLE_DEVICES": slot.gpus} if slot.gpus else {})
    with log.open("a") as output:
        if not slot.fork:
            command = [sys.executable, "-m", "lm_lightning", *argv]
            spawned = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            return Child(spawned.poll, spawned.terminate)
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)  # a short run would spend most of its time on these imports
    forked = context.Process(target=_forked_main, args=(argv, environment, log))
    forked.start()
    return Child(lambda: forked.exitcode, forked.terminate)


def _forked_main(argv: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    sys.argv = ["lm-lightning", *argv]
    importlib.import_module("lm_lightning.__main__").main()


def _last_words(log: Path) -> str:
    """The last line of a log or, if it ends with an error and its remedy, that error."""
    lines = log.read_text("utf-8", errors="replace").strip().splitlines()[-3:] or [""]
    return printable(next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1]))
