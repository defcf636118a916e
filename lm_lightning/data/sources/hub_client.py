"""Requests to the Hugging Face Hub, through `huggingface_hub`, under one retry loop.

The library's own retries cover only some calls and statuses, and a signal cannot interrupt them. Its `HfFileSystem`
also calls the rate-limited `/resolve/` endpoint for every range, so this client keeps the signed address instead.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from json import JSONDecodeError
from threading import Lock
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from lm_lightning.data.background import SourceUnavailable, sleep, start, wait, work_done
from lm_lightning.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

TIMEOUT = 20
NOTICE_SECONDS = 30
FIRST_WAIT, LONGEST_WAIT = 0.1, 10

_NO_CONNECTION = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_resolving: dict[str, Lock] = defaultdict(Lock)  # by address, so that only one thread asks where each redirects to


class Refused(UserError):
    """The Hub answered with an error that a retry would not change."""

    def __init__(self, repo: str, status: int, code: str | None) -> None:
        remedy = "if it is gated or private, accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
        if status not in (401, 403):
            remedy = "this revision or one of its files may have been removed; start a new run on another revision"
        super().__init__(f"The Hub refused access to {repo} ({code or f'HTTP {status}'}): {remedy}")
        self.status, self.code = status, code


class _Temporary(Exception):
    """A failure that is worth a retry. `delay` is how long the Hub asked us to wait."""

    def __init__(self, reason: str, delay: float = 0, advice: str = "") -> None:
        super().__init__(reason)
        self.delay, self.advice = delay, advice


class HubClient:
    """Reads one dataset repository. Threads may share a client."""

    def __init__(self, repo: str, retry_seconds: float) -> None:
        self.repo, self.retry_seconds = repo, retry_seconds
        self.api = HfApi(os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/"))
        self._signed: dict[str, str] = {}  # where each /resolve/ address redirected to
        self._limited_until = 0.0  # no thread calls /resolve/ before the rate limit resets
        self._quiet_until = 0.0  # one warning covers all the threads that are retrying

    def commit(self, revision: str | None) -> str:
        """Return the commit that a branch or tag points to."""

        def ask() -> Any:
            return self.api.dataset_info(self.repo, revision=revision, expand=["sha"], timeout=TIMEOUT).sha

        return self._retrying(ask, is_first=True)

    def sizes(self, commit: str, folder: str) -> dict[str, int]:
        """Return the size of each file below a folder, which need not exist."""

        def ask() -> dict[str, int]:
            tree = self.api.list_repo_tree(self.repo, folder, recursive=True, revision=commit, repo_type="dataset")
            sizes: dict[str, int] = {}
            while page := _next_page(tree):
                sizes |= {entry.path: entry.size for entry in page if isinstance(entry, RepoFile)}
            return sizes

        return self._unless_missing(ask, {})

    def download(self, commit: str, path: str) -> bytes:
        """Return a whole small file, or no bytes if it does not exist."""

        def ask() -> bytes:
            with closing(self._get(commit, path, {})) as reply:
                return reply.read()

        return self._unless_missing(ask, b"")

    def read_range(self, commit: str, path: str, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes of a file. After a broken connection, only the rest is requested."""
        data = bytearray()

        def ask() -> None:
            at = offset + len(data)
            headers = {"Range": f"bytes={at}-{offset + size - 1}", "Accept-Encoding": "identity"}
            with closing(self._get(commit, path, headers)) as reply:
                skip = 0 if reply.status_code == 206 else at  # a proxy may ignore the range
                for chunk in reply.iter_bytes():
                    work_done["bytes"] += len(chunk)
                    data.extend(chunk[skip : skip + size - len(data)])
                    skip = max(0, skip - len(chunk))
                    if len(data) == size and reply.status_code != 206:
                        break
            if len(data) < size:
                raise _Temporary("a reply that ended early")

        self._retrying(ask, received=data.__len__)
        return bytes(data)

    def _unless_missing(self, ask: Callable[[], T], default: T) -> T:
        try:
            return self._retrying(ask)
        except Refused as error:
            if error.code != "EntryNotFound":
                raise
            return default

    def _get(self, commit: str, path: str, headers: dict[str, str]) -> Any:
        """Start a download. `/resolve/` redirects to a signed address, which is reused until it expires."""
        url = hf_hub_url(self.repo, path, repo_type="dataset", revision=commit, endpoint=self.api.endpoint)
        while True:
            with _resolving[url]:
                signed = self._signed.get(url)
                if not signed:
                    delay = self._limited_until - time.monotonic()
                    if delay > 0:
                        raise _rate_limited(delay)
                    reply = self._send(url, headers)
                    if reply.history:
                        self._signed[url] = str(reply.url)
                    return reply
            try:
                return self._send(signed, headers)
            except HfHubHTTPError as error:
                if error.response.status_code >= 500:
                    raise
                if self._signed.get(url) == signed:  # it has expired, and no other thread has replaced it yet
                    self._signed.pop(url, None)

    def _send(self, url: str, headers: dict[str, str]) -> Any:
        if self._is_hub(url):  # the token never goes to the storage host
            headers = build_hf_headers() | headers
        session = get_session()
        request = session.build_request("GET", url, headers=headers, timeout=TIMEOUT)
        reply = session.send(request, stream=True, follow_redirects=True)
        if reply.is_error:
            reply.read()
            hf_raise_for_status(reply)
        return reply

    def _is_hub(self, url: object) -> bool:
        return str(url).startswith((f"{self.api.endpoint}/api/", f"{self.api.endpoint}/datasets/"))

    def _attempt(self, ask: Callable[[], T]) -> T:
        """Make one request, and sort its errors into temporary and permanent ones."""
        try:
            return ask()
        except OfflineModeIsEnabled:
            raise SourceUnavailable(
                f"{self.repo} is needed from the Hub, and HF_HUB_OFFLINE is set: unset it, "
                "or fill the cache with `prepare` on a machine with a network"
            ) from None
        except HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            retry_after = headers.get("Retry-After", "")
            delay = float(retry_after) if retry_after.isdecimal() else 0
            if status == 429:
                if limit := parse_ratelimit_headers(headers):
                    delay = limit.reset_in_seconds + 0.5  # the header is rounded to seconds
                self._limited_until = time.monotonic() + delay
                raise _rate_limited(delay) from None
            # The storage host answers 403 to an expired signature. Only the Hub itself decides who has access.
            if status == 408 or status >= 500 or (status == 403 and not self._is_hub(error.response.url)):
                raise _Temporary(f"HTTP {status}", delay) from None
            raise Refused(self.repo, status, headers.get("X-Error-Code")) from None
        except JSONDecodeError:
            raise _Temporary("a reply that is not JSON") from None
        except (httpx.RequestError, TimeoutError) as error:
            raise _Temporary(type(error).__name__) from error

    def _retrying(self, ask: Callable[[], T], *, is_first: bool = False, received: Callable[[], int] = int) -> T:
        """Repeat a request until it succeeds, or until `received()` has not grown for `retry_seconds`.

        If a run's first request cannot even connect, the machine is probably offline, so that is reported at once.
        """
        since, backoff, had = 0.0, FIRST_WAIT, None
        while True:
            try:
                return wait(start(self._attempt, ask, detached=True))
            except _Temporary as error:
                failure = error
            now = time.monotonic()
            if received() != had:  # the first failure, or one after progress
                since, backoff, had = now, FIRST_WAIT, received()
            left = self.retry_seconds - (now - since)
            is_offline = is_first and isinstance(failure.__cause__, _NO_CONNECTION)
            if left <= 0 or is_offline or failure.delay > self.retry_seconds + 1:
                advice = failure.advice or "check the network and the name"
                raise SourceUnavailable(
                    f"Cannot reach {self.repo} on the Hub ({failure}, tried for {now - since:.0f} s): "
                    f"{advice}, and run the same command again"
                )
            if now >= self._quiet_until:
                self._quiet_until = now + NOTICE_SECONDS
                notice = f"{self.repo}: {failure} from the Hub, retrying for up to {left:.0f} s"
                log.warning(f"{notice}; {failure.advice}" if failure.advice else notice)
            sleep(max(failure.delay, min(backoff, left)))
            backoff = min(2 * backoff, LONGEST_WAIT)


def _rate_limited(delay: float) -> _Temporary:
    if "authorization" in build_hf_headers():
        advice = "the limit is shared by all runs that use this HF_TOKEN, so wait for it to reset"
    else:
        advice = "set HF_TOKEN to a token of your Hugging Face account, which has a higher limit"
    return _Temporary(f"a rate limit that resets in {delay:.0f} s" if delay else "a rate limit", delay, advice)


def _next_page(entries: Iterable[T]) -> list[T]:
    """Take the next request's 1,000 entries from an `HfApi` listing, with the timeout that the library lacks."""
    return start(lambda: list(islice(entries, 1000)), detached=True).result(3 * TIMEOUT)
