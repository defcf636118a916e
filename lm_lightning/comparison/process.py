"""Runs each `fit` in a process of its own, which isolates its peak memory and any crash."""

import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import torch

from lm_lightning.training.callbacks.signals import STOP_SIGNALS, Stopped

PRELOADED = ["lm_lightning.cli.commands.fit", "torch._dynamo", "torch.utils.tensorboard"]
PLAIN_OUTPUT = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class Slot:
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


class Workers:
    """Starts runs in free slots, and reports them as they end. In `stopping_on_signals`, a signal saves them all."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free = list(slots)
        self.running: dict[Any, tuple[Slot, Callable[[], None]]] = {}  # by key: the slot, and how to stop the run
        self._ended: SimpleQueue[tuple[Any, str | None]] = SimpleQueue()
        self._caught: list[int] = []

    def start(self, key: Any, arguments: list[str], log: Path) -> None:
        slot = self.free.pop(0)
        log.parent.mkdir(parents=True, exist_ok=True)
        self.running[key] = slot, launch(arguments, log, slot, lambda reason: self._ended.put((key, reason)))
        if self._caught:
            self.running[key][1]()

    def wait(self) -> tuple[Any, str | None]:
        """The key of the next run to end and, if it failed, the reason. After a signal, raise `Stopped` instead."""
        while self.running:
            with suppress(Empty):  # on Windows, a wait with no timeout does not notice signals
                key, reason = self._ended.get(timeout=0.5)
                self.free.append(self.running.pop(key)[0])
                if not self._caught:
                    return key, reason
        raise Stopped(self._caught[0])

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def forward(signum: int, _: object) -> None:
            self._caught.append(signum)
            self._stop_all()

        previous = {signum: signal.signal(signum, forward) for signum in STOP_SIGNALS}
        try:
            yield
        finally:
            if not self._caught:
                self._stop_all()  # after an error here, no run is left behind
            for signum, handler in previous.items():
                signal.signal(signum, handler)

    def _stop_all(self) -> None:
        for _, stop in self.running.values():
            stop()  # with SIGTERM: the terminal sends SIGINT too, and a second SIGINT would stop a run without saving


def launch(arguments: list[str], log: Path, slot: Slot, on_exit: Callable[[str | None], None]) -> Callable[[], None]:
    """Start `fit`, and append its output to `log`. Return a function that stops it."""
    environment = os.environ | PLAIN_OUTPUT | ({"CUDA_VISIBLE_DEVICES": slot.gpus} if slot.gpus else {})
    output, wait, stop = (_fork if slot.fork else _spawn)(["fit", *arguments], environment)

    def follow() -> None:
        try:
            reason = _copy(output, log)
        except OSError as error:  # closing its output ends the run too
            reason = f"cannot write {log}: {error.strerror}"
        _status("")
        code = wait()
        on_exit(
            f"ended by {signal.Signals(-code).name}" if code < 0 else (reason or f"exit code {code}") if code else None
        )

    threading.Thread(target=follow, daemon=True).start()
    return stop


Child = tuple[IO[str], Callable[[], int], Callable[[], None]]
"""A process's output, a function that waits for its exit code, and one that sends it SIGTERM."""


def _spawn(argv: list[str], environment: dict[str, str]) -> Child:
    command = [sys.executable, "-m", "lm_lightning", *argv]
    child: Any = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, encoding="utf-8", errors="replace"
    )
    return child.stdout, child.wait, child.terminate


def _fork(argv: list[str], environment: dict[str, str]) -> Child:
    """Fork from a server that has only imported the libraries. A short run would spend most of its time on that."""
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    reader, writer = os.pipe()
    with Connection(writer, readable=False) as output:
        child = context.Process(target=_forked_main, args=(argv, environment, output))
        child.start()

    def wait() -> int:
        child.join()
        return child.exitcode

    return os.fdopen(reader, encoding="utf-8", errors="replace"), wait, child.terminate


def _forked_main(argv: list[str], environment: dict[str, str], output: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment)
    for name, number in (("stdout", 1), ("stderr", 2)):
        os.dup2(output.fileno(), number)
        setattr(sys, name, os.fdopen(number, "w", buffering=1, encoding="utf-8", closefd=False))
    output.close()
    sys.argv = ["lm-lightning", *argv]
    importlib.import_module("lm_lightning.__main__").main()


def _copy(output: IO[str], log: Path) -> str:
    """Copy a run's output to its log. Return its error message, or else its last line."""
    reason = last = ""
    with output, log.open("a", buffering=1, encoding="utf-8") as file:
        for line in output:
            file.write(line)
            last = line.strip() or last
            reason = last.removeprefix("error: ") if line.startswith("error: ") else reason
            if line.startswith("step "):
                _status(last)
    return reason or last


def _status(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"  {text}"[:width].ljust(width), end="\r", file=sys.stderr, flush=True)
