"""A Hub on loopback that is as harsh as the real one, and look-alikes of the datasets that the configs name.

Like the real Hub, it redirects downloads to signed addresses on another host, lets those expire, limits the requests
in a time window, and lists 1,000 files per page. In a test:

    with serve_corpora() as hub:
        subprocess.run(command, env=os.environ | hub.env)  # or, in this process, `with hub.in_process():`
        hub.fail(429, 503, "cut")  # the next requests for data
        hub.outage = 503  # all requests, until it is None again

To serve real text by hand, in the real layouts: `python -m tests.data.hub --help`.
"""

import argparse
import gzip
import hashlib
import io
import json
import math
import os
import random
import re
import threading
import time
import uuid
from collections import Counter, deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

PAGE = 1000
WORDS = "the of a river stone light under over small green runs sings and water hill bird naïve 水".split()  # noqa: SIM905


class Hub:
    """The limits are those that the Hub documents for a user without a token."""

    def __init__(self, port=0):
        self.port = port
        self.commits = {}  # by dataset and commit: the files
        self.main = {}
        self.gated = set()

        self.latency = 0  # seconds before each reply
        self.signature_seconds, self.signature_uses = 3600, 25  # a signed address expires with either
        self.limits, self.window_seconds = {"api": 500, "resolvers": 3000}, 300
        self.outage = None  # for all requests: a fault as in `fail`, or "hang"

        self.requests = []  # the paths that the Hub was asked for, without those of the storage host
        self.downloads = []  # (file, range of bytes) for each body that was sent
        self.statuses = Counter()
        self.tokens_seen = {"hub": set(), "storage": set()}

        self._faults = deque()
        self._signatures = {}
        self._window, self._used = time.monotonic(), Counter()
        self._lock, self._closed = threading.Lock(), threading.Event()

    def __enter__(self):
        self._servers = [_Server(("127.0.0.1", self.port), _HubHandler), _Server(("127.0.0.1", 0), _StorageHandler)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def env(self):
        """Models are not served: use the `bytes` tokenizer, or one in tiktoken's cache."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}

    def in_process(self):
        return mock.patch.dict(os.environ, self.env)

    @property
    def sent(self):
        """Bytes of files."""
        return sum(len(span) for _, span in list(self.downloads))

    def publish(self, dataset, files, configs=None):
        """Move `main` to a new commit with these files. `configs` is the card's list of that name."""
        if configs:
            files = {"README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode(), **files}
        listing = sorted((name, hashlib.sha1(data).hexdigest()) for name, data in files.items())
        commit = hashlib.sha1(repr(listing).encode()).hexdigest()
        self.commits[dataset, commit] = files
        self.main[dataset] = commit
        return commit

    def fail(self, *faults):
        """Spoil the next downloads, each with a status, "cut" (half a body) or "drop" (no reply)."""
        self._faults.extend(faults)

    @property
    def faults_left(self):
        return len(self._faults)

    def start_window(self):
        self._window, self._used = time.monotonic(), Counter()

    def count_request(self, bucket):
        """Return whether a request is within the limit, and the headers that say so."""
        with self._lock:
            if time.monotonic() >= self._window + self.window_seconds:
                self.start_window()
            self._used[bucket] += 1
            left = self.limits[bucket] - self._used[bucket]
            reset = math.ceil(self._window + self.window_seconds - time.monotonic())
        policy = f'"fixed window";"{bucket}";q={self.limits[bucket]};w={self.window_seconds}'
        return left >= 0, {"RateLimit": f'"{bucket}";r={max(left, 0)};t={reset}', "RateLimit-Policy": policy}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.hub, url = self.server.hub, urlsplit(self.path)
        self.hub.tokens_seen[self.host].add(self.headers.get("Authorization"))
        self.extra_headers, self.fault = {}, self.hub.outage
        self.receive(unquote(url.path))
        time.sleep(self.hub.latency)
        if self.fault == "hang":
            while self.hub.outage == "hang" and not self.hub._closed.wait(0.02):
                pass
        elif isinstance(self.fault, int):
            self.reply(self.fault)
        elif self.fault != "drop":
            self.answer(unquote(url.path), parse_qs(url.query))

    do_HEAD = do_GET

    def send_file(self, name, data):
        status, headers, span = 200, {"Accept-Ranges": "bytes"}, range(len(data))
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            span = span[int(asked[1]) : int(asked[2] or len(data)) + 1]
            if not span:
                return self.reply(416)
            status, headers = 206, {"Content-Range": f"bytes {span.start}-{span.stop - 1}/{len(data)}"}
        if self.command == "GET":
            self.hub.downloads.append((name, span))
        return self.reply(status, headers, memoryview(data)[span.start : span.stop])

    def reply(self, status, headers=None, body=b""):
        self.hub.statuses[status] += 1
        with suppress(ConnectionError):  # the client was stopped
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **self.extra_headers, **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass


class _HubHandler(_Handler):
    host = "hub"

    def receive(self, path):
        self.hub.requests.append(path)

    def answer(self, path, query):
        hub = self.hub
        allowed, self.extra_headers = hub.count_request("resolvers" if "/resolve/" in path else "api")
        if not allowed:
            return self.reply(429)
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.main:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        dataset, action, revision, name = match.groups()
        commit = hub.main[dataset] if revision in (None, "main") else revision
        if (files := hub.commits.get((dataset, commit))) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        self.extra_headers["X-Repo-Commit"] = commit
        if action in (None, "revision"):
            return self.send_json({"id": dataset, "sha": commit})
        if dataset in hub.gated:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if action == "resolve" and name in files:
            return self.resolve(name, files[name])
        if action == "tree" and (below := sorted(file for file in files if not name or file.startswith(f"{name}/"))):
            return self.list_page(files, below, int(query.get("cursor", [0])[0]))
        return self.reply(404, {"X-Error-Code": "EntryNotFound"})

    def resolve(self, name, data):
        if name == "README.md":  # the Hub serves the small files that are kept in Git itself
            return self.send_file(name, data)
        signature = uuid.uuid4().hex
        uses = iter(range(self.hub.signature_uses))
        self.hub._signatures[signature] = name, data, time.monotonic() + self.hub.signature_seconds, uses
        location = f"{self.hub.storage_url}/object?Signature={signature}"
        return self.reply(302, {"Location": location, "X-Linked-Size": len(data)})

    def list_page(self, files, names, start):
        page = names[start : start + PAGE]
        folders = sorted({name.rpartition("/")[0] for name in page} - {""})
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": folder} for folder in folders]
        entries += [{"type": "file", "oid": "0" * 40, "size": len(files[name]), "path": name} for name in page]
        following = f"{self.hub.url}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE}"
        self.send_json(entries, {"Link": f'<{following}>; rel="next"'} if start + PAGE < len(names) else {})

    def send_json(self, value, headers=None):
        self.reply(200, headers, json.dumps(value).encode())


class _StorageHandler(_Handler):
    host = "storage"

    def receive(self, path):
        with suppress(IndexError):
            self.fault = self.fault or self.hub._faults.popleft()

    def answer(self, path, query):
        name, data, expiry, uses = self.hub._signatures[query["Signature"][0]]
        if time.monotonic() > expiry or next(uses, None) is None:
            return self.reply(403, body=b"<Error><Code>AccessDenied</Code><Message>Expired</Message></Error>")
        return self.send_file(name, data)


def parquet(rows, row_group_size=20, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=row_group_size, **options)
    return file.getvalue()


def json_gz(rows):
    return gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode(), 1, mtime=0)


def document(tag, number, words=30):
    """Text that says where it is from: `<web 12> the small river ...`."""
    rng = random.Random(f"{tag} {number}")
    return f"<{tag} {number}> " + " ".join(rng.choices(WORDS, k=rng.randint(words // 2, 2 * words)))


def wikitext_rows(split, articles=12):
    return [
        row
        for n in range(articles)
        for row in ("", f" = Article {n} = \n", "", f" {document(split, n)} . \n", f" {document(split, -n)} . \n")
    ]


def _fineweb_row(n):
    crawl = {"dump": "CC-MAIN-2024-10", "url": f"https://example.org/{n}", "file_path": "s3://crawl", "language": "en"}
    scores = {"language_score": 0.9, "token_count": 40, "score": 2.6 + n % 3, "int_score": 3 + n % 3}
    return {"text": document("web", n), "id": f"<urn:uuid:{n}>", **crawl, **scores}


def _dclm_row(n):
    text = "too short" if n % 25 == 24 else document("dclm", n)
    return {"text": text, "id": str(n), "url": f"https://example.org/{n}", "edu_int_score": 2 + n % 4}


def _finephrase_row(n):
    rewrites = [] if n % 10 == 9 else [{"finish_reason": "stop", "text": document("rewrite", n)}]
    return {"id": str(n), "text": document("original", n), "rollout_results": rewrites}


def _config(name, **splits):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


def _publish(hub, fineweb, dclm, finephrase, wikitext):
    """Publish the four datasets under their real ids, folders and configs. The first three are lists of files."""
    hub.publish(
        "HuggingFaceFW/fineweb-edu",
        {f"sample/10BT/{n:03}_00000.parquet": data for n, data in enumerate(fineweb[:-1])}
        | {"data/CC-MAIN-2024-10/train-00000-of-00001.parquet": fineweb[-1]},
        [_config("default", train="data/*/*"), _config("sample-10BT", train="sample/10BT/*")],
    )
    hub.publish("HuggingFaceTB/dclm-edu", {f"data/{n:03}_00000.parquet": data for n, data in enumerate(dclm)})
    kinds = ["faq", "math", "table", "tutorial"]
    hub.publish(
        "HuggingFaceFW/finephrase",
        {f"{kinds[n % 4]}/{n:03}_00000_0.parquet": data for n, data in enumerate(finephrase)},
        [_config("all", train=[f"{kind}/**/*.parquet" for kind in kinds])]
        + [_config(kind, train=f"{kind}/**/*.parquet") for kind in kinds],
    )
    names = ["wikitext-103-raw-v1", "wikitext-2-raw-v1"]
    hub.publish(
        "Salesforce/wikitext",
        {f"{name}/{split}-00000-of-00001.parquet": data for name in names for split, data in wikitext.items()},
        [_config(name, **{split: f"{name}/{split}-*" for split in wikitext}) for name in names],
    )


def publish_corpora(hub, files=6, rows=60):
    """FineWeb-Edu, DCLM-edu, FinePhrase and WikiText, tiny and with made-up text. A DCLM file is one row group."""

    def tables(row, count, row_group_size=20):
        return [parquet([row(file * rows + n) for n in range(rows)], row_group_size) for file in range(count)]

    splits = ["test", "train", "validation"]
    wikitext = {split: parquet([{"text": row} for row in wikitext_rows(split)]) for split in splits}
    _publish(
        hub, tables(_fineweb_row, files + 1), tables(_dclm_row, files, rows), tables(_finephrase_row, files), wikitext
    )


def publish_real_text(hub, folder, megabytes):
    """The same datasets and C4, from the web pages and WikiText in `folder`, with the real sizes of row groups.

    The pages are few, so each row joins the halves of two of them. Every file holds about `megabytes` of text.
    """
    paths = sorted(folder.glob("web/*.jsonl"))
    pages = [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]
    count = int(megabytes * 1e6 * len(pages) / sum(map(len, pages)))
    rng = random.Random(0)

    def text():
        first, second = rng.choices(pages, k=2)
        return f"{first[: len(first) // 2]}\n{second[len(second) // 2 :]}"

    def rewrite(n):
        result = {"finish_reason": "stop", "text": text(), "usage": {"completion_tokens": n, "prompt_tokens": n}}
        return {"id": str(n), "text": text(), "rollout_results": [result][: n % 50]}

    def lines(split):
        name = {"train": "train.head", "validation": "valid"}.get(split, split)
        raw = (folder / f"wikitext-2-raw/wiki.{name}.raw").read_bytes().decode()
        return parquet([{"text": line if line.strip() else ""} for line in re.findall(r".*\n|.+", raw)], 1000)

    # 726 row groups make a footer as large as FineWeb-Edu's.
    fineweb = parquet([_fineweb_row(n) | {"text": text()} for n in range(count)], max(1, count // 726))
    dclm = [parquet([_dclm_row(n) | {"text": text()} for n in range(count)], count) for _ in range(2)]
    finephrase = [parquet([rewrite(n) for n in range(count // 4)], 1000) for _ in range(4)]
    _publish(hub, [fineweb] * 2, dclm, finephrase, {split: lines(split) for split in ("test", "train", "validation")})
    c4 = json_gz({"text": text(), "url": f"https://example.org/{n}"} for n in range(count))
    hub.publish("allenai/c4", {"en/c4-train.00000-of-00001.json.gz": c4}, [_config("en", train="en/c4-train.*")])


@contextmanager
def serve_corpora(**sizes):
    with Hub() as hub:
        publish_corpora(hub, **sizes)
        yield hub


def main():
    parser = argparse.ArgumentParser(
        description="Serve DCLM-edu, FinePhrase, FineWeb-Edu, C4 and WikiText look-alikes."
    )
    parser.add_argument("folder", type=Path, help="a folder with web/*.jsonl and wikitext-2-raw/")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--megabytes", type=float, default=60, help="text in each file")
    parser.add_argument("--latency", type=float, default=0.1, help="seconds before each reply")
    parser.add_argument("--limit", type=int, default=10, help="/resolve/ calls allowed in each 5 seconds")
    arguments = parser.parse_args()
    hub = Hub(arguments.port)
    publish_real_text(hub, arguments.folder, arguments.megabytes)
    hub.latency, hub.signature_seconds = arguments.latency, 10
    hub.limits["resolvers"], hub.window_seconds = arguments.limit, 5
    with hub, suppress(KeyboardInterrupt):
        print("export", *(f"{name}={value}" for name, value in hub.env.items()), flush=True)
        reported = 0
        while not time.sleep(2):
            if reported != (reported := hub.statuses.total()):
                print(f"{hub.sent / 1e6:.1f} MB sent; replies by status: {dict(hub.statuses)}", flush=True)


if __name__ == "__main__":
    main()
