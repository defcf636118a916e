"""The terms of a round: its arms, what differs between them, and what is held equal. Unfair terms are refused."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from jsonargparse import Namespace

from lm_lightning.cli import options, sizing
from lm_lightning.cli.shapes import SizeError
from lm_lightning.comparison.arms import Arm, Entry, build_arm
from lm_lightning.data import Probe
from lm_lightning.data.cache import digest
from lm_lightning.errors import UserError, first_few, require
from lm_lightning.models import LanguageModel
from lm_lightning.training.run.plan import BUDGETS

# Prefixes of the options that only change what a run shows or saves.
COSMETIC: tuple[str, ...] = ("trainer.logger", "trainer.enable_progress_bar", "trainer.log_every_n_steps", "val_every")
COSMETIC += ("save_", "keep_checkpoints", "sample_", "layer_stats")
NAMING = ("data.path", "data.validation_path", "data.validation_sets", "data.sources", "data.tokenizer")
RATES = ("model.optim.lr", "model.optim.muon_lr", "optimizer.lr")
# Prefixes of the flags that are about the text, and so do not go to a probe.
FOR_TEXT = ("--data", "--global_batch_size", "--val_every", "--sample_", "--trainer.limit_val", "--trainer.val_check")
SETS_BUDGET = ("size", *BUDGETS)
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


@dataclass
class Terms:
    label: str  # it names the round's folder, and is empty if there is only one round
    probe: str = ""  # the overlay of a round that --probes adds
    arms: list[Arm] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # why an arm cannot take part
    description: list[str] = field(default_factory=list)  # what is held equal, and what differs

    @property
    def metrics(self) -> list[str]:
        """The arms are ranked by the mean of these."""
        return [f"val/{name}/bpb" for name in self.arms[0].corpus.validation_sets] or ["val/bpb"]


def set_terms(terms: Terms, request: Request, entries: list[Entry], size: str, from_first: list[str]) -> None:
    """Build the arms, and refuse an unfair round. Besides the budget, all take the first arm's `from_first` options."""
    parser, varied = options.run_parser("fit"), set(request.varied)
    taken = [*from_first, *BUDGETS] if varied.isdisjoint(SETS_BUDGET) else from_first
    for entry in entries:
        name, file, flags = entry
        first = terms.arms[0] if terms.arms else None
        try:
            argv = _arguments(request, entry, first, taken, size, terms.probe)
            arm = build_arm(entry, _resolve(parser, argv, request, terms.probe), parser, request.check_model)
        except SizeError as error:
            terms.left_out.append(f"{name} is left out{f' of {terms.label}' if terms.label else ''}: {error}")
            continue
        except UserError as error:
            raise UserError("\n".join([*terms.left_out, f"{name if flags else file}: {error}"])) from error
        kind = type(arm.corpus)
        require(not terms.probe or issubclass(kind, Probe), f"--probe {terms.probe} is a {kind.__name__}, not a Probe")
        is_counted = arm.config["max_tokens"] and "max_tokens" not in from_first
        if first and is_counted and arm.identity["tokenizer"] != first.identity["tokenizer"]:
            arm.read_as_much_as(first)
        terms.arms.append(arm)
    if terms.arms:
        _require_fair(terms.arms, varied, request.tune)
        terms.description = _describe(terms.arms, varied) + _overridden(terms.arms, request.overlays, request.flags)
    if from_first:
        terms.description.append(f"As when this comparison began, all arms take the first's {', '.join(from_first)}.")


def _arguments(request: Request, entry: Entry, first: Arm | None, taken: list[str], size: str, probe: str) -> list[str]:
    """An arm's command line. A config that chooses no corpus starts from the first arm's."""
    _, file, flags = entry
    argv = [f"--config={file}"]
    if first and "data.class_path" not in options.options_in(file):
        argv = _as_flags({"data": first.given.data}) + argv
    val_every = TIMED_VAL_EVERY if "max_seconds" in {*request.budget, *request.varied} else VAL_EVERY
    argv += _as_flags({"val_every": val_every, "keep_checkpoints": 0, "trainer.max_time": None})
    argv += ["--trainer.fast_dev_run=false", *(f"--config={overlay}" for overlay in request.overlays)]
    argv += [flag for flag in flags if flag.startswith("--config=")]  # flags override every overlay
    shared = _as_flags({name: first.given[name] for name in taken} if first else {})
    without = ("--config", *FOR_TEXT) if probe else ("--config",)
    common, own = (options.CommandLine(each).words(without) for each in (request.flags, flags))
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


def _differences(arms: list[Arm], varied: set[str]) -> list[dict[str, Any]]:
    """Each arm's values of the options that differ. An option that only one architecture has goes with its class."""
    settings = [arm.settings for arm in arms]
    has_one_class = len({each["model.class_path"] for each in settings}) == 1
    names = []
    for name in dict.fromkeys(itertools.chain(*settings)):
        values = [each[name] for each in settings if name in each]
        is_missing = len(values) < len(arms) and (has_one_class or not name.startswith("model."))
        is_ignored = name.startswith((*COSMETIC, *BUDGETS)) and name not in varied
        if not is_ignored and (is_missing or any(value != values[0] for value in values)):
            names.append(name)
    return [{name: each[name] for name in names if name in each} for each in settings]


def _require_fair(arms: list[Arm], varied: set[str], tune: bool) -> None:
    for (one, ours), (other, theirs) in itertools.combinations(zip(arms, _differences(arms, varied), strict=True), 2):
        pair = f"{one.name} and {other.name}"
        # A copy of a text, or another name for a tokenizer, is no difference. The identities say what is one.
        differing = {name for name in {*ours, *theirs} - set(NAMING) if ours.get(name) != theirs.get(name)}
        if one.identity == other.identity and one.tokens == other.tokens:
            remedy = "remove one, or the overlay, flag, size or probe that replaces their difference"
            require(differing, f"{pair} are identical once every option is applied: {remedy}")
            is_undone = tune and differing <= set(RATES)
            require(not is_undone, f"{pair} differ only in their rates, which --tune would replace: leave it out")

        sets = one.identity.get("validation_sets")
        remedy = "name the text to rank every arm on, as in --data.validation_sets '{target: PATH}'"
        require(sets == other.identity.get("validation_sets"), f"{pair} have different validation sets: {remedy}")
        if not sets:
            require(_have_one_text(one, other), f"{pair} differ in their text, so val/bpb cannot rank them: {remedy}")
            limits = [arm.settings["trainer.limit_val_batches"] for arm in (one, other)]
            is_same_part = limits[0] == limits[1] and (one.identity, one.plan) == (other.identity, other.plan)
            require(
                is_same_part or set(limits) == {None},
                f"--trainer.limit_val_batches would score {pair} on different text: use --data.val_bytes instead",
            )


def _have_one_text(one: Arm, other: Arm) -> bool:
    def text(arm: Arm) -> list[Any]:
        sources = [(source["revision"], source.get("held_out")) for source in arm.identity["sources"]]
        facts = [sources, arm.identity.get("shares"), arm.identity.get("content")]
        if one.identity["tokenizer"] == other.identity["tokenizer"]:  # a tokenizer's template shapes a conversation
            facts.append(digest(*arm.corpus.held_out_text()))
        return facts

    return one.identity == other.identity or text(one) == text(other)


def _overridden(arms: list[Arm], overlays: list[str], flags: list[str]) -> list[str]:
    """Say where an overlay or a flag replaces a difference between the configs. An overlay may not, for the recipe."""
    configs = [options.options_in(file) for file in {arm.file for arm in arms}]
    setters = {name: f"--with {file}" for file in overlays for name in options.options_in(file)}
    setters |= dict.fromkeys(options.CommandLine(flags).flags, "a flag")
    erased = []
    for name, setter in setters.items():
        section = name.partition(".")[0]
        values = [each.get(name) for each in configs if section != "data" or "data.class_path" in each]
        if any(value != values[0] for value in values) and not name.startswith((*COSMETIC, *BUDGETS)):
            require(
                setter == "a flag" or section not in ("model", "objective", "optimizer", "lr_scheduler"),
                f"{setter} would erase the configs' difference in {name}: take it out, or pass --{name} if you mean to",
            )
            erased.append(name)
    return [f"An overlay or a flag overrides the configs' different {first_few(erased, 20)}."] if erased else []


def _describe(arms: list[Arm], varied: set[str]) -> list[str]:
    first, tokenizers = arms[0], {arm.identity["tokenizer"] for arm in arms}
    is_in_bytes = len(tokenizers) > 1 and len({arm.config["max_tokens"] for arm in arms}) > 1
    amounts = [(arm.tokens or 0) * (arm.bytes_per_token if is_in_bytes else 1) for arm in arms]
    equal = []
    if varied.isdisjoint(SETS_BUDGET):
        if first.tokens:
            unit = f"bytes of text, which are {first.name}'s {first.tokens:,} tokens" if is_in_bytes else "tokens"
            equal.append(f"{amounts[0]:,.0f} {unit}")
        if first.config["max_seconds"]:
            equal.append(f"{'at most ' if first.tokens else ''}{first.config['max_seconds']:g} seconds of training")
    if all(arm.identity == first.identity for arm in arms):
        equal.append("the windows and their order")
    if len({(arm.plan.global_batch, arm.plan.seq_len) for arm in arms}) == 1:
        equal.append(f"steps of {first.plan.global_batch} x {first.plan.seq_len} tokens")
    sets = ", ".join(first.corpus.validation_sets)
    equal.append(f"the text that is ranked on ({sets})" if sets else "the validation text")

    lines = [f"Held equal: {'; '.join(equal)}."]
    if varied.isdisjoint(SETS_BUDGET) and max(amounts) > 1.02 * min(amounts):
        spread = max(amounts) / min(amounts) - 1
        lines.append(f"Whole steps give one arm {spread:.0%} more text than another: raise the budget.")
    lines.append(f"Corpus of {first.name}: {'; '.join(first.corpus.summary().splitlines())}.")
    for arm, own in zip(arms, _differences(arms, varied), strict=True):
        if len(tokenizers) > 1:
            own["data.tokenizer"] = arm.corpus.tokenizer.name  # it may come with the weights
        shown = {name: value if isinstance(value, str) else json.dumps(value) for name, value in own.items()}
        if shown:
            lines.append(f"{arm.name} has {', '.join(f'{name} {value}' for name, value in shown.items())}.")
    return lines
