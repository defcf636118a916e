"""The targets for one H100 or H200, each beside its measurement. Ours run `fit` with `compile: auto`."""

import sys
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.contenders import LARGE, QUICK, SMALL, Work
from benchmarks.runner import finished, measure, parse, print_header, print_row
from benchmarks.steps import PYTHONS

WORKS = {
    "gclm_long": Work("GCLM", 11_709, 1, 8192, {"width": 256, "layers": 4}, 8, "configs/gclm_long.yaml"),
    "gpt_124m": Work("GPT", 50_304, 16, 1024, SMALL | {"heads": 6}, 32, "configs/gpt_124m.yaml"),
    **{name: replace(LARGE[name], batch=8, time=1024, accumulation=4) for name in LARGE if name != "gpt"},
}
GRAPHS = "reduce-overhead"
PEERS = {"gclm_long": [("plain", GRAPHS, 1.5), ("plain", None, 3)], "gpt_124m": [("litgpt", GRAPHS, 1)]}
MFU = {"gpt_124m": 0.40, "rwkv": 0.30, "gclm": 0.28, "rwkv7": 0.22, "spikewhale": 0.15}
BUSY, DECODING = 0.92, 3
# A group's processes compile at the same time, and together fit in 80 GB.
GROUPS = (["gclm_long", "gpt_124m", "gclm", "rwkv"], ["rwkv7", "spikewhale", "deltanet", "mamba2"])


def main(argv: list[str] | None = None) -> None:
    options = parse(argv, __doc__, [*WORKS, "decoding"])
    print_header("Work", "Measure", "Result", "Target", "Met")
    results = []
    for group in GROUPS:
        jobs = {}
        for name in (name for name in group if name in options.names):
            work = _tiny(WORKS[name]) if options.quick else WORKS[name]
            for contender, mode, _ in [("ours", "auto", 0), *PEERS.get(name, ())]:
                job = {"work": work, "contender": contender, "compiled": None if options.quick else mode}
                if (python := PYTHONS.get(contender)) and not python.exists():
                    print_row(name, f"beside {contender}", "not installed: run `make gpu`", "", "")
                else:
                    jobs[name, contender, mode] = job | {"python": str(python or sys.executable)}
        found = dict(zip(jobs, measure(options, "training_steps", list(jobs.values())), strict=True))
        results += found.values()
        for (name, contender, _), job in jobs.items():
            if contender == "ours":
                _report(name, job["work"], {key[1:]: each for key, each in found.items() if key[0] == name})
    if "decoding" in options.names:
        work = replace(QUICK["gpt"], time=17) if options.quick else replace(LARGE["gpt"], time=513)
        pair = [{"work": work, "contender": contender} for contender in ("ours", "transformers Llama")]
        ours, theirs = finished(measure(options, "generation", pair))
        _row("decoding", "times as fast as transformers", _ratio(ours, theirs), DECODING)
    finished(results)


def _tiny(work: Work) -> Work:
    sizes = work.sizes | {"width": 64, "layers": 2} | ({"heads": 2} if "heads" in work.sizes else {})
    return replace(work, vocab_size=128, batch=2, time=32, sizes=sizes, accumulation=2)


def _report(name: str, work: Work, found: dict[tuple[Any, ...], dict[str, Any]]) -> None:
    ours = found["ours", "auto"]
    if "error" in ours:
        return print_row(name, "", "failed", "", "")
    print_row(name, "tokens/s", f"{work.tokens / median(ours['seconds']):,.0f}", "", "")
    print_row(name, "peak GB", f"{ours['peak'] / 1e9:.1f}", "", "")
    _row(name, "GPU busy", ours.get("busy"), BUSY)
    _row(name, "MFU", ours.get("mfu"), MFU.get(name))
    for contender, mode, target in PEERS.get(name, ()):
        if "seconds" in (peer := found.get((contender, mode), {})):
            _row(name, f"times as fast as {contender}, {mode or 'eager'}", _ratio(ours, peer), target)


def _ratio(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    return median(theirs["seconds"]) / median(ours["seconds"])


def _row(name: str, what: str, value: float | None, target: float | None) -> None:
    if value is not None:
        print_row(name, what, f"{value:.2f}", target or "", "" if not target else "yes" if value >= target else "no")


if __name__ == "__main__":
    main()
