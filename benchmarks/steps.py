"""A whole training step of each architecture beside its peers. Ours is a step of `fit`, with its logging."""

import sys
from itertools import product
from statistics import median

from benchmarks.contenders import LARGE, QUICK, REFERENCE
from benchmarks.runner import ROOT, finished, measure, megabytes, parse, print_header, print_row, spread

PEERS = {"gclm": ["plain"], "gpt": ["transformers Llama", "litgpt"], "rwkv": ["transformers RWKV"]}
MODES = {"eager": None, "compiled": "default", "CUDA graphs": "reduce-overhead"}
PYTHONS = {"litgpt": ROOT / ".venv-litgpt" / "bin" / "python"}


def main(argv: list[str] | None = None) -> None:
    eager, large = "skip the compiled runs, which take most of the time", "the sizes of GPT-2 small, for a GPU"
    passes = "only the forward and backward passes"
    options = parse(argv, __doc__, REFERENCE, eager=eager, large=large, passes=passes)
    works = QUICK if options.quick else LARGE if options.large else REFERENCE
    modes = list(MODES)[: 1 if options.eager else 3 if options.device == "cuda" else 2]
    print("Of peak: 6 x active matrix weights x tokens/s, over the rate of a large matmul in the same turns.")
    print("Added: the peak minus the size after imports.")
    print_header("Work", "Implementation", "Mode", "Seconds", "Tokens/s", "Of peak", "Peak MB", "Added MB")
    ratios, results = [], []
    for name in options.names:
        work, jobs, ours, peers = works[name], [], [], []
        # transformers' RWKV needs a separately downloaded CUDA kernel. Without it, a GPU comparison is unfair.
        rivals = [] if (name, options.device) == ("rwkv", "cuda") else PEERS.get(name, [])
        for mode, contender in product(modes, ["ours", *rivals]):
            python = PYTHONS.get(contender, ROOT / sys.executable)
            if python.exists():
                job = {"work": work, "contender": contender, "mode": mode, "compiled": MODES[mode]}
                jobs.append(job | {"python": str(python)})
            else:
                print_row(work, contender, mode, "not installed: run `make bench`", *[""] * 4)
        peak, *measured = measure(options, "training_steps", [{"task": "matmul_peak"}, *jobs])
        finished([peak])
        print_row("A large matmul", peak["machine"], "", f"{peak['flops'] / 1e9:,.0f} GFLOP/s", *[""] * 4)
        results += measured
        for job, result in zip(jobs, measured, strict=True):
            contender, mode = job["contender"], job["mode"]
            if "error" in result:  # the rest of a long run is still worth having
                print_row(work, contender, mode, "failed", *[""] * 4)
                continue
            result |= {"name": f"{contender}, {mode}", "rate": work.tokens / median(result["seconds"])}
            (ours if contender == "ours" else peers).append(result)
            share = f"{result['rate'] * ours[0]['matrix_flops'] / peak['flops']:.0%}" if ours else ""
            memory = megabytes(result["peak"]), megabytes(result["added"])
            print_row(work, contender, mode, spread(result["seconds"]), f"{result['rate']:,.0f}", share, *memory)
        if ours and peers:
            ratios.append((work.model, *compare(ours, peers)))

    if ratios:
        print("\nEach side at its fastest for speed, and at its leanest for memory.")
        print_header("Model", "Fastest peer", "Times as fast", "Share of its peak memory", "Share of its added memory")
    for row in ratios:
        print_row(*row)
    finished(results)


def compare(ours: list[dict], peers: list[dict]) -> list[str]:
    mine, theirs = (max(side, key=lambda result: result["rate"]) for side in (ours, peers))
    shares = [min(r[key] for r in ours) / max(min(r[key] for r in peers), 1) for key in ("peak", "added")]
    return [theirs["name"], *(f"{ratio:.2f}" for ratio in (mine["rate"] / theirs["rate"], *shares))]


if __name__ == "__main__":
    main()
