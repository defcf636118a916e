"""A W&B server on loopback, for the real client.

To train against it by hand, run `python -m tests.training.loggers.wandb_server` and export the variables that it
prints. `GET /runs` returns everything that it has received, as JSON.
"""

import gzip
import json
import re
import shlex
import threading
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

KEY = "0" * 40
ENTITY = "me"


@dataclass
class Run:
    about: dict = field(default_factory=dict)  # the variables of every UpsertBucket, merged
    lines: dict = field(default_factory=dict)  # the history by line number: a reused number overwrites its line
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    exit_code: int | None = None

    @property
    def rows(self):
        return [row for _, row in sorted(self.lines.items())]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.about["config"]).items()}

    def series(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def table(self, key):
        """The rows of the last table that was logged under `key`."""
        return json.loads(self.files[self.series(key)[-1][1]["path"]])["data"]


class WandbServer(ThreadingHTTPServer):
    """`fault(operation)` is called for each request. It may block, or return a (status, body) to send instead."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs = defaultdict(Run)
        self.views = []  # saved workspaces
        self.trials = []  # the commands that a sweep's agent will get
        self.fault = lambda operation: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY}
        # Without these, the client reports errors to W&B and may ask a cloud's metadata address about the machine.
        self.env |= {"WANDB_ERROR_REPORTING": "false", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url}
        self.env |= dict.fromkeys(["WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_MACHINE_INFO"], "true")
        self.env |= {"WANDB_X_DISABLE_META": "true"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that give up on a request are part of the tests."""

    def graphql(self, operation, query, given):
        project = {"id": "1", "name": given.get("project") or given.get("projectName") or "uncategorized"}
        project["entity"] = {"id": "1", "name": given.get("entity") or ENTITY}
        match operation:
            case "UpsertBucket":
                name = given.get("name") or given["id"]
                run = self.runs[name]
                run.about |= {key: value for key, value in given.items() if value is not None}
                bucket = {"id": name, "name": name, "displayName": run.about.get("displayName"), "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.lines)}}}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self._resume_status(given["name"])}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": self._upload_url(given["run"], name)} for name in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":  # the answer for content that the server has already, so no upload follows
                self.runs[given["input"]["runName"]].artifacts.append(given["input"])
                artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
                return {"createArtifact": {"artifact": artifact}}
            case "UpsertSweep":
                self.sweep = given["config"]
                return {"upsertSweep": {"sweep": {"name": "s1", "project": project}}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"name": "s1", "config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "1"}}}
            case "Heartbeat":
                idle = not json.loads(given["runState"])
                commands = [self.trials.pop(0) if self.trials else {"type": "exit"}] if idle else []
                return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(commands)}}
            case "UpsertView2":
                self.views.append(given)
                return {"upsertView": {"view": {"id": "1", "name": given["name"]}}}
        if re.search(r"\bviewer\b", query):
            return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}}
        return {}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        run = self.runs[name]
        status = {"id": name, "name": name, "tags": run.about.get("tags", []), "config": run.about.get("config", "{}")}
        status |= {"historyLineCount": len(run.lines), "historyTail": json.dumps([*map(json.dumps, run.rows[-1:])])}
        status |= {"summaryMetrics": json.dumps(run.summary), "wandbConfig": json.dumps({"t": {}})}
        return status | {"eventsLineCount": 0, "eventsTail": "[]", "logLineCount": 0}

    def _upload_url(self, run, name):
        return f"{self.url}/upload/{run}/{quote(name)}"

    def stream(self, name, message):
        run, files = self.runs[name], message.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.lines.update(enumerate(map(json.loads, history["content"]), history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if message.get("complete"):
            run.exit_code = message["exitcode"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.path == "/graphql":
            request = json.loads(body)
            named = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
            operation = named[1] if named else "query"
            given = request.get("variables") or {}
            self._answer(operation, lambda: {"data": self.server.graphql(operation, request["query"], given)})
        elif self.path.endswith("/file_stream"):
            self._answer("file_stream", lambda: self.server.stream(self.path.split("/")[-2], json.loads(body)))
        else:
            self._send(404, "{}")

    def do_PUT(self):
        _, _, run, name = self.path.split("/", 3)
        content = self._body().decode()
        self._answer("upload", lambda: self.server.runs[run].files.update({unquote(name): content}))

    def do_GET(self):
        if self.path == "/runs":
            self._send(200, json.dumps({name: asdict(run) for name, run in self.server.runs.items()}))
        else:
            self._send(404, "{}")

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _answer(self, operation, serve):
        self._send(*(self.server.fault(operation) or (200, json.dumps(serve() or {}))))

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with WandbServer() as server:
        print("export", *(f"{name}={shlex.quote(value)}" for name, value in server.env.items()), flush=True)
        threading.Event().wait()
