"""How soon configs/speedrun.yaml matches nanoGPT's CPU recipe, and how far it gets in that recipe's time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runner import ROOT, print_header, print_row

# For a budget of minutes, where the small model would only repeat the text.
LONGER = (
    "--model.width 96 --model.layers 3 --model.heads 3 --model.optim.muon_lr 0.02 --model.optim.muon_momentum 0.95 "
    "--model.optim.betas [0.9,0.99] --model.optim.weight_decay 0.1 --model.optim.lr_multipliers.embedding 10"
)


def timed(*arguments: str) -> tuple[str, float]:
    start = time.perf_counter()
    output = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return output.stdout, time.perf_counter() - start


def speedrun(path: str, *extra: str) -> tuple[dict[str, float], float]:
    with tempfile.TemporaryDirectory() as folder:  # the token cache starts empty, too
        arguments = ["--data.path", path, "--run_dir", f"{folder}/run", "--data.cache_dir", f"{folder}/cache"]
        arguments += ["--trainer.accelerator", "cpu", *extra]
        _, seconds = timed("lm_lightning", "fit", "--config", "configs/speedrun.yaml", *arguments)
        return json.loads(Path(folder, "run/result.json").read_text()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", default=os.environ.get("SHAKESPEARE"), help="input.txt (default: $SHAKESPEARE)")
    if not (path := parser.parse_args().path):
        print(
            "\nTime to quality was not measured: set SHAKESPEARE to Tiny Shakespeare's input.txt (karpathy/char-rnn)."
        )
        return
    path = str(Path(path).resolve())
    output, their_process = timed("benchmarks.nanogpt_recipe", path)
    theirs = json.loads(output)

    def show(name: str, result: dict[str, float], process: float) -> None:
        training = result["perf/train_seconds"]
        shares = training / theirs["perf/train_seconds"], process / their_process
        print_row(name, f"{result['val/loss']:.3f}", f"{training:.1f}", f"{process:.1f}", *(f"{s:.3f}" for s in shares))

    print_header("Recipe", "Loss", "Training, s", "Process, s", "Share of its training", "Share of its process")
    show("nanoGPT's", theirs, their_process)
    for seed in "012":
        show(f"speedrun, seed {seed}", *speedrun(path, "--seed_everything", seed))
    show(
        "speedrun, given its time", *speedrun(path, *LONGER.split(), "--max_seconds", str(theirs["perf/train_seconds"]))
    )


if __name__ == "__main__":
    main()
