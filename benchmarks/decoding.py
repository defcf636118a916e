"""Decoding 512 tokens with the cache against recomputing the prefix, and the cost of an early and of a late token."""

from dataclasses import replace
from statistics import median

from benchmarks.contenders import QUICK, REFERENCE
from benchmarks.runner import finished, measure, parse, print_header, print_row, spread


def main(argv: list[str] | None = None) -> None:
    options = parse(argv, __doc__, REFERENCE)
    tokens = 16 if options.quick else 512
    print(f"{tokens} tokens. Early and late are the medians of the first and of the last {tokens // 8}.")
    print_header("Work", "Cached, s", "Recomputed, s", "Times as fast", "Early, ms", "Late, ms", "Late / early")
    for name in options.names:
        work = replace((QUICK if options.quick else REFERENCE)[name], batch=1, time=tokens)
        (result,) = finished(measure(options, "decoding", [{"work": work}]))
        cached, recomputed = [sum(run) for run in result["cached"]], sum(result["recomputed"])
        ends = slice(tokens // 8), slice(-tokens // 8, None)
        early, late = (1e3 * median(seconds for run in result["cached"] for seconds in run[end]) for end in ends)
        figures = recomputed, recomputed / median(cached), early, late, late / early
        print_row(work, spread(cached), *(f"{figure:.3g}" for figure in figures))
    if "gpt" in options.names:
        work = replace((QUICK if options.quick else REFERENCE)["gpt"], batch=1, time=tokens + 1)
        jobs = [{"work": work, "contender": contender} for contender in ("ours", "transformers Llama")]
        ours, theirs = (result["seconds"] for result in finished(measure(options, "generation", jobs)))
        print_header("Work", "Ours, s", "transformers' generate, s", "Times as fast")
        print_row(work, spread(ours), spread(theirs), f"{median(theirs) / median(ours):.2f}")


if __name__ == "__main__":
    main()
