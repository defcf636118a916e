"""A W&B run that lives in a background thread, so that training never waits for the server or fails with it."""

import logging
import queue
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_lightning.errors import explained, printable

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20  # for each of the two requests that start a run; after that it is logged offline
UPLOAD_SECONDS = 10  # how far tables and artifacts may hold the rows behind training

Job = Callable[[Any], object]  # takes the W&B run


def environment() -> Any:
    """W&B's settings from environment variables and files. A sweep's agent passes its own this way."""
    import wandb

    return wandb.setup(wandb.Settings(silent=True)).settings


def offline_reason() -> str | None:
    """Why W&B's server must not be used, or None. This neither prompts nor contacts the server."""
    import wandb

    if (mode := environment().mode) in ("offline", "dryrun", "disabled"):
        return f"W&B is set to {mode}"
    try:
        return None if wandb.login(prompt=False, verify=False) else "there is no W&B key (`wandb login` stores one)"
    except wandb.Error as error:
        return f"the W&B key cannot be used ({error})"


class Session:
    """Starts a run with `wandb.init(**options)`, and then does the submitted jobs in order."""

    def __init__(self, options: dict[str, Any], offline: bool, finish_seconds: float) -> None:
        import wandb

        given = environment()
        self._finish_seconds = given.finish_timeout or finish_seconds
        with explained("W&B cannot start the run", wandb.Error):
            settings = wandb.Settings(
                project=options["project"],  # here, so that a bad name is refused before training
                console="off",
                init_timeout=min(given.init_timeout, CONNECT_SECONDS),
                finish_timeout=self._finish_seconds,
                finish_timeout_raises=True,
            )
        options = options | {"resume": "allow", "reinit": "create_new", "settings": settings}
        self._warned: set[type] = set()
        self._deadline = 0.0  # until when the current job may wait for an upload
        self._jobs: queue.SimpleQueue[tuple[Job, float] | None] = queue.SimpleQueue()
        reason = "as asked" if offline else offline_reason()
        threading.Thread(target=self._work, args=(options, reason), name="wandb", daemon=True).start()

    def submit(self, job: Job) -> None:
        """Queue a job. It is skipped if no run could be started, even offline."""
        self._jobs.put((lambda run: run and job(run), time.monotonic()))

    def upload(self, call: Callable[[], object]) -> None:
        """Log a table or an artifact from inside a job. That queries the server, which can block for minutes."""
        thread = threading.Thread(target=self.forgiving()(call), daemon=True)
        thread.start()
        thread.join(self._deadline - time.monotonic())

    def wait(self) -> None:
        """Wait for the submitted jobs, within a time limit."""
        done = threading.Event()
        self._jobs.put((lambda run: done.set(), time.monotonic()))
        done.wait(2 * CONNECT_SECONDS + 2 * UPLOAD_SECONDS + self._finish_seconds)

    def finish(self, exit_code: int) -> None:
        self.submit(lambda run: self._finish(run, exit_code))
        self.wait()
        self._jobs.put(None)

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        """Turn a failure into a warning, once for each kind of error."""
        try:
            yield
        except Exception as error:  # a wrong answer from the server raises almost anything
            if type(error) not in self._warned:
                self._warned.add(type(error))
                log.warning(f"W&B missed part of the run, and training continues ({_describe(error)})")

    def _work(self, options: dict[str, Any], reason: str | None) -> None:
        run = None
        with self.forgiving():
            run = _connect(options, reason)
        connected = time.monotonic()
        for job, submitted in iter(self._jobs.get, None):
            self._deadline = max(submitted, connected) + UPLOAD_SECONDS
            with self.forgiving():
                job(run)

    def _finish(self, run: Any, exit_code: int) -> None:
        command = _sync_command(run)
        try:
            run.finish(exit_code=exit_code)
        except TimeoutError:
            log.warning(f"W&B did not take all of the run in {self._finish_seconds:g} s. To upload the rest: {command}")


def _connect(options: dict[str, Any], reason: str | None) -> Any:
    """Start the run online if the server takes it, and otherwise offline. `reason` says why not to try the server."""
    import wandb

    if not reason:
        has_answered = False
        try:
            wandb.Api(timeout=CONNECT_SECONDS)  # checks that a W&B server answers, which `init` does not
            has_answered = True
            run = wandb.init(**options)
            log.info(f"Logging to {run.url}")
            return run
        except Exception as error:
            reason = f"{environment().base_url} cannot be reached, or refused the run ({_describe(error)})"
            if has_answered:  # `teardown` can hang right after a request that got no answer
                wandb.teardown()  # a failed `init` keeps the run's id reserved
    run = wandb.init(**options, mode="disabled" if environment().mode == "disabled" else "offline")
    if not run.disabled:
        log.info(f"Logging to W&B offline: {reason}. To upload the run: {_sync_command(run)}")
    return run


def _sync_command(run: Any) -> str:
    folder = Path(run.dir).parent  # every start of a run has one
    if run.offline:
        return f"wandb sync {shlex.quote(str(folder.parent))}/offline-run-*-{shlex.quote(run.id)}"
    return f"wandb sync --include-online {shlex.quote(str(folder))}"


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return printable(f"{type(error).__name__}: {first_line[:200]}")
