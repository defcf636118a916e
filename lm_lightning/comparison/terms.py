"""Equal terms: each config keeps its model and optimiser, and gets the first config's data, batch and devices."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lm_lightning.checkpoint import import_class
from lm_lightning.cli import building, options
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require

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
VALIDATIONS = 8  # in a run with a token budget
TIMED_VAL_EVERY = 50  # steps between validations in a run with a time budget


@dataclass
class Entrant:
    """One of the configs that are compared."""

    name: str
    config: str  # the complete config, as YAML
    settings: dict[str, Any]  # the options that can affect a result, by flag
    trained: bool  # whether it starts from trained weights
    tokenizer: str
    same_tokens: bool  # whether it uses the shared corpus's tokenizer


@dataclass
class Terms:
    entrants: list[Entrant]
    shared: dict[str, Any]  # the settings that all entrants have in common, also those that are added later
    description: str


def set_terms(files: list[str], overlays: list[str], flags: list[str], budget: dict[str, float]) -> Terms:
    """Build every corpus and model once, so that a mistake in any config shows before the first run."""
    names = [Path(file).stem for file in files]
    for name in names:
        require(names.count(name) == 1, f"two configs are called {name}, and a run is named after its file: rename one")
    for name in RESERVED.keys() & (options.flags(flags) | ({"config"} if "-c" in flags else set())):
        raise UserError(f"compare does not take --{name}: {RESERVED[name]}")
    for name, limit in budget.items():
        require(0 < limit < math.inf, f"--{name} must be a number above 0, not {limit:g}")

    parser = options.run_parser("compare", "")
    later = [f"--config={file}" for file in overlays] + flags + _as_flags(budget)
    first = options.parse(parser, [f"--config={files[0]}", *later])
    corpus = building.build_corpus(first)
    corpus.check("fit")
    first.data.init_args.seq_len = corpus.seq_len  # otherwise a trained model would choose its own window
    plan = building.build_plan(first, corpus)
    val_every = TIMED_VAL_EVERY if first.max_seconds else math.ceil(plan.steps / VALIDATIONS)
    common = {name: first[name] for name in SHARED} | {"data": first.data.as_dict(), "val_every": val_every}
    common |= {"keep_checkpoints": 0, "trainer.max_time": None, "trainer.fast_dev_run": False}

    entrants = []
    for name, file in zip(names, files, strict=True):
        try:
            config = options.parse(parser, [f"--config={file}", *_as_flags(common), *later])
            config.data, config.seed_everything, config.run_dir = first.data.clone(), 0, None
            entrants.append(_entrant(name, config, parser, corpus))
        except UserError as error:
            raise UserError(f"{file}: {error}") from error

    equal = ("data.", "max_tokens", "max_seconds", *SHARED)
    shared = {name: value for name, value in _flat(first).items() if name.startswith(equal)}
    shared |= {"the global batch": plan.global_batch}
    shared |= {"the text's version": " ".join(each.version[:12] for each in corpus.collections)}
    length = f"{first.max_seconds:g} seconds" if first.max_seconds else f"{plan.steps * plan.step_tokens:,} tokens"
    description = (
        f"{length} a run, in steps of {plan.global_batch} x {plan.seq_len} tokens. Corpus: {corpus.summary()}. "
        f"Tokenizer: {corpus.tokenizer.name}. These data settings are those of {names[0]}, for every config."
    )
    return Terms(entrants, shared, description)


def _entrant(name: str, config: Namespace, parser: options.Parser, common: Corpus) -> Entrant:
    require(config.get("model"), "it chooses no model; an overlay goes after --with")
    arguments = config.model.as_dict().get("init_args", {})
    trained = bool(arguments.get("init_from") or import_class(config.model.class_path).bundled_tokenizer(arguments))
    if trained:
        config.data.init_args.tokenizer = None
    corpus = building.build_corpus(config)
    building.build_model(config, corpus)
    corpus.summary()  # tokenises a small corpus now, so that its first run does not pay the time and memory
    text = parser.dump(config, skip_unset=False, skip_validation=True)
    same = corpus.tokenizer.fingerprint == common.tokenizer.fingerprint
    return Entrant(name, text, _flat(config), trained, corpus.tokenizer.name, same)


def _as_flags(values: dict[str, Any]) -> list[str]:
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()]


def _flat(config: Namespace) -> dict[str, Any]:
    values = {name.replace(".init_args", ""): value for name, value in config.items() if name != "config"}
    kept = {name: value for name, value in values.items() if not name.startswith(FREE + FREE_DATA)}
    return json.loads(json.dumps(kept, default=str))
