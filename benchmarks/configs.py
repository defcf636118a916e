"""Whole steps of `fit` with the shipped configs: by default, in float32, and as another checkout runs them."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.runner import GSM8K, ROOT, finished, measure, megabytes, print_header, print_row, spread

STEPS_PER_TURN = {"gclm": 3, "gpt": 3, "finetune": 2}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run configs; by default gclm, gpt and finetune")
    parser.add_argument("--against", type=Path, help="another checkout, such as a git worktree of an earlier commit")
    parser.add_argument("--float32", action="store_true", help="also time this checkout in float32")
    parser.add_argument("--chats", type=Path, default=GSM8K, help="the conversations for finetune")
    parser.add_argument("--repeats", type=int, default=15, help="timed turns of each")
    options = parser.parse_args(argv)
    turns = argparse.Namespace(device="cpu", threads=None, repeats=options.repeats)

    variants: dict[str, tuple[Path, list[str]]] = {"default": (ROOT, [])}
    if options.float32:
        variants["float32"] = (ROOT, ["--trainer.precision=32-true"])
    if options.against:
        variants[f"default of {options.against.name}"] = (options.against.resolve(), [])
    print_header("Config", "Run", "Precision", "Seconds a step", "Tokens/s", "The default's speed over it", "Peak MB")
    for name in options.names or STEPS_PER_TURN:
        if name == "finetune" and not options.chats.is_file():
            print_row(name, f"skipped, as there is no {options.chats}: pass --chats", *[""] * 5)
            continue
        data = [f"--data.path={options.chats.resolve()}"] if name == "finetune" else []
        jobs = []
        for checkout, flags in variants.values():
            flags = [f"--config={checkout}/configs/{name}.yaml", "--trainer.accelerator=cpu", *data, *flags]
            jobs.append({"checkout": str(checkout), "flags": flags, "steps_per_turn": STEPS_PER_TURN.get(name, 3)})
        results = finished(measure(turns, "config_steps", jobs))
        rates = [result["tokens"] / median(result["seconds"]) for result in results]
        for label, result, rate in zip(variants, results, rates, strict=True):
            speeds = spread(result["seconds"]), f"{rate:,.0f}", f"{rates[0] / rate:.2f}"
            print_row(name, label, result["precision"], *speeds, megabytes(result["peak"]))


if __name__ == "__main__":
    main()
