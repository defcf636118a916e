"""Requests to the Hugging Face Hub that outlast rate limits, server errors and cut connections.

The libraries' own retries cannot be interrupted, cover only some statuses and take a cut body for a fault of the file.
"""

import io
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import Event
from typing import Any, TypeVar
from urllib.parse import quote

from lm_lightning.data.background import pause, stop_signal
from lm_lightning.data.sources.source import SourceUnavailable
from lm_lightning.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT = 20
NOTICE_SECONDS = 30
FIRST_WAIT, LONGEST_WAIT = 0.1, 10
NO_NETWORK_SECONDS, NO_SERVICE_SECONDS = 1, 30
"""How long to try at start-up, when the user is waiting and no work is at stake."""


class Refused(UserError):
    """A reply that asking again will not change."""

    def __init__(self, repo: str, status: int, code: str | None) -> None:
        remedy = "if it is gated or private, accept its terms on its page and log in with `hf auth login`"
        if status not in (401, 403):
            remedy = "this revision or one of its files may have been removed; start a new run on another"
        super().__init__(f"The Hub refused access to {repo} ({code or f'HTTP {status}'}): {remedy}")
        self.status, self.code = status, code


class _Busy(Exception):
    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class HubClient:
    def __init__(self, repo: str, retry_seconds: float) -> None:
        from huggingface_hub import constants

        self.repo, self.retry_seconds = repo, retry_seconds
        self.endpoint = os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")
        self._quiet_until = 0.0  # one notice speaks for all the threads that are retrying

    def commit(self, revision: str | None) -> str:
        url = f"{self.endpoint}/api/datasets/{self.repo}" + (
            f"/revision/{quote(revision, safe='')}" if revision else ""
        )
        return self._retrying(lambda: self._json(f"{url}?expand=sha")[0]["sha"], starting=True)

    def similar(self) -> list[str]:
        """Datasets with a name like this one's, if the Hub will say."""
        url = f"{self.endpoint}/api/datasets?limit=5&sort=downloads&search={quote(self.repo.split('/')[-1])}"
        try:
            return [entry["id"] for entry in self._json(url)[0]]
        except Exception:
            return []

    def sizes(self, commit: str, folder: str) -> dict[str, int]:
        """The files below a folder. The Hub lists a thousand at a time."""
        tree = f"{self.endpoint}/api/datasets/{self.repo}/tree/{commit}/{quote(folder)}".rstrip("/")
        url: str | None = f"{tree}?recursive=true"
        sizes: dict[str, int] = {}
        while url:
            entries, url = self._retrying(lambda url=url: self._json(url))  # type: ignore[misc]
            sizes |= {entry["path"]: entry["size"] for entry in entries if entry["type"] == "file"}
        return sizes

    def download(self, commit: str, path: str) -> bytes:
        def attempt() -> bytes:
            with self._request(self._file_url(commit, path)) as reply:
                return self._checked(reply).read()

        return self._retrying(attempt)

    def read_range(self, commit: str, path: str, start: int, size: int, stop: Event) -> bytes:
        """Exactly `size` bytes. After a cut, only the rest is asked for."""
        data = bytearray()

        def attempt() -> None:
            at = start + len(data)
            headers = {"Range": f"bytes={at}-{start + size - 1}", "Accept-Encoding": "identity"}
            with self._request(self._file_url(commit, path), headers) as reply:
                skip = 0 if self._checked(reply).status_code == 206 else at  # a proxy may ignore the range
                for chunk in reply.iter_bytes():
                    pause(0, stop)
                    data.extend(chunk[skip : skip + size - len(data)])
                    skip = max(0, skip - len(chunk))
                    if len(data) == size and reply.status_code != 206:
                        break
            if len(data) < size:
                raise _Busy("a reply that ended early")

        self._retrying(attempt, stop=stop, progress=lambda: len(data))
        return bytes(data)

    def _file_url(self, commit: str, path: str) -> str:
        return f"{self.endpoint}/datasets/{self.repo}/resolve/{commit}/{quote(path)}"

    def _request(self, url: str, headers: dict[str, str] | None = None) -> AbstractContextManager[Any]:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        headers = (build_hf_headers() if url.startswith(f"{self.endpoint}/") else {}) | (headers or {})
        return get_session().stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True)

    def _json(self, url: str) -> tuple[Any, str | None]:
        """A reply and the address of its next page."""
        with self._request(url) as reply:
            self._checked(reply).read()
            try:
                return reply.json(), reply.links.get("next", {}).get("url")
            except ValueError:
                raise _Busy("a reply that is not JSON") from None

    def _checked(self, reply: Any) -> Any:
        if reply.status_code in (408, 429) or reply.status_code >= 500:
            after = reply.headers.get("Retry-After", "")
            raise _Busy(f"HTTP {reply.status_code}", float(after) if after.isdecimal() else 0)
        if reply.status_code >= 400:
            raise Refused(self.repo, reply.status_code, reply.headers.get("X-Error-Code"))
        return reply

    def _retrying(
        self, attempt: Callable[[], T], *, starting: bool = False, stop: Event | None = None, progress: Callable = int
    ) -> T:
        from huggingface_hub.errors import OfflineModeIsEnabled
        from huggingface_hub.utils import httpx

        since, wait, done = None, FIRST_WAIT, progress()
        while True:
            try:
                return attempt()
            except OfflineModeIsEnabled:
                raise SourceUnavailable(
                    f"{self.repo} is needed from the Hub, and HF_HUB_OFFLINE is set: unset it, "
                    "or fill the cache with `prepare` where there is a network"
                ) from None
            except (_Busy, httpx.RequestError) as error:
                reason = str(error) if isinstance(error, _Busy) else type(error).__name__
                patience, asked = self.retry_seconds, getattr(error, "wait", 0)
                if starting:
                    no_network = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
                    patience = min(patience, NO_NETWORK_SECONDS if no_network else max(NO_SERVICE_SECONDS, asked))
            if since is None or progress() != done:
                since, wait, done = time.monotonic(), FIRST_WAIT, progress()
            if (waited := time.monotonic() - since) >= patience:
                raise SourceUnavailable(
                    f"Cannot reach {self.repo} on the Hub ({reason}, tried for {waited:.0f} s): "
                    "check the network and the name, and run the same command again"
                )
            if (patience > NO_NETWORK_SECONDS or not starting) and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + NOTICE_SECONDS
                log.warning(f"{self.repo}: {reason} from the Hub, retrying for up to {patience - waited:.0f} s")
            pause(min(max(wait, asked), patience - waited), stop)
            wait = min(2 * wait, LONGEST_WAIT)


class RemoteFile(io.RawIOBase):
    """A file on the Hub, of which only the ranges that are read are fetched."""

    def __init__(self, client: HubClient, commit: str, path: str, size: int) -> None:
        self.client, self.commit, self.path, self.size, self.at = client, commit, path, size, 0
        self.stop = stop_signal()  # pyarrow may read from threads of its own

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self.size - self.at))
        if size:
            buffer[:size] = self.client.read_range(self.commit, self.path, self.at, size, self.stop)
        self.at += size
        return size
