"""llama.cpp's own server, on loopback."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from tempfile import TemporaryFile

import pytest

from tests.runs import free_port

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH: .ci/run shows how to install llama.cpp"
)
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
QUICK = ["--threads", "1", "--parallel", "1", "--no-warmup", "--fit", "off", "--offline"]


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, **body):
        """POST the body, or GET if there is none."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def is_ready(self):
        with suppress(ConnectionError):
            return self.ask("/health").get("status") == "ok"

    def ids(self, text):
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def greedy(self, prompt, count):
        return self.ask("/completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True, n_probs=1)


@contextmanager
def serving(*arguments):
    server = Server(free_port())
    command = ["llama-server", *map(str, arguments), *EXACT, *QUICK, "--host", "127.0.0.1", "--port", str(server.port)]
    with TemporaryFile("w+", errors="replace") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server did not start:\n{log.read()[-3000:]}")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
