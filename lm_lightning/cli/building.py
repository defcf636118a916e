"""From a parsed config to objects. The corpus comes first, because a model needs the size of its vocabulary."""

import logging
from dataclasses import fields
from typing import Any

import lightning as L
from jsonargparse import ArgumentParser, Namespace

from lm_lightning import storage
from lm_lightning.data import Corpus, state
from lm_lightning.errors import UserError, is_out_of_memory, require
from lm_lightning.models import LanguageModel
from lm_lightning.objectives import Objective
from lm_lightning.step.weights import class_path, import_class, require_same_tokens, require_trusted
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer, load_tokenizer, tokenizer_from_state
from lm_lightning.training import hardware
from lm_lightning.training.run.plan import Plan, RunSettings, make_plan

log = logging.getLogger(__name__)

NOT_ARCHITECTURE = ("optim", "compile", "activation_checkpointing", "init_from", "dropout")


def build(config: Namespace, stage: str = "fit") -> tuple[LanguageModel, Corpus]:
    """The model and the corpus of a fresh run. `stage` is fit, validate or test."""
    corpus = build_corpus(config)
    return ModelBuilder(config).build(corpus, stage), corpus


def build_corpus(config: Namespace) -> Corpus:
    cls, arguments = class_and_arguments(config, "data")
    L.seed_everything(config.seed_everything, verbose=False)
    corpus = cls(**arguments)
    corpus.seed = config.seed_everything
    return corpus


def training_corpus(config: Namespace) -> Corpus:
    """The corpus as `fit` would read it. The model is not built."""
    corpus = build_corpus(config)
    if config.get("model"):
        ModelBuilder(config).share_tokenizer(corpus)
    corpus.check("fit")
    return corpus


def build_objective(config: Namespace) -> Objective:
    cls, arguments = class_and_arguments(config, "objective")
    return cls(**arguments)


def build_settings(config: Namespace) -> RunSettings:
    return RunSettings(**{field.name: config[field.name] for field in fields(RunSettings)})


def build_plan(config: Namespace, corpus: Corpus) -> Plan:
    """The plan of a fresh run. Devices that are given by number need not be on this machine."""
    trainer = config.trainer.as_dict()
    return make_plan(build_settings(config), trainer, corpus, hardware.world_size(trainer))


def trainer_options(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """The trainer's arguments, with its callbacks, loggers and plugins instantiated."""
    config = config.clone()
    config.model = config.data = config.objective = None
    return dict(vars(parser.instantiate(config).trainer))


def class_and_arguments(config: Namespace, key: str) -> tuple[Any, dict[str, Any]]:
    spec = config[key].as_dict() if config.get(key) else {}
    cls = import_class(spec["class_path"]) if spec else None
    require(cls not in (None, Corpus, LanguageModel), f"no {key} was chosen: start with --config configs/gclm.yaml")
    return cls, spec.get("init_args", {}) | spec.get("dict_kwargs", {})


class ModelBuilder:
    """Builds the configured model, with what it takes from its origin.

    The origin is the checkpoint that the run resumes from, else the one that `init_from` names, if any. It supplies
    the tokenizer. With `init_from` it also supplies the model's sizes, which the constructor writes into `config`.
    `resumed` has no weights, because Lightning loads those.
    """

    def __init__(self, config: Namespace, resumed: dict[str, Any] | None = None) -> None:
        self.config = config
        self.cls, self.arguments = class_and_arguments(config, "model")
        self.trusted = self.cls.named_classes(self.arguments)  # taken now, while they are all the user's own words
        self.objective = build_objective(config)
        self.is_resumed = bool(resumed)
        self.init_from = self.arguments.get("init_from")
        self.origin = resumed or (_read_weights(self.init_from) if self.init_from else {})
        self.stored = self.origin.get(storage.KEY, {})  # the origin's description of its model
        if self.init_from:
            self._inherit_architecture()

    def _inherit_architecture(self) -> None:
        """Replace the config's sizes with the origin's. Sizes that were given as flags stay."""
        arguments, saved, flags = self.arguments, self.stored["settings"], self.config.command_line.flags
        if self.is_resumed:  # building a model can change its settings, so take them as the run's config has them
            saved = self.origin[storage.RUN]["config"]["model"].get("init_args", {})
        require(
            self.stored["class_path"] in map(class_path, self.cls.__mro__),
            f"{self.init_from} holds a {self.stored['class_path']}, and the config a {class_path(self.cls)}",
        )
        ours, theirs = arguments.get("lora"), saved.get("lora")
        if ours and theirs and ours["base"] != theirs["base"]:
            problem = f"{self.init_from} stores its base as it was trained: leave out --model.lora.base"
            require("model.lora.base" not in flags, problem)
            self.config.model.init_args["lora"] = arguments["lora"] = ours | {"base": theirs["base"]}

        kept = {*NOT_ARCHITECTURE, *(flag.split(".")[1] for flag in flags if flag.startswith("model."))}
        # Plain weights can be given adapters, and a config can ask to train all the weights of a LoRA run.
        if not theirs or (not ours and "model.lora" in self.config.command_line.nulls):
            kept.add("lora")
        changed = {name: saved[name] for name in arguments if saved.get(name, arguments[name]) != arguments[name]}
        changed = {name: value for name, value in changed.items() if name not in kept}
        require_trusted(self.cls.named_classes(arguments | changed), self.trusted)  # before they enter the config
        for name, value in changed.items():
            self.config.model.init_args[name] = arguments[name] = value
        if changed:
            log.info("From the checkpoint: " + ", ".join(f"{name} {value}"[:40] for name, value in changed.items()))

    def share_tokenizer(self, corpus: Corpus, stage: str = "fit") -> None:
        """Give the corpus the tokenizer of the model's weights, or else the objective's, if there is one."""
        asked, teachers = corpus.tokenizer_name, self.objective.bundled_tokenizer()
        if self.stored.get("tokenizer"):
            own = tokenizer_from_state(self.stored["tokenizer"]), self.stored["settings"].get("seq_len")
        else:
            own = self.cls.bundled_tokenizer(self.arguments)
        if own:
            is_runs_own = self.origin and not self.init_from  # the run made it, from these same options
            require(
                stage != "fit" or is_runs_own or _is_named(own[0], asked),
                f"the tokenizer {asked} does not fit these weights, which use {_whole(own[0]).name}: "
                "pass --data.tokenizer null",
            )
            corpus.adopt(*own)
        elif teachers and _is_named(teachers[0], asked):
            corpus.adopt(*teachers)
        elif teachers:
            require(
                not str(asked).startswith("bpe:"),
                f"--data.tokenizer {asked} would train other tokens than the teacher's ({teachers[0].name}): "
                "pass --data.tokenizer null",
            )
            corpus.adopt(load_tokenizer(str(asked)), teachers[1])
        if teachers and not self.is_resumed:  # a resume compares the teacher itself
            require_same_tokens(corpus.tokenizer, teachers[0])

    def build(self, corpus: Corpus, stage: str = "fit") -> LanguageModel:
        self.share_tokenizer(corpus, stage)
        corpus.check(stage)
        try:
            model = self._construct({"vocab_size": corpus.tokenizer.vocab_size, "seq_len": corpus.seq_len})
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            name = self.cls.__name__
            raise UserError(f"a {name} of these sizes does not fit in this machine's memory: shrink it") from error
        model.tokenizer, model.objective = corpus.tokenizer, self.objective
        origins = [self.origin] if model.has_weights else []
        if texts := [state.trained_text(origin) for origin in origins + self.objective.origins()]:
            corpus.bookmark.inherited = sum(texts[1:], texts[0])
        if stage == "fit":
            model.adapt()
            model.corpus_layout = corpus.layout()
            if self.is_resumed:
                model.require_same_objective(self.stored)
            self.objective.check(model)
            if model.lora and not (self.origin or model.has_weights):
                log.warning("LoRA freezes this model's weights, which are random: pass --model.init_from CKPT.")
        model.check_window(corpus.seq_len)
        model.optim.check_groups(model.parameter_groups())
        return model

    def _construct(self, sizes: dict[str, int]) -> LanguageModel:
        L.seed_everything(self.config.seed_everything, verbose=False)
        if not self.init_from:
            return self.cls(**self.arguments | sizes)
        settings = self.stored["settings"] | self.arguments | sizes
        adapters = None if settings.get("lora") else self.stored["settings"].get("lora")
        if adapters:  # the run trains all the weights, so the origin's adapters are loaded and then folded in
            settings["lora"] = adapters
        # Some of these values come from a file, and `from_stored` does not let them run code.
        model = self.cls.from_stored(settings, self.trusted)
        if "state_dict" in self.origin:
            model.load_weights(self.origin["state_dict"], self.init_from)
        if adapters:
            model.merge_adapters()
        model.init_from = None
        return model


def _whole(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer.base if isinstance(tokenizer, ReducedTokenizer) else tokenizer


def _is_named(tokenizer: Tokenizer, asked: str | None) -> bool:
    """Whether `--data.tokenizer` leaves the choice open, or names this tokenizer or the one it was reduced from."""
    whole = _whole(tokenizer)
    if asked is None or asked == whole.name:
        return True
    return not asked.startswith("bpe:") and load_tokenizer(asked).fingerprint == whole.fingerprint


def _read_weights(path: str) -> dict[str, Any]:
    checkpoint = storage.read_checkpoint(path)
    if (checkpoint[storage.KEY]["tokenizer"] or {}).get("add_bytes") is False:  # only `convert` writes such a one
        from lm_lightning.convert import with_byte_tokens

        return with_byte_tokens(checkpoint)
    return checkpoint
