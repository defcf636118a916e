"""Equal terms: each config keeps its model and optimiser, and gets the first config's data, batch and devices."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace

from lm_lightning.cli import building, options, sizing
from lm_lightning.cli.shapes import SizeError
from lm_lightning.data import Corpus, Probe, leaks
from lm_lightning.errors import UserError, require
from lm_lightning.optim import OptimSettings
from lm_lightning.step.weights import import_class
from lm_lightning.training.run.plan import ENDLESS

# Options that every config takes from the first one, besides its data.
SHARED: tuple[str, ...] = ("global_batch_size", "trainer.accumulate_grad_batches", "trainer.limit_val_batches")
SHARED += ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision")
# Flags of `fit` that `compare` sets itself, and what to use instead.
RESERVED = {
    "config": "overlays go after --with",
    "run_dir": "the runs go under --output",
    "seed_everything": "--seeds N runs the seeds 0 to N - 1",
} | dict.fromkeys(
    ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.fast_dev_run"),
    "the budget is --max_tokens or --max_seconds",
)
# Prefixes of the options that do not affect a result. The global batch does, and is recorded separately.
FREE = ("trainer.logger", "trainer.callbacks", "trainer.enable_progress_bar", "save_", "keep_checkpoints")
FREE_DATA = tuple(f"data.{name}" for name in Corpus.FREE_ON_RESUME)
# Prefixes of the flags that are about the text, and so do not go to a probe.
FOR_TEXT = ("--data", "--global_batch_size", "--val_every", "--sample_", "--trainer.limit_val", "--trainer.val_check")
VALIDATIONS = 8  # in a run with a token budget
TIMED_VAL_EVERY = 50  # steps between validations in a run with a time budget


@dataclass
class Request:
    """What the command line asks to compare."""

    files: list[str]
    overlays: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # for `fit`
    budget: dict[str, float] = field(default_factory=dict)
    sizes: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)  # overlays
    one_gpu_each: bool = False  # unless the devices are given


@dataclass
class Entrant:
    """One of the configs that are compared."""

    name: str
    config: str  # the complete config, as YAML
    settings: dict[str, Any]  # the options that can affect a result, by flag
    trained: bool  # whether it starts from trained weights
    tokenizer: str
    same_tokens: bool  # whether it uses the shared corpus's tokenizer
    flops: float | None = None  # of one run; unknown under a time budget

    def config_at(self, factor: float) -> str:
        """The config with all of its learning rates multiplied."""
        if factor == 1:
            return self.config
        config = yaml.safe_load(self.config)
        rates, names = _rates(config)
        rates.update({name: rates[name] * factor for name in names})
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    def rates_at(self, factor: float) -> dict[str, float]:
        rates, names = _rates(yaml.safe_load(self.config))
        return {name: rates[name] * factor for name in names}


def _rates(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The part of a config that holds the learning rates in use, and their names."""
    if config.get("optimizer"):
        return config["optimizer"]["init_args"], ["lr"]
    model = config["model"]
    arguments = model["init_args"] if "optim" in model["init_args"] else model.setdefault("dict_kwargs", {})
    optim = arguments["optim"] = arguments.get("optim") or asdict(OptimSettings())
    return optim, ["lr", "muon_lr"] if optim["name"] == "muon" else ["lr"]


@dataclass
class Terms:
    """The terms of one round."""

    entrants: list[Entrant]
    shared: dict[str, Any]  # the settings that all entrants have in common, also those that are added later
    description: str
    label: str = ""  # the size or the probe; it names the round's folder
    probe: str | None = None  # the probe's name, in a round that --probes adds
    length: str = ""  # the budget, in words
    devices: tuple[Any, Any, int] = ("cpu", 1, 1)  # the trainer's accelerator and devices, and the number of ranks
    left_out: list[str] = field(default_factory=list)  # why a config cannot take part
    corpus: str = ""  # the part of the description that is about the data


def all_terms(request: Request) -> list[Terms]:
    """A round for each size and each probe. Every model is built once, so that a mistake shows before the first run."""
    for files in (request.files, request.probes):
        names = [Path(file).stem for file in files]
        for name in names:
            require(
                names.count(name) == 1, f"two configs are called {name}, and a run is named after its file: rename one"
            )
    for name in RESERVED.keys() & options.CommandLine(request.flags).flags:
        raise UserError(f"compare does not take --{name}: {RESERVED[name]}")
    for name, limit in request.budget.items():
        require(0 < limit < math.inf, f"--{name} must be a number above 0, not {limit:g}")

    parser = options.run_parser("fit")
    overlays, flags = [f"--config={file}" for file in request.overlays], request.flags + _as_flags(request.budget)
    sizes = {sizing.label(size): size for size in sorted(map(sizing.parse_size, request.sizes))}
    rounds = [_terms(parser, request, [*overlays, *flags, f"--size={size}"], label) for label, size in sizes.items()]
    rounds = rounds or [_terms(parser, request, overlays + flags, "")]
    require(any(terms.entrants for terms in rounds), "\n".join(why for terms in rounds for why in terms.left_out))
    for file in request.probes:
        name = Path(file).stem
        later = [*overlays, f"--config={file}", *options.CommandLine(request.flags).words(without=FOR_TEXT)]
        rounds.append(_terms(parser, request, later, f"probe-{name}", probe=name))
    return rounds


def _terms(parser: options.Parser, request: Request, later: list[str], label: str, probe: str | None = None) -> Terms:
    """`later` is what follows each config on its command line."""
    first, corpus = _common_config(parser, request, later, probe)
    plan = building.build_plan(first, corpus)
    tokens = plan.steps * plan.step_tokens if plan.steps < ENDLESS else None
    val_every = math.ceil(plan.steps / VALIDATIONS) if tokens else TIMED_VAL_EVERY
    defaults = {"val_every": val_every, "keep_checkpoints": 0, "trainer.max_time": None, "trainer.fast_dev_run": False}

    entrants, left_out = [], []
    for file in request.files:
        name = Path(file).stem
        try:
            argv = [f"--config={file}", *_as_flags({"data": first.data.as_dict()} | defaults), *later]
            config = options.parse_unsized(parser, argv)
            require(config.get("model"), "it chooses no model; an overlay goes after --with")
            for option in (*SHARED, *options.BUDGETS):
                config[option] = first[option]
            config.data, config.seed_everything, config.run_dir = first.data.clone(), 0, None
            if probe:  # only its last score is shown
                config.val_every = None
            if config.size is not None:
                sizing.size_model(config, config.command_line.given_since("size"), corpus)
            entrants.append(_entrant(name, config, parser, corpus, tokens))
        except SizeError as error:
            left_out.append(f"{name} is left out{f' of {label}' if label else ''}: {error}")
        except UserError as error:
            raise UserError(f"{file}: {error}") from error

    equal = ("data.", "max_tokens", "max_seconds", *SHARED)
    shared = {name: value for name, value in _settings(first).items() if name.startswith(equal)}
    shared |= {"the global batch": plan.global_batch}
    identity = corpus.identity()
    shared["the text's version"] = " ".join(source["revision"][:12] for source in identity["sources"])
    shared["the sources' weights"] = json.dumps(identity.get("shares"))
    limits = [f"{tokens:,} tokens"] if tokens else []
    length = " or ".join(limits + ([f"{first.max_seconds:g} seconds"] if first.max_seconds else []))
    about_corpus = f"Corpus: {'; '.join(corpus.summary().splitlines())}."
    if not probe:
        about_corpus += f" Tokenizer: {corpus.tokenizer.name}."
        about_corpus += f" These data settings are those of {Path(request.files[0]).stem}, for every config."
    description = f"{length} a run, in steps of {plan.global_batch} x {plan.seq_len} tokens. {about_corpus}"
    if first.size is not None:
        description = f"Size {sizing.label(first.size)}: {description}"
    devices = (first.trainer.accelerator, first.trainer.devices, plan.world_size)
    return Terms(entrants, shared, description, label, probe, length, devices, left_out, about_corpus)


def _common_config(
    parser: options.Parser, request: Request, later: list[str], probe: str | None
) -> tuple[Namespace, Corpus]:
    """The first config, with the data, batch, budget and devices of the round, and its corpus."""
    argv = [f"--config={request.files[0]}", *later]
    first = options.parse_unsized(parser, argv)
    require(request.budget or first.size or probe, "give a budget: --max_tokens, --max_seconds, or --size")
    has_gpus = first.trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count() > 1
    if request.one_gpu_each and has_gpus and first.trainer.devices == "auto":
        first.trainer.devices = 1
    corpus = building.build_corpus(first)
    corpus.check("fit")
    require(not probe or isinstance(corpus, Probe), f"--probe {probe} chooses a {type(corpus).__name__}, not a Probe")
    first.data.init_args.seq_len = corpus.seq_len  # otherwise a trained model would choose its own window
    if first.size is not None:
        sizing.size_training(first, first.command_line.given_since("size"), corpus.seq_len)
        corpus.batch_size = first.data.init_args.batch_size
    if probe:  # a probe has its own budget, which the comparison's can only shorten
        for name, limit in request.budget.items():
            first[name] = min(limit, first[name] or limit)
    return first, corpus


def _entrant(name: str, config: Namespace, parser: options.Parser, common: Corpus, tokens: int | None) -> Entrant:
    config.size = None  # the options that it set are in the config now
    arguments = config.model.as_dict().get("init_args", {})
    trained = bool(arguments.get("init_from") or import_class(config.model.class_path).bundled_tokenizer(arguments))
    if trained:
        config.data.init_args.tokenizer = None
    model, corpus = building.build(config)
    leaks.check_held_out(corpus, "validation", corpus.trained_text, allow=config.allow_trained_text)
    corpus.summary()  # tokenises a small corpus now, so that its first run does not pay the time and memory
    text = parser.dump(config, skip_unset=False, skip_validation=True)
    same = corpus.tokenizer.fingerprint == common.tokenizer.fingerprint
    flops = tokens and tokens * model.flops_per_token(corpus.seq_len)
    return Entrant(name, text, _settings(config), trained, corpus.tokenizer.name, same, flops)


def _as_flags(values: dict[str, Any]) -> list[str]:
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()]


def _settings(config: Namespace) -> dict[str, Any]:
    """The options that can affect a result. An option that is a dict stays whole, so that a new key shows."""
    values = {name.replace(".init_args", ""): value for name, value in config.items()}
    left_out = (*FREE, *FREE_DATA, "config", "command_line")
    kept = {name: value for name, value in values.items() if not name.startswith(left_out)}
    return json.loads(json.dumps(kept, default=str))
