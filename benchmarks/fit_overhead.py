"""The steps of a whole `fit`, logging on, beside a bare loop over the same model, optimiser and batches."""

import argparse
import contextlib
import io
import json
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from benchmarks.runner import print_header, print_row, spread
from lm_lightning.__main__ import run
from lm_lightning.cli import building, options
from lm_lightning.optim.build import build_optimizer
from lm_lightning.training.hardware import keep_freed_memory

STEPS = {"gclm": 10, "speedrun": 100}  # a usual step, and the shortest that the project has


def bare_loop(arguments: list[str], steps: int) -> float:
    config = options.parse(options.run_parser("fit"), arguments)
    model, corpus = building.build(config)
    optimizer = build_optimizer(model.parameter_groups(), model.optim)
    batches = list(islice(corpus.train_dataloader(), steps))
    start = time.perf_counter()
    for batch in batches:
        (model.training_loss(batch).total / batch["targets"].numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def fit(arguments: list[str], steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        short = ["--trainer.max_steps", str(steps), "--trainer.limit_val_batches", "0", "--trainer.accelerator", "cpu"]
        run(["fit", *arguments, *short, "--run_dir", folder])
        return json.loads(Path(folder, "result.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each, in turn")
    repeats = parser.parse_args().repeats
    keep_freed_memory()  # for both sides
    print_header("Config", "Steps", "Bare loop, s", "fit, s", "fit / bare", "Waiting for data")
    for name, steps in STEPS.items():
        arguments = ["--config", f"configs/{name}.yaml"]
        bare_loop(arguments, 2)
        bare, fits = zip(*((bare_loop(arguments, steps), fit(arguments, steps)) for _ in range(repeats)), strict=True)
        seconds = [result["perf/train_seconds"] for result in fits]
        ratio = median(ours / theirs for ours, theirs in zip(seconds, bare, strict=True))
        waiting = median(result["perf/data_wait"] for result in fits)
        print_row(name, steps, spread(bare), spread(seconds), f"{ratio:.3f}", f"{waiting:.2%}")


if __name__ == "__main__":
    main()
