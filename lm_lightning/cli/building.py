"""From a parsed config to its corpus and its model, which must agree on a tokenizer."""

import logging
from dataclasses import fields
from typing import Any

import lightning as L
from jsonargparse import Namespace

from lm_lightning import convert, storage
from lm_lightning.checkpoint import import_class
from lm_lightning.data import Corpus
from lm_lightning.errors import require
from lm_lightning.models import LanguageModel
from lm_lightning.models.base import class_path
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer, load_tokenizer, tokenizer_from_state
from lm_lightning.training import hardware
from lm_lightning.training.plan import Plan, make_plan
from lm_lightning.training.settings import RunSettings

log = logging.getLogger(__name__)

NOT_ARCHITECTURE = ("optim", "compile", "activation_checkpointing", "init_from", "dropout")


def _arguments(config: Namespace, key: str) -> tuple[Any, dict[str, Any]]:
    spec = config[key].as_dict() if config.get(key) else {}
    cls = import_class(spec["class_path"]) if spec else None
    require(cls not in (None, Corpus, LanguageModel), f"no {key} was chosen: start with --config configs/gclm.yaml")
    return cls, spec.get("init_args", {}) | spec.get("dict_kwargs", {})


def build_corpus(config: Namespace) -> Corpus:
    cls, arguments = _arguments(config, "data")
    corpus = cls(**arguments)
    corpus.seed = config.seed_everything
    return corpus


def inherit_architecture(config: Namespace, description: dict[str, Any], typed: set[str]) -> None:
    """With `init_from`, the sizes are the checkpoint's, apart from any typed on the command line."""
    cls, arguments = _arguments(config, "model")
    require(
        description["class_path"] == class_path(cls),
        f"{arguments['init_from']} holds a {description['class_path']}, and the config a {class_path(cls)}",
    )
    saved = description["settings"]
    names = [name for name in arguments if name in saved and name not in NOT_ARCHITECTURE]
    changed = {name: saved[name] for name in names if saved[name] != arguments[name] and f"model.{name}" not in typed}
    for name, value in changed.items():
        config.model.init_args[name] = value
    if changed:
        log.info("From the checkpoint: " + ", ".join(f"{name} {value}"[:40] for name, value in changed.items()))


def _origin(config: Namespace) -> dict[str, Any] | None:
    path = config.get("model.init_args.init_from")
    return storage.read_checkpoint(path)[storage.KEY] if path else None


def share_tokenizer(
    config: Namespace, corpus: Corpus, origin: dict[str, Any] | None = None, stage: str = "fit"
) -> None:
    """If the model's weights bring a tokenizer, the corpus takes it."""
    cls, arguments = _arguments(config, "model")
    origin = origin or _origin(config)
    if origin and origin["tokenizer"]:
        tokenizer, context = tokenizer_from_state(origin["tokenizer"]), origin["settings"].get("seq_len")
    elif bundled := cls.bundled_tokenizer(arguments):
        tokenizer, context = bundled
    else:
        return
    if stage == "fit" and (arguments.get("init_from") or not origin):
        _require_same_tokenizer(tokenizer, corpus.tokenizer_name)
    if isinstance(tokenizer, ReducedTokenizer) and not tokenizer.add_bytes:
        log.info(
            "The converted vocabulary gains untrained ids for the bytes that it lacks, so that it can read any text."
        )
        tokenizer = convert.with_bytes(tokenizer)
    corpus.adopt(tokenizer, context)


def build_model(
    config: Namespace, corpus: Corpus, origin: dict[str, Any] | None = None, *, stage: str = "fit"
) -> LanguageModel:
    """The configured model, sized for the corpus.

    `origin` describes the checkpoint that the run goes on from or, with `init_from`, starts from.
    """
    if origin is None and (origin := _origin(config)):
        inherit_architecture(config, origin, typed=set())
    share_tokenizer(config, corpus, origin, stage)
    corpus.check(stage)

    cls, arguments = _arguments(config, "model")
    arguments |= {"vocab_size": corpus.tokenizer.vocab_size, "seq_len": corpus.seq_len}
    L.seed_everything(config.seed_everything, verbose=False)
    if origin and (path := arguments.get("init_from")):
        model = cls.from_settings(origin["settings"] | arguments)  # some values are now a file's, not the user's
        model.init_from = path
        if origin["tokenizer"] and origin["tokenizer"].get("add_bytes") is False:
            model.load_weights(convert.grown(storage.read_checkpoint(path)["state_dict"], model.vocab_size), path)
            model.init_from = None
    else:
        model = cls(**arguments)
    model.tokenizer = corpus.tokenizer
    model.check_window(corpus.seq_len)
    model.optim.check_groups(model.parameter_groups())
    return model


def build_settings(config: Namespace) -> RunSettings:
    return RunSettings(**{field.name: config[field.name] for field in fields(RunSettings)})


def build_plan(config: Namespace, corpus: Corpus) -> Plan:
    """The plan of a fresh run. Devices that are given by number need not be on this machine."""
    trainer = config.trainer.as_dict()
    return make_plan(build_settings(config), trainer, corpus, hardware.world_size(trainer), step=0, tokens=0)


def _require_same_tokenizer(own: Tokenizer, asked: str | None) -> None:
    base = getattr(own, "base", own)  # a reduced vocabulary is asked for by its base's name
    require(
        asked in (None, base.name) or load_tokenizer(asked).fingerprint == base.fingerprint,
        f"the tokenizer {asked} does not fit these weights, which use {base.name}: pass --data.tokenizer null",
    )
