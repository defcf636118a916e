"""GPT's optional techniques at equal training time, over three seeds. Other flags go to every `fit`.

Each variant's step is timed first, in turns with the others, and it then gets as many steps as fit in the baseline's
time. So the scores do not depend on what else the machine does while they are trained.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any, ClassVar

import lightning as L

from benchmarks.runner import print_header, print_row
from lm_lightning.__main__ import run
from lm_lightning.training.hardware import synchronize

SMALL = "--model.width 96 --model.heads 3 --data.tokenizer bpe:2048 --data.reduce_vocab false --data.seq_len 128"
VARIANTS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "values": {"model.value_embeddings": True},
    "decay": {"model.optim.weight_decay": 0.1, "model.optim.decay_groups": ["matrix"]},
}


class StepClock(L.Callback):
    """Records when each step starts: in processor time on a CPU, and by the clock on a GPU."""

    starts: ClassVar[list[float]] = []

    def on_before_optimizer_step(self, trainer: L.Trainer, model: Any, optimizer: Any) -> None:
        synchronize(model.device)
        self.starts.append(time.process_time() if model.device.type == "cpu" else time.perf_counter())


def fit(variant: str, steps: int, flags: list[str]) -> dict[str, float]:
    changes = {key: value for name in variant.split("+") for key, value in VARIANTS[name].items()}
    words = ["--config", "configs/gpt.yaml", *SMALL.split(), "--data.batch_size", "16"]
    words += [f"--{name}={json.dumps(value)}" for name, value in changes.items()]
    words += ["--trainer.max_steps", str(steps), "--val_every", "null", "--sample_tokens", "0"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run(["fit", *words, *flags, "--trainer.enable_checkpointing", "false", "--run_dir", folder])
        return json.loads(Path(folder, "result.json").read_text())


def step_seconds(variant: str, flags: list[str]) -> float:
    StepClock.starts.clear()
    fit(variant, 8, [*flags, "--trainer.callbacks+", f"{__name__}.StepClock", "--trainer.limit_val_batches", "0"])
    return median(end - start for start, end in pairwise(StepClock.starts[2:]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS)[1:], help="names, which + combines")
    parser.add_argument("--steps", type=int, default=150, help="of the baseline")
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args(argv)
    names = ["baseline", *options.variants]
    turns = [{name: step_seconds(name, flags) for name in names} for _ in range(5)]
    print_header("Variant", "Step time", "Steps", "Validation BPB by seed", "Mean", "Seeds that beat the baseline")
    scores = {}
    for name in names:
        cost = median(turn[name] / turn["baseline"] for turn in turns)
        steps = round(options.steps / cost)
        seeded = ([*flags, "--seed_everything", str(seed)] for seed in range(options.seeds))
        scores[name] = [fit(name, steps, each)["val/bpb"] for each in seeded]
        wins = sum(ours < theirs for ours, theirs in zip(scores[name], scores["baseline"], strict=True))
        listed = ", ".join(f"{score:.3f}" for score in scores[name])
        print_row(name, f"{cost:.2f}", steps, listed, f"{mean(scores[name]):.3f}", wins if name != "baseline" else "")


if __name__ == "__main__":
    main()
