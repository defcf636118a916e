"""Ctrl-C, SIGTERM and SLURM's warning, turned into a request that the next step boundary answers."""

import os
import signal
import threading
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Stopped(Exception):
    """The run has saved and stopped on a signal."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


class StopRequest:
    def __init__(self) -> None:
        self.signum = 0
        self._previous: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._pid = os.getpid()
            self._previous = {signum: signal.signal(signum, self._handle) for signum in STOP_SIGNALS}

    def close(self) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler)
        self._previous = {}

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker inherited the handler, and `terminate` must still end it
            if signum == signal.SIGTERM:
                os._exit(0)
            return
        if signum == signal.SIGINT:
            if self.signum:
                os._exit(128 + signum)
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again stops at once.\n")
        self.signum = self.signum or signum
