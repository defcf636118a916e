"""The options, worker processes and tables that the model benchmarks share.

This process never imports torch: on Linux a child's peak memory starts from its parent's.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).parents[1]


def parse(argv: list[str] | None, about: str | None, names: Collection[str], **switches: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all if none")
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the benchmark itself")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="a GPU if there is one")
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


def measure(options: argparse.Namespace, task: str, python: str | Path = sys.executable, **job: Any) -> dict[str, Any]:
    """Run a task of `benchmarks.worker` in a new process."""
    print(task, *(f"{key}={value}" for key, value in job.items()), file=sys.stderr)
    return run_worker(python, json.dumps(vars(options) | job | {"task": task}, default=asdict))


def run_worker(python: str | Path, job: str) -> dict[str, Any]:
    done = subprocess.run([python, "-m", "benchmarks.worker", job], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"the worker ended with code {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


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
