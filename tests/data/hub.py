"""A Hub on loopback, with faults on request, and look-alikes of the datasets that the configs name.

with serve_corpora() as hub:
    subprocess.run(command, env=os.environ | hub.env)  # or, in this process, `with hub.in_process():`
    hub.fail(429, 503, "cut")  # the next requests for data
    hub.outage = 503  # all requests, until it is None again
"""

import hashlib
import io
import json
import os
import random
import re
import threading
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

PAGE = 1000
WORDS = "the of a river stone light under over small green runs sings and water hill bird naïve 水".split()  # noqa: SIM905


class Hub:
    def __init__(self):
        self.commits = {}  # by dataset and commit: the files
        self.main = {}
        self.gated = set()
        self.requests = []  # the paths asked for
        self.sent = 0  # bytes of files
        self.outage = None
        self._faults = deque()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        """Models are not served: use the `bytes` tokenizer, or one in tiktoken's cache."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "no_proxy": "127.0.0.1"}

    def in_process(self):
        return mock.patch.dict(os.environ, self.env)

    def publish(self, dataset, files, configs=None):
        """Move `main` to a new commit with these files. `configs` is the card's list of that name."""
        if configs:
            files = {"README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode(), **files}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[dataset, commit] = files
        self.main[dataset] = commit
        return commit

    def fail(self, *faults):
        """Spoil the next requests for data files, each with a status, "cut" (half a body) or "drop" (no reply)."""
        self._faults.extend(faults)

    @property
    def faults_left(self):
        return len(self._faults)

    def next_fault(self, path):
        if self.outage is None and "/resolve/" in path and not path.endswith("README.md"):
            with suppress(IndexError):
                return self._faults.popleft()
        return self.outage


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query)
        hub.requests.append(path)
        self.fault = hub.next_fault(path)
        if self.fault == "drop":
            return None
        if isinstance(self.fault, int):
            return self._reply(self.fault)
        if path == "/api/datasets":
            return self._json([{"id": name} for name in hub.main if query["search"][0] in name])
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.main:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        dataset, action, revision, name = match.groups()
        commit = hub.main[dataset] if revision in (None, "main") else revision
        if (files := hub.commits.get((dataset, commit))) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action in (None, "revision"):
            return self._json({"id": dataset, "sha": commit})
        if dataset in hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if action == "resolve" and name in files:
            return self._file(files[name])
        if action == "tree" and (below := sorted(file for file in files if not name or file.startswith(f"{name}/"))):
            start = int(query.get("cursor", [0])[0])
            link = {"Link": f'<{hub.url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'}
            page = [{"type": "file", "path": file, "size": len(files[file])} for file in below[start : start + PAGE]]
            return self._json(page, link if start + PAGE < len(below) else {})
        return self._reply(404, {"X-Error-Code": "EntryNotFound"})

    def _file(self, data):
        status, headers = 200, {}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, headers = 206, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(data)}"}
            data = data[int(span[1]) : int(span[2]) + 1]
        self.server.hub.sent += len(data)
        self._reply(status, headers, data)

    def _json(self, value, headers=None):
        self._reply(200, headers, json.dumps(value).encode())

    def _reply(self, status, headers=None, body=b""):
        with suppress(ConnectionError):  # the client was stopped
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass


def parquet(rows, row_group_size=20):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=row_group_size)
    return file.getvalue()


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


def publish_corpora(hub, files=6, rows=60):
    """FineWeb-Edu, DCLM-edu, FinePhrase and WikiText, with their real ids, configs and columns, and made-up text."""

    def table(row, file):
        return parquet([row(n) for n in range(file * rows, (file + 1) * rows)])

    hub.publish(
        "HuggingFaceFW/fineweb-edu",
        {f"sample/10BT/{file:03}_00000.parquet": table(_fineweb_row, file) for file in range(files)}
        | {"data/CC-MAIN-2024-10/train-00000-of-00001.parquet": table(_fineweb_row, files)},
        [_config("default", train="data/*/*"), _config("sample-10BT", train="sample/10BT/*")],
    )
    hub.publish("HuggingFaceTB/dclm-edu", {f"data/{n:03}_00000.parquet": table(_dclm_row, n) for n in range(files)})
    kinds = ["faq", "math", "table", "tutorial"]
    hub.publish(
        "HuggingFaceFW/finephrase",
        {f"{kinds[n % 4]}/{n:03}_00000_0.parquet": table(_finephrase_row, n) for n in range(files)},
        [_config("all", train=[f"{kind}/**/*.parquet" for kind in kinds])]
        + [_config(kind, train=f"{kind}/**/*.parquet") for kind in kinds],
    )
    names, splits = ["wikitext-103-raw-v1", "wikitext-2-raw-v1"], ["test", "train", "validation"]
    hub.publish(
        "Salesforce/wikitext",
        {
            f"{name}/{split}-00000-of-00001.parquet": parquet([{"text": row} for row in wikitext_rows(split)])
            for name in names
            for split in splits
        },
        [_config(name, **{split: f"{name}/{split}-*" for split in splits}) for name in names],
    )


@contextmanager
def serve_corpora(**sizes):
    with Hub() as hub:
        publish_corpora(hub, **sizes)
        yield hub
