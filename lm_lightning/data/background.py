"""Work done ahead of need, on threads that stop when asked and never hold up the end of the process.

Threads are enough, as tokenizers, pyarrow and sockets release the GIL. Unlike loader processes they cannot be killed by
a signal to the process group, outlive their parent or lose the type of an exception.
"""

import atexit
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from itertools import islice
from threading import Event, Thread, current_thread
from threading import enumerate as all_threads
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

EXIT_SECONDS = 5

stop_requested = Event()
"""Set when a signal asks the run to stop. A loader then stops waiting for text that has not arrived."""


class _Worker(Thread):
    def __init__(self, work: Callable[[], None], stop: Event) -> None:
        super().__init__(target=work, name="lm_lightning data", daemon=True)
        self.stop = stop


def stop_signal() -> Event:
    """The event that asks the calling thread to stop."""
    thread = current_thread()
    return thread.stop if isinstance(thread, _Worker) else Event()


def pause(seconds: float = 0, stop: Event | None = None) -> None:
    """Wait, or give up the work if nobody wants it any more. Long work calls this now and then."""
    if (stop or stop_signal()).wait(seconds):
        raise CancelledError


def start(function: Callable[..., R], *args: Any, stop: Event | None = None) -> Future[R]:
    """Call a function on a new thread, which stops with `stop` or else with the calling thread."""
    future: Future[R] = Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    _Worker(work, stop or stop_signal()).start()
    return future


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with up to `threads` calls under way at once. Those begun run to their end."""
    items = iter(items)
    running: deque[Future[R]] = deque()
    while True:
        running.extend(start(function, item) for item in islice(items, threads - len(running)))
        if not running:
            return
        yield running.popleft().result()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside native code when the interpreter ends can abort the process."""
    workers = [thread for thread in all_threads() if isinstance(thread, _Worker)]
    for worker in workers:
        worker.stop.set()
    deadline = time.monotonic() + EXIT_SECONDS
    for worker in workers:
        if worker.is_alive():
            worker.join(max(0, deadline - time.monotonic()))
