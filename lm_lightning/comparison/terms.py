"""The terms of a round: its arms, with the budget that they share."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace

from lm_lightning.cli import options, sizing
from lm_lightning.cli.shapes import SizeError
from lm_lightning.comparison import fairness
from lm_lightning.comparison.arms import Arm, Entry, build_arm
from lm_lightning.data import Probe
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.training.run.plan import BUDGETS

# Flags of `fit` that `compare` sets itself, and what to use instead. The first two cannot be varied either.
OURS = {"run_dir": "the runs go under --output", "seed_everything": "--seeds N gives every arm N seeds"}
RESERVED = OURS | {"config": "overlays go after --with"}
RESERVED |= dict.fromkeys(
    ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.fast_dev_run"),
    "the budget is --max_tokens or --max_seconds",
)
# Prefixes of the flags that are about the text, and so do not go to a probe.
FOR_TEXT = ("--data", "--global_batch_size", "--val_every", "--sample_", "--trainer.limit_val", "--trainer.val_check")
VAL_EVERY, TIMED_VAL_EVERY = 0.125, 50  # a share of the run, or steps under a budget in seconds


@dataclass
class Request:
    """What the command line asks to compare."""

    files: list[str]
    varied: dict[str, list[str]]
    overlays: list[str]
    flags: list[str]  # for `fit`
    budget: dict[str, float]
    sizes: list[str]
    probes: list[str]  # overlays
    tune: bool
    check_model: Callable[[LanguageModel], None]  # refuses a model that reads later tokens

    def __post_init__(self) -> None:
        for files in (self.files, self.probes):
            names = [Path(file).stem for file in files]
            for name in names:
                require(names.count(name) == 1, f"two configs are called {name}, and runs are named so: rename one")
        flags = {*options.CommandLine(self.flags).flags, *self.budget, *(["size"] if self.sizes else [])}
        for name in (RESERVED.keys() & flags) | (OURS.keys() & self.varied):
            raise UserError(f"compare does not take --{name}: {RESERVED[name]}")
        for name in flags & self.varied.keys():
            raise UserError(f"--{name} gives every arm the same value, which --vary {name} contradicts: leave one out")
        for name, limit in self.budget.items():
            require(0 < limit < math.inf, f"--{name} must be a number above 0, not {limit:g}")

    @property
    def varies_budget(self) -> bool:
        return not self.varied.keys().isdisjoint({"size", *BUDGETS})


@dataclass
class Terms:
    label: str  # it names the round's folder, and is empty if there is only one round
    probe: str = ""  # the overlay of a round that --probes adds
    arms: list[Arm] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # why an arm cannot take part
    description: list[str] = field(default_factory=list)  # what is held equal, and what differs

    @property
    def sets(self) -> list[str]:
        return list(self.arms[0].corpus.validation_sets) if self.arms else []

    @property
    def metrics(self) -> list[str]:
        """The arms are ranked by the mean of these."""
        return [f"val/{name}/bpb" for name in self.sets] or ["val/bpb"]


def set_terms(terms: Terms, request: Request, entries: list[Entry], size: str, from_first: list[str]) -> Terms:
    """Build the arms, and refuse an unfair round. Besides the budget, all take the first arm's `from_first` options."""
    parser, names = options.run_parser("fit"), from_first if request.varies_budget else [*from_first, *BUDGETS]
    for entry in entries:
        first = terms.arms[0] if terms.arms else None
        try:
            argv = _arguments(request, entry, first, names, size, terms.probe)
            arm = build_arm(entry, _resolve(parser, argv, request, terms.probe), parser, request.check_model)
        except SizeError as error:
            where = f" of {terms.label}" if terms.label else ""
            terms.left_out.append(f"{entry.name} is left out{where}: {error}")
            continue
        except UserError as error:
            raise UserError(f"{entry.name if entry.flags else entry.file}: {error}") from error
        kind = type(arm.corpus)
        require(not terms.probe or issubclass(kind, Probe), f"--probe {terms.probe} is a {kind.__name__}, not a Probe")
        is_counted = arm.config["max_tokens"] and "max_tokens" not in from_first
        if first and is_counted and arm.identity["tokenizer"] != first.identity["tokenizer"]:
            arm.read_as_much_as(first)
        terms.arms.append(arm)
    if terms.arms:
        fairness.require_fair(terms.arms, set(request.varied), request.tune)
        terms.description = fairness.describe(terms.arms, set(request.varied))
        terms.description += fairness.overridden(terms.arms, request.overlays, request.flags)
    if from_first:
        terms.description.append(f"As when this comparison began, all arms take the first's {', '.join(from_first)}.")
    return terms


def _arguments(request: Request, entry: Entry, first: Arm | None, taken: list[str], size: str, probe: str) -> list[str]:
    """An arm's command line. A config that chooses no corpus starts from the first arm's."""
    argv = [f"--config={entry.file}"]
    if first and "data.class_path" not in options.options_in(entry.file):
        argv = _as_flags({"data": first.given.data}) + argv
    val_every = TIMED_VAL_EVERY if "max_seconds" in {*request.budget, *request.varied} else VAL_EVERY
    argv += _as_flags({"val_every": val_every, "keep_checkpoints": 0, "trainer.max_time": None})
    argv += ["--trainer.fast_dev_run=false", *(f"--config={file}" for file in request.overlays)]
    argv += [flag for flag in entry.flags if flag.startswith("--config=")]  # flags override every overlay
    shared = _as_flags({name: first.given[name] for name in taken} if first else {})
    without = ("--config", *FOR_TEXT) if probe else ("--config",)
    common, own = (options.CommandLine(flags).words(without) for flags in (request.flags, entry.flags))
    if probe:  # only its last score is shown
        return [*argv, f"--config={probe}", *common, *shared, *own, "--val_every=null"]
    return [*argv, *common, *_as_flags(request.budget | ({"size": size} if size else {})), *shared, *own]


def _resolve(parser: options.Parser, argv: list[str], request: Request, probe: str) -> Namespace:
    config = options.parse_unsized(parser, argv)
    require(config.get("model"), "it chooses no model; an overlay goes after --with")
    has_budget = config.size or probe or not config.command_line.flags.keys().isdisjoint(BUDGETS)
    require(has_budget, "give a budget: --max_tokens, --max_seconds, or --size")
    has_gpus = config.trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count() > 1
    has_many_runs = request.tune or request.sizes or request.probes or request.varied
    if has_many_runs and has_gpus and config.trainer.devices == "auto":
        config.trainer.devices = 1
    config.seed_everything, config.run_dir = 0, None
    if config.size is not None:
        sizing.apply_size(config, config.command_line.given_since("size"))
        config.size = None  # the options that it set are in the config now
    if probe:  # a probe has its own budget, which the comparison's can only shorten
        for name, limit in request.budget.items():
            config[name] = min(limit, config[name] or limit)
    return config


def _as_flags(values: dict[str, Any]) -> list[str]:
    plain = {name: value.as_dict() if isinstance(value, Namespace) else value for name, value in values.items()}
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in plain.items()]
