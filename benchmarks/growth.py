"""What ten times the window, or ten times the vocabulary, costs a training step."""

from dataclasses import replace
from statistics import median

from benchmarks.contenders import QUICK, REFERENCE
from benchmarks.runner import finished, measure, megabytes, parse, print_header, print_row, spread

CASES = {  # name: the size that grows, and the shape that it grows from
    "gclm": ("time", {"batch": 1, "time": 1024}),
    "rwkv": ("time", {"batch": 1, "time": 512}),
    "gpt": ("vocab_size", {"batch": 8, "vocab_size": 5_000}),
}


def main(argv: list[str] | None = None) -> None:
    options = parse(argv, __doc__, CASES)
    print("Added: peak memory minus the size after imports. Activations: that, minus the weights and their gradients.")
    print_header("Work", "Seconds", "Added MB", "Activations, MB", "Growth in time", "Growth in activations")
    for name in options.names:
        size, shape = CASES[name]
        small = QUICK[name] if options.quick else replace(REFERENCE[name], **shape)
        costs = []
        works = small, replace(small, **{size: 10 * getattr(small, size)})
        jobs = [{"work": work, "contender": "ours", "compiled": None, "passes": True} for work in works]
        for work, result in zip(works, finished(measure(options, "training_steps", jobs)), strict=True):
            activations = result["added"] - 2 * 4 * result["parameters"]
            costs.append((median(result["seconds"]), activations))
            growth = (f"{now / first:.2f}" for now, first in zip(costs[-1], costs[0], strict=True))
            print_row(work, spread(result["seconds"]), megabytes(result["added"]), megabytes(activations), *growth)


if __name__ == "__main__":
    main()
