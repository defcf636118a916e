"""Runs `fit` in a subprocess, which isolates its peak memory and any crash."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from lm_lightning.training.callbacks.signals import STOP_SIGNALS, Stopped


def fit_in_subprocess(arguments: list[str], log: Path) -> str | None:
    """Run `fit` and append its output to `log`. Return the reason if it fails, and raise `Stopped` on a signal."""
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "lm_lightning", "fit", *arguments]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    caught: list[int] = []

    def forward(signum: int, _: object) -> None:
        caught.append(signum)
        child.terminate()  # the terminal sends SIGINT too, and a second SIGINT would stop the run without saving

    child = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, encoding="utf-8", errors="replace"
    )
    previous = {signum: signal.signal(signum, forward) for signum in STOP_SIGNALS}
    reason = last = ""
    try:
        with child, log.open("a", buffering=1, encoding="utf-8") as file:
            for line in child.stdout or ():
                file.write(line)
                last = line.strip() or last
                reason = last.removeprefix("error: ") if line.startswith("error: ") else reason
                if line.startswith("step "):
                    _status(last)
    finally:
        _status("")
        for signum, handler in previous.items():
            signal.signal(signum, handler)
    if caught:
        raise Stopped(caught[0])
    if child.returncode < 0:
        return f"ended by {signal.Signals(-child.returncode).name}"
    return (reason or last or f"exit code {child.returncode}") if child.returncode else None


def _status(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"  {text}"[:width].ljust(width), end="\r", file=sys.stderr, flush=True)
