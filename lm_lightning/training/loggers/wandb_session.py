"""A W&B run that lives in a background thread, so that training never waits for the server or fails with it."""

import logging
import math
import queue
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_lightning.errors import UserError, printable

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20  # for each of the two requests that start a run; after that it is logged offline
UPLOAD_SECONDS = 10  # how long a table or an artifact may hold up the rows behind it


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
    """Starts a run with `wandb.init(**options)`, then does the submitted jobs in order. Only they may use `run`."""

    def __init__(self, options: dict[str, Any], offline: bool, finish_seconds: float) -> None:
        import wandb

        given = environment()
        self._finish_seconds = given.finish_timeout or finish_seconds
        try:
            self._settings = wandb.Settings(
                project=options["project"],  # here, so that a bad name is refused before training
                console="off",
                init_timeout=min(given.init_timeout, CONNECT_SECONDS),
                finish_timeout=self._finish_seconds,
                finish_timeout_raises=True,
            )
        except wandb.Error as error:
            raise UserError(f"W&B cannot start the run: {error}") from error
        self.run: Any = None
        self._warned: set[str] = set()
        self._uploads: list[threading.Thread] = []
        self._uploads_until = math.inf
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        reason = "as asked" if offline else offline_reason()
        self._thread = threading.Thread(target=self._work, args=(options, reason), name="wandb", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(lambda: self.run and job())

    def upload(self, job: Callable[[], object]) -> None:
        """For use inside a job. Logging a table or an artifact queries the server, which can block for minutes."""
        self._uploads = [thread for thread in self._uploads if thread.is_alive()]
        self._uploads.append(threading.Thread(target=self.attempt, args=[job], daemon=True))
        self._uploads[-1].start()
        if len(self._uploads) == 1:  # otherwise an earlier one is still stuck
            self._uploads[-1].join(min(UPLOAD_SECONDS, self._uploads_until - time.monotonic()))

    def wait(self) -> None:
        """Wait for the submitted jobs, within a time limit."""
        done = threading.Event()
        self._uploads_until = time.monotonic() + UPLOAD_SECONDS
        self._jobs.put(done.set)
        done.wait(2 * CONNECT_SECONDS + 2 * UPLOAD_SECONDS + self._finish_seconds)
        self._uploads_until = math.inf

    def finish(self, exit_code: int) -> None:
        self.submit(lambda: self._finish(exit_code))
        self.wait()
        self._jobs.put(None)

    def _work(self, options: dict[str, Any], reason: str | None) -> None:
        self.attempt(lambda: self._connect(options, reason))
        for job in iter(self._jobs.get, None):
            self.attempt(job)

    def attempt(self, job: Callable[[], object]) -> bool:
        """Do a job in the calling thread, and turn its failure into a warning."""
        try:
            job()
            return True
        except Exception as error:  # a wrong answer from the server raises almost anything
            if (kind := type(error).__name__) not in self._warned:
                self._warned.add(kind)
                log.warning(f"W&B missed part of the run, and training continues ({kind}: {_first_line(error)})")
            return False

    def _connect(self, options: dict[str, Any], reason: str | None) -> None:
        import wandb

        options = options | {"resume": "allow", "reinit": "create_new", "settings": self._settings}
        if not reason:
            has_answered = False
            try:
                wandb.Api(timeout=CONNECT_SECONDS)  # checks that a W&B server answers, which `init` does not
                has_answered = True
                self.run = wandb.init(**options)
                log.info(f"Logging to {self.run.url}")
                return
            except Exception as error:
                reason = f"{environment().base_url} cannot be reached, or refused the run ({_first_line(error)})"
                if has_answered:  # `teardown` can hang right after a request that got no answer
                    wandb.teardown()  # a failed `init` keeps the run's id reserved
        self.run = wandb.init(**options, mode="disabled" if environment().mode == "disabled" else "offline")
        if not self.run.disabled:
            log.info(f"Logging to W&B offline: {reason}. To upload the run: {self._sync_command()}")

    def _finish(self, exit_code: int) -> None:
        command = self._sync_command()
        try:
            self.run.finish(exit_code=exit_code)
        except TimeoutError:
            log.warning(f"W&B did not take all of the run in {self._finish_seconds:g} s. To upload the rest: {command}")

    def _sync_command(self) -> str:
        folder = Path(self.run.dir).parent  # every start of a run has one
        if self.run.offline:
            return f"wandb sync {shlex.quote(str(folder.parent))}/offline-run-*-{shlex.quote(self.run.id)}"
        return f"wandb sync --include-online {shlex.quote(str(folder))}"


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:200])
