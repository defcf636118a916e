"""`compare`: train configs, or values of an option, on equal terms, and report."""

import argparse
import logging
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from lm_lightning.errors import UserError, import_extra, require, require_positive

log = logging.getLogger(__name__)

PROBES = [f"configs/data/{name}.yaml" for name in ("recall", "copy", "state")]
# Flags of `fit` that `compare` sets itself, and what to use instead. Only those in OURS cannot be varied either.
OURS = {"run_dir": "the runs go under --output", "seed_everything": "--seeds N gives every arm N seeds"}
RESERVED = OURS | {"config": "overlays go after --with"}
RESERVED |= dict.fromkeys(
    ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.fast_dev_run"),
    "the budget is --max_tokens or --max_seconds",
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lm-lightning compare",
        description="Train several arms on equal terms, and say which differences are more than noise.",
        epilog="Any other flag of fit, such as --data.path FILE or --trainer.precision 32-true, goes to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="run configs; each is an arm")
    purpose = "an option of fit, and a value for each arm. Several --vary give a grid"
    parser.add_argument("--vary", nargs="+", action="append", default=[], metavar=("KEY", "VALUE"), help=purpose)
    parser.add_argument("--with", dest="overlays", nargs="+", action="extend", default=[], metavar="OVERLAY")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--max_tokens", "--tokens", type=float, metavar="N", help="training tokens for each run")
    budget.add_argument("--max_seconds", "--seconds", type=float, metavar="N", help="seconds of training for each run")
    purpose = "non-embedding parameters, such as 100k; they set the budget too. Several sizes give scaling curves"
    parser.add_argument("--size", dest="sizes", nargs="+", action="extend", default=[], metavar="N", help=purpose)
    parser.add_argument("--tune", action="store_true", help="search for each arm's learning rate first")
    parser.add_argument("--probes", action="store_true", help="also train on recall, copying and state tracking")
    parser.add_argument("--probe", action="append", default=[], metavar="OVERLAY", help="also train on this probe")
    parser.add_argument("--mixtures", type=int, metavar="N", help="search the sources' weights, with N drawn mixtures")
    purpose = "the most times that a proposed mixture may repeat a source (default: 4)"
    parser.add_argument("--max_passes", type=float, default=4, metavar="N", help=purpose)
    parser.add_argument("--dry_run", action="store_true", help="show the plan and its cost, and stop")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each arm (default: 3)")
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for the runs and the reports")
    own, passed = _split(argv, set(parser._option_string_actions))
    args = parser.parse_args(own)
    require_positive(**{"--seeds": args.seeds, "--mixtures": args.mixtures})
    for library in ("pandas", "matplotlib"):
        import_extra(library, "compare")

    from lm_lightning.cli.options import CommandLine
    from lm_lightning.comparison.session import Comparison
    from lm_lightning.comparison.terms import Request

    limit = {name: value for name in ("max_tokens", "max_seconds") if (value := getattr(args, name)) is not None}
    probes = list(dict.fromkeys((PROBES if args.probes else []) + args.probe))
    for name, value in limit.items():
        require(0 < value < math.inf, f"--{name} must be a number above 0, not {value:g}")
    for files in (args.configs, probes):
        names = [Path(file).stem for file in files]
        for name in names:
            require(names.count(name) == 1, f"two configs are called {name}, and runs go by that name: rename one")
    flags = {*CommandLine(passed).flags, *limit, *(["size"] if args.sizes else [])}
    for name in RESERVED.keys() & flags:
        raise UserError(f"compare does not take --{name}: {RESERVED[name]}")
    varied = _varied(args.vary, flags)
    request = Request(args.configs, varied, args.overlays, passed, limit, args.sizes, probes, args.tune, _leak_check())
    with ExitStack() as cleanup:
        comparison = Comparison(request, args.output, args.seeds, args.dry_run, cleanup)
        if not args.mixtures:
            return comparison.run()
        has_more = len(args.configs) > 1 or len(args.sizes) > 1 or varied or probes or args.tune
        require(not has_more, "--mixtures takes one config at one size, and no --vary, --tune or --probes")
        import_module("lm_lightning.comparison.mixtures").search(comparison, args.mixtures, args.max_passes)


def _varied(groups: list[list[str]], flags: set[str]) -> dict[str, list[str]]:
    varied: dict[str, list[str]] = {}
    for key, *values in groups:
        key = key.replace(".init_args", "")
        require(values, f"--vary {key} needs values, as in --vary model.optim.weight_decay 0 0.1")
        require(key not in varied, f"--vary {key} is given twice: list all of its values after one")
        require(key not in OURS, f"{key} cannot be varied: {OURS.get(key)}")
        require(key not in flags, f"--{key} gives every arm one value, which --vary {key} contradicts: leave one out")
        varied[key] = values
    return varied


def _leak_check() -> Callable[..., None]:
    try:
        return import_module("lm_lightning.checks").require_causal
    except ModuleNotFoundError:
        log.warning(
            "lm_lightning/checks has been removed from this copy, so a model that reads later tokens could win."
        )
        return lambda model: None


def _split(argv: list[str], known: set[str]) -> tuple[list[str], list[str]]:
    """Separate our arguments from the flags for `fit`. argparse would mistake the flags' values for configs."""
    own, passed, words = [], [], iter(argv)
    for word in words:
        if word.partition("=")[0] in known or not re.match(r"--\w|-c$", word):
            own.append(word)
        else:
            passed += [word] if "=" in word else [word, next(words, "")]
    return own, passed
