"""The cache folder that ranks and runs share. Each file is named by a digest of its inputs, and never changes."""

import hashlib
import json
import os
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lm_lightning import storage
from lm_lightning.data.background import POLL_SECONDS, polling
from lm_lightning.errors import explained

if sys.platform != "win32":
    import fcntl

VERSION = 1
"""Increase this when older files cannot be read any more. Other changes go into the keys."""

STREAMED, DOWNLOADS = "streamed", "downloads"
LIMIT_SHARES = {STREAMED: 1.0, DOWNLOADS: 0.25}
"""The kinds of file that are evicted, each with its size limit as a share of `cache_gb`."""

SMALL_FILE = 2**20  # hashing a smaller file is as quick as looking its digest up
SETTLED_NS = 2 * 10**9
ABANDONED_SECONDS = 86400


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple[int, ...]:
    """File metadata that changes with every write, even if the modification time is restored."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


class CacheFolder:
    """Files addressed by a kind (a subfolder) and a key, with locks and atomic writes."""

    def __init__(self, folder: str | None, limit_bytes: float) -> None:
        chosen = folder or os.environ.get("LM_LIGHTNING_CACHE") or user_cache_path("lm_lightning", appauthor=False)
        self.folder = Path(chosen).expanduser().absolute()
        self.limit_bytes = limit_bytes

    def path(self, kind: str, key: str = "") -> Path:
        return self.folder / f"v{VERSION}" / kind / key

    @contextmanager
    def locked(self, kind: str, key: str, *, wait: bool = True) -> Iterator[bool]:
        """Stop other threads and processes from making the same file. Yields whether the lock was acquired."""
        path = self.path("locks", f"{kind}-{key[:3]}")  # keys share locks, so that lock files do not pile up
        lock = FileLock(path)
        with self._explaining_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            for _ in polling():
                with suppress(Timeout):
                    lock.acquire(blocking=False)
                if lock.is_locked or not wait:
                    break
                time.sleep(POLL_SECONDS)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    @contextmanager
    def writing(self, kind: str, key: str) -> Iterator[Callable[[bytes], object]]:
        """Yield a function that appends to the file. The file appears complete, or not at all."""
        # The temporary name is unique because on some cluster filesystems a lock holds only within one node.
        partial = self.path("partial", uuid.uuid4().hex)
        with self._explaining_errors():
            partial.parent.mkdir(parents=True, exist_ok=True)
            tag = self.path("CACHEDIR.TAG")  # keeps the cache out of backups and out of a corpus
            if not tag.exists():
                tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
            self._delete_abandoned()
        with storage.replacing(self.path(kind, key), partial) as file:
            yield file.write

    def recall(self, kind: str, key: str) -> Any:
        """Return a stored JSON value, or None if it is missing or damaged."""
        with suppress(OSError, ValueError):
            return json.loads(self.path(kind, key).read_bytes())

    def remember(self, kind: str, key: str, compute: Callable[[], Any], *, refresh: bool = False) -> Any:
        """Return a stored JSON value. If it is missing, one of the processes that want it computes it."""
        if not refresh and (value := self.recall(kind, key)) is not None:
            return value
        with self.locked(kind, key):
            if not refresh and (value := self.recall(kind, key)) is not None:
                return value
            text = json.dumps(compute())
            with self.writing(kind, key) as write:
                write(text.encode())
        return json.loads(text)

    def download(self, key: str, fetch: Callable[[], bytes]) -> bytes:
        """Return downloaded bytes. If they are missing or damaged, one of the processes that want them fetches them."""
        path = self.path(DOWNLOADS, key)
        with self.locked(DOWNLOADS, key):
            with suppress(OSError):
                stored = path.read_bytes()
                checksum, data = stored[:4], stored[4:]
                if _checksum(data) == checksum:
                    _mark_used(path)
                    return data
            data = fetch()
            with self.writing(DOWNLOADS, key) as write:
                write(_checksum(data) + data)
        self.evict(DOWNLOADS)
        return data

    def file_digest(self, path: Path) -> str:
        """Return a digest of a file's content. A large file is read again only after it has changed."""

        def compute() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]

        now = stamp(path)
        size, changed = now[0], now[-1]
        if size < SMALL_FILE or time.time_ns() - changed < SETTLED_NS:  # two edits in one clock tick share a stamp
            return compute()
        return self.remember("digests", digest(str(path.absolute()), now), compute)

    def evict(self, kind: str) -> None:
        """Delete the least recently used files of a kind until the rest fit the limit. Files in use are kept."""
        files = []
        for path in self.path(kind).iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in files) - self.limit_bytes * LIMIT_SHARES[kind]
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            try:
                if sys.platform != "win32":
                    with path.open("r+b") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()  # Windows refuses this while any process has the file open, ours included
            except FileNotFoundError:
                pass  # another process deleted it first
            except OSError:
                continue  # in use
            excess -= size

    def _delete_abandoned(self) -> None:
        """Delete the temporary files that killed runs left behind."""
        for path in self.path("partial").iterdir():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def _explaining_errors(self) -> AbstractContextManager[None]:
        remedy = "make room there, or pass another folder as --data.cache_dir"
        return explained(f"Cannot write to the cache in {self.folder} ({remedy})", OSError)


def keep_while_open(file: IO[bytes]) -> None:
    """Protect a file from eviction until it and its memory maps are closed. Windows does this by itself."""
    if sys.platform != "win32":
        with suppress(OSError):  # without locks, a deleted file still stays readable through its memory map
            fcntl.flock(file, fcntl.LOCK_SH)
    _mark_used(Path(file.name))


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # the file may belong to another user
        os.utime(path)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
