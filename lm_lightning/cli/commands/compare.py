"""`compare`: train several configs on equal terms, and report."""

import argparse
import re
from pathlib import Path

PROBES = [f"configs/data/{name}.yaml" for name in ("recall", "copy", "state")]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lm-lightning compare",
        description="Train several configs on the same windows, and say which differences are more than noise.",
        epilog="Any other flag of fit, such as --data.path FILE or --trainer.precision 32-true, goes to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="run configs; all use the data of the first")
    parser.add_argument("--with", dest="overlays", nargs="+", action="extend", default=[], metavar="OVERLAY")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--max_tokens", "--tokens", type=float, metavar="N", help="training tokens for each run")
    budget.add_argument("--max_seconds", "--seconds", type=float, metavar="N", help="seconds of training for each run")
    purpose = "non-embedding parameters, such as 100k; they set the budget too. Several sizes give scaling curves"
    parser.add_argument("--size", dest="sizes", nargs="+", action="extend", default=[], metavar="N", help=purpose)
    parser.add_argument("--tune", action="store_true", help="search for each config's learning rate first")
    parser.add_argument("--probes", action="store_true", help="also train on recall, copying and state tracking")
    parser.add_argument("--probe", action="append", default=[], metavar="OVERLAY", help="also train on this probe")
    parser.add_argument("--dry_run", action="store_true", help="show the plan and its cost, and stop")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each config (default: 3)")
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for the runs and the reports")
    own, passed = _split(argv, set(parser._option_string_actions))
    args = parser.parse_args(own)

    from lm_lightning.comparison.session import Comparison
    from lm_lightning.comparison.terms import Request

    limit = {name: value for name in ("max_tokens", "max_seconds") if (value := getattr(args, name)) is not None}
    probes = list(dict.fromkeys((PROBES if args.probes else []) + args.probe))
    many_runs = bool(args.tune or args.sizes or probes)
    request = Request(args.configs, args.overlays, passed, limit, args.sizes, probes, one_gpu_each=many_runs)
    Comparison(request, args.output, args.seeds, args.tune, args.dry_run).run()


def _split(argv: list[str], known: set[str]) -> tuple[list[str], list[str]]:
    """Separate our arguments from the flags for `fit`. argparse would mistake the flags' values for configs."""
    own, passed, words = [], [], iter(argv)
    for word in words:
        if word.partition("=")[0] in known or not re.match(r"--\w|-c$", word):
            own.append(word)
        else:
            passed += [word] if "=" in word else [word, next(words, "")]
    return own, passed
