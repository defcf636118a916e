"""The folder that ranks and runs share. A file is named by a digest of what it was made from, and never changes."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from lm_lightning.data.background import pause
from lm_lightning.errors import UserError

if sys.platform != "win32":
    import fcntl

VERSION = 1
"""Raise it when a file's layout changes, or the tokens that the same settings give."""

STREAMED = "streamed"
"""The only kind of file that is evicted."""

SETTLED_NS = 2 * 10**9
SMALL_FILE = 2**20


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple[int, ...]:
    """What changes when a file is written to, even if its modification time is put back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def default_folder() -> Path:
    if folder := os.environ.get("LM_LIGHTNING_CACHE"):
        return Path(folder)
    from platformdirs import user_cache_path

    return user_cache_path("lm_lightning", appauthor=False)


class Cache:
    def __init__(self, folder: str | None, limit_bytes: float) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()
        self.limit_bytes = limit_bytes

    def path(self, kind: str, key: str) -> Path:
        return self.folder / f"v{VERSION}" / kind / key

    @contextmanager
    def locked(self, kind: str, key: str, *, wait: bool = True) -> Iterator[bool]:
        """Keep other threads and processes from making the same file. Gives False if busy and not told to wait."""
        path = self.path("locks", f"{kind}-{key[:3]}")  # keys share locks, so that lock files do not pile up
        lock = FileLock(path)
        with self._faults():
            path.parent.mkdir(parents=True, exist_ok=True)
            while wait and not _acquire(lock):
                pause(0.02)
            held = wait or _acquire(lock)
        try:
            yield held
        finally:
            lock.release()

    @contextmanager
    def writing(self, kind: str, key: str) -> Iterator[Callable[[bytes], None]]:
        """Give a function that appends to a file, which appears whole or not at all. Call it under the lock."""
        path = self.path(kind, key)
        partial = path.with_suffix(".partial")

        def write(data: bytes) -> None:
            with self._faults():
                file.write(data)

        with self._faults():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (tag := path.parents[1] / "CACHEDIR.TAG").exists():  # keeps it out of backups, and out of a corpus
                tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
            file = partial.open("wb")
        try:
            yield write
            with self._faults():
                file.flush()
                os.fsync(file.fileno())
                file.close()
                partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
            with suppress(OSError):
                file.close()

    def recall(self, kind: str, key: str) -> Any:
        """A stored JSON value, or None if it is missing or damaged."""
        with suppress(OSError, ValueError):
            return json.loads(self.path(kind, key).read_bytes())

    def remember(self, kind: str, key: str, compute: Callable[[], Any], *, refresh: bool = False) -> Any:
        """A JSON value, computed by only one of the processes that want it."""
        if not refresh and (value := self.recall(kind, key)) is not None:
            return value
        with self.locked(kind, key):
            if not refresh and (value := self.recall(kind, key)) is not None:
                return value
            text = json.dumps(compute())
            with self.writing(kind, key) as write:
                write(text.encode())
        return json.loads(text)

    def file_digest(self, path: Path) -> str:
        """A digest of a file's content. A large one is read again only after it has changed."""

        def compute() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]

        size, *_, changed = now = stamp(path)
        if size < SMALL_FILE or time.time_ns() - changed < SETTLED_NS:  # two edits in one tick share a stamp
            return compute()
        return self.remember("digests", digest(str(path.absolute()), now), compute)

    def evict(self) -> None:
        """Delete the streamed shards that were used longest ago, until they fit the limit or all are in use."""
        files = []
        for path in self.path(STREAMED, "").iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                if not path.suffix or time.time() - status.st_mtime > 86400:  # or left half written by a killed run
                    files.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in files) - self.limit_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            try:
                with path.open("r+b") as file:
                    if sys.platform != "win32":
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            except FileNotFoundError:
                pass  # another process was quicker
            except OSError:
                continue  # in use
            excess -= size

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache in {self.folder} ({error.strerror or error}): "
                "make room there, or pass another folder as --data.cache_dir"
            ) from error


def keep_while_open(file: IO[bytes]) -> None:
    """Shield a file from eviction until it and its memory maps are closed. Windows does so by itself."""
    if sys.platform != "win32":
        with suppress(OSError):  # where there are no locks, a deleted file still stays readable through its map
            fcntl.flock(file, fcntl.LOCK_SH)
    with suppress(OSError):
        os.utime(file.name)


def _acquire(lock: Any) -> bool:
    with suppress(Timeout):
        lock.acquire(blocking=False)
    return lock.is_locked
