"""Background threads for downloading and tokenising, and waits that a signal can interrupt.

Threads are enough, because tokenizers, pyarrow and sockets release the GIL. Unlike DataLoader worker processes, they
cannot be killed by a signal to the process group, outlive their parent, or lose the type of an exception.
"""

import atexit
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from itertools import islice
from threading import Event, Thread
from typing import Any, TypeVar

from lm_lightning.errors import UserError, printable

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

POLL_SECONDS = 0.02
GRACE_SECONDS = 1
"""How long a wait continues after a signal, so that data which is about to arrive can complete the step."""
EXIT_SECONDS = 5
FIRST_REPORT_SECONDS, REPORT_SECONDS = 2.0, 5.0

stop_requested = Event()
"""Set when a signal asks the run to stop. Every wait for data then ends with `SourceUnavailable`."""

work_done: Counter[str] = Counter()
"""The `bytes` that this process has downloaded and the `tokens` that it has produced, for progress reports."""


class SourceUnavailable(UserError):
    """The text did not arrive in time. Nothing is wrong with the run, and the same command resumes it."""


class _Worker(Thread):
    def __init__(self, work: Callable[[], None], cancelled: Event) -> None:
        super().__init__(target=work, name="lm_lightning data", daemon=True)
        self.cancelled = cancelled


def _own_cancel_event() -> Event:
    thread = threading.current_thread()
    return thread.cancelled if isinstance(thread, _Worker) else Event()


def check_cancelled() -> None:
    """Raise `CancelledError` on a background thread whose result is not wanted any more. Long loops call this."""
    if _own_cancel_event().is_set():
        raise CancelledError


def polling(grace: float = GRACE_SECONDS) -> Iterator[None]:
    """Drive a polling loop. It raises when the thread is cancelled, or `grace` seconds after a signal."""
    before_signal = time.monotonic()
    while True:
        yield
        check_cancelled()
        if not stop_requested.is_set():
            before_signal = time.monotonic()
        elif time.monotonic() - before_signal >= grace:
            raise SourceUnavailable("A signal stopped the run while it was waiting for data")


def wait(future: Future[R]) -> R:
    """Return the future's result. Unlike `future.result()`, this gives up after a signal."""
    for _ in polling():
        if futures.wait([future], POLL_SECONDS).done:
            break
    return future.result()


def sleep(seconds: float) -> None:
    """Sleep between two retries, and give up at once after a signal."""
    end = time.monotonic() + seconds
    for _ in polling(grace=0):
        if (left := end - time.monotonic()) <= 0:
            break
        time.sleep(min(left, POLL_SECONDS))


def start(function: Callable[..., R], *args: Any, stop: Event | None = None, detached: bool = False) -> Future[R]:
    """Call a function on a new thread, which is cancelled by `stop` or, by default, with the calling thread.

    The process exits without waiting for a `detached` thread. Use that for a network request, which may hang.
    """
    future: Future[R] = Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    thread = Thread(target=work, daemon=True) if detached else _Worker(work, stop or _own_cancel_event())
    thread.start()
    return future


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, with up to `threads` calls running at once. A call that has started finishes even if unused."""
    items = iter(items)
    running: deque[Future[R]] = deque()
    while True:
        running.extend(start(function, item) for item in islice(items, threads - len(running)))
        if not running:
            return
        yield wait(running.popleft())


@contextmanager
def progress(label: str) -> Iterator[None]:
    """While the block keeps the user waiting, log how much has been downloaded and tokenised."""
    finished, began, before = Event(), time.monotonic(), work_done.copy()

    def report() -> None:
        interval = FIRST_REPORT_SECONDS
        while not finished.wait(interval):
            downloaded, tokens = (work_done[name] - before[name] for name in ("bytes", "tokens"))
            facts = [f"{time.monotonic() - began:.0f} s"]
            if downloaded:
                facts.append(f"{downloaded / 1e6:,.1f} MB downloaded")
            if tokens:
                facts.append(f"{tokens:,} tokens ready")
            log.info(f"{printable(label)}: {', '.join(facts)}")
            interval = REPORT_SECONDS

    start(report, detached=True)
    try:
        yield
    finally:
        finished.set()


@atexit.register
def _cancel_all() -> None:
    """Wait briefly for the workers: a daemon thread that is inside native code at exit can abort the process."""
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker)]
    for worker in workers:
        worker.cancelled.set()
    deadline = time.monotonic() + EXIT_SECONDS
    for worker in workers:
        if worker.is_alive():
            worker.join(max(0, deadline - time.monotonic()))
