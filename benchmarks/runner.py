"""The options, worker processes and tables that the model benchmarks share.

This process never imports torch: on Linux a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from subprocess import PIPE, STDOUT
from typing import Any

ROOT = Path(__file__).parents[1]
GSM8K = Path(os.environ.get("LM_LIGHTNING_TEST_DATA", ""), "data/finetune/gsm8k_train_head.jsonl")
READY = "ready for a turn"


def parse(argv: list[str] | None, about: str | None, names: Collection[str], **switches: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all if none")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the benchmark itself")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--threads", type=int, help="torch's choice if not given")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32", help="bfloat16 is autocast")
    for name, purpose in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=purpose)
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(names):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(names)}")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    options.names = options.names or list(names)
    return options


def measure(options: argparse.Namespace, task: str, jobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Run each job in its own process. The jobs alternate their repeats, so that noise affects them equally.

    A job may name its own `task` and `python`. A failed job returns `error` instead of a result.
    """
    workers = []
    for job in jobs:
        workers.append(Worker({"task": task} | vars(options) | job))
        if options.device == "cpu":  # a GPU's host has the cores and the memory to compile them all at once
            workers[-1].wait_until_ready()
    for worker in workers if options.device != "cpu" else ():
        worker.wait_until_ready()
    while waiting := [worker for worker in workers if worker.result is None]:
        for worker in waiting:
            worker.take_turn()
    return [worker.result or {} for worker in workers]


class Worker:
    """A `benchmarks.worker` process, which is idle between its turns."""

    def __init__(self, job: dict[str, Any]) -> None:
        print(*(job[key] for key in ("task", "work", "contender") if key in job), file=sys.stderr)
        command = [job.get("python", sys.executable), "-m", "benchmarks.worker", json.dumps(job, default=asdict)]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, bufsize=1)
        self.result: dict[str, Any] | None = None

    def take_turn(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        lines = []
        for line in self.process.stdout or ():
            if line == READY + "\n":
                return
            lines.append(line)
        self.process.communicate()
        if code := self.process.returncode:
            self.result = {"error": f"the worker ended with code {code}:\n{''.join(lines)[-2000:]}"}
        else:
            self.result = json.loads(next(line for line in reversed(lines) if line.startswith("{")))


def finished(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The results, or an exit with their errors."""
    if errors := [result["error"] for result in results if "error" in result]:
        sys.exit("\n".join(errors))
    return results


def spread(seconds: Sequence[float]) -> str:
    return f"{median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")
