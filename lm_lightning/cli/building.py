"""Turn a parsed config into objects. `build_run` is the one place where a config becomes a run."""

import logging
from dataclasses import fields
from types import MethodType
from typing import Any

import lightning as L
import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch.cli import ReduceLROnPlateau, instantiate_class

from lm_lightning import convert, storage
from lm_lightning.checkpoint import import_class
from lm_lightning.data import Corpus, leaks, state
from lm_lightning.errors import UserError, is_out_of_memory, require
from lm_lightning.models import LanguageModel
from lm_lightning.models.base import PRECISION_WARNINGS
from lm_lightning.objectives import Objective
from lm_lightning.step.weights import class_path
from lm_lightning.tokenization import Tokenizer, load_tokenizer, tokenizer_from_state
from lm_lightning.training import hardware
from lm_lightning.training.evaluate import MarkScores
from lm_lightning.training.fit import Run, training_trainer
from lm_lightning.training.run.changes import require_same_run
from lm_lightning.training.run.folder import RunFolder
from lm_lightning.training.run.plan import Plan, make_plan
from lm_lightning.training.run.resume import find_start
from lm_lightning.training.run.settings import RunSettings
from lm_lightning.training.sharded import Sharded

log = logging.getLogger(__name__)

NOT_ARCHITECTURE = ("optim", "compile", "activation_checkpointing", "init_from", "dropout")


def build_run(
    parser: ArgumentParser, config: Namespace, folder: RunFolder, typed: set[str], *, allow_trained_text: bool = False
) -> Run:
    """Build the trainer, find the checkpoint to resume from, then build the corpus, the model and the plan.

    `typed` names the options that were given as flags. Nothing is written until all of them have been checked.
    """
    settings = build_settings(config)
    corpus = build_corpus(config)
    options = trainer_options(parser, config)
    trainer = training_trainer(options, folder)
    if trainer.is_global_zero and folder.path.exists():
        folder.lock()

    start = find_start(folder, config.ckpt_path)
    require(start or trainer.precision != "16-true", PRECISION_WARNINGS["16-true"])
    origin = {storage.KEY: start.description} if start else _read_init_from(config)
    if origin:
        _inherit_architecture(config, origin[storage.KEY], typed)
    plain = yaml.safe_load(parser.dump(config, skip_unset=False, skip_validation=True))
    del plain["ckpt_path"]  # in config.yaml, it would override a --ckpt_path given before that file
    plain["size"] = None  # the options that it set are stored instead, so the run does not depend on the rule
    if start:
        require_same_run(start, plain, class_and_arguments(config, "model")[0], type(corpus))
        corpus.pin(start.others[type(corpus).__qualname__])

    model = _build_model(config, corpus, origin, "fit")
    if start:
        corpus.load_state_dict(start.others[type(corpus).__qualname__])  # refuses a changed text
        corpus.inherited = state.trained_text(start.others)
    if trainer.limit_val_batches:  # a run that has started is not stopped, but its scores are marked
        share = leaks.check_held_out(corpus, "validation", corpus.trained_text, allow=allow_trained_text or bool(start))
        trainer.callbacks.append(MarkScores(share))  # type: ignore[attr-defined]
    require(
        not (isinstance(trainer.strategy, Sharded) and model.optim.name == "adamw8bit"),
        "8-bit AdamW cannot be sharded: use configs/trainer/ddp.yaml, or another --model.optim.name",
    )
    if plain.get("optimizer") or plain.get("lr_scheduler"):
        _replace_optimizer(model, plain.get("optimizer"), plain.get("lr_scheduler"))
    done = (start.step, start.run["spent"]["tokens"]) if start else (0, 0)
    plan = make_plan(settings, options, corpus, trainer.world_size, *done)
    return Run(trainer, model, corpus, folder, settings, plan, plain, start)


def add_trained_text_option(parser: ArgumentParser) -> None:
    purpose = "Score text that the weights are trained on, and mark the score, instead of refusing."
    parser.add_argument("--allow_trained_text", type=bool, default=False, help=purpose)


def trainer_options(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    """The trainer's arguments, with its callbacks, loggers and plugins instantiated."""
    config = config.clone()
    config.model = config.data = config.objective = None
    return dict(vars(parser.instantiate(config).trainer))


def build_settings(config: Namespace) -> RunSettings:
    return RunSettings(**{field.name: config[field.name] for field in fields(RunSettings)})


def build_plan(config: Namespace, corpus: Corpus) -> Plan:
    """The plan of a fresh run. Devices that are given by number need not be on this machine."""
    trainer = config.trainer.as_dict()
    return make_plan(build_settings(config), trainer, corpus, hardware.world_size(trainer))


def build_corpus(config: Namespace) -> Corpus:
    cls, arguments = class_and_arguments(config, "data")
    corpus = cls(**arguments)
    corpus.seed = config.seed_everything
    return corpus


def build_objective(config: Namespace) -> Objective:
    cls, arguments = class_and_arguments(config, "objective")
    return cls(**arguments)


def build_model(config: Namespace, corpus: Corpus, *, stage: str = "fit") -> LanguageModel:
    """The configured model of a fresh run, sized for the corpus."""
    if origin := _read_init_from(config):
        _inherit_architecture(config, origin[storage.KEY], typed=set())
    return _build_model(config, corpus, origin, stage)


def _build_model(config: Namespace, corpus: Corpus, origin: dict[str, Any] | None, stage: str) -> LanguageModel:
    """`origin` is the checkpoint that `init_from` names or, without its weights, the one that the run resumes from."""
    objective = build_objective(config)
    share_tokenizer(config, corpus, origin, stage)
    corpus.check(stage)
    cls, arguments = class_and_arguments(config, "model")
    arguments |= {"vocab_size": corpus.tokenizer.vocab_size, "seq_len": corpus.seq_len}
    L.seed_everything(config.seed_everything, verbose=False)
    try:
        if origin and (path := arguments.get("init_from")):
            # Some of these values come from a file, and `from_settings` does not let them run code.
            model = cls.from_settings(origin[storage.KEY]["settings"] | arguments)
            if "state_dict" in origin:
                model.load_weights(origin["state_dict"], path)
            model.init_from = None
        else:
            model = cls(**arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"a {cls.__name__} of these sizes does not fit in this machine's memory: shrink it") from error
    model.tokenizer, model.objective = corpus.tokenizer, objective
    if model.has_weights:
        corpus.inherited = state.trained_text(origin or {})
    if stage == "fit":
        model.adapt()
        if model.lora and not (origin or model.has_weights):
            log.warning("LoRA freezes this model's weights, which are random: pass --model.init_from CKPT.")
    model.check_window(corpus.seq_len)
    model.optim.check_groups(model.parameter_groups())
    return model


def share_tokenizer(
    config: Namespace, corpus: Corpus, origin: dict[str, Any] | None = None, stage: str = "fit"
) -> None:
    """If the model's weights come with a tokenizer, give it to the corpus."""
    cls, arguments = class_and_arguments(config, "model")
    origin = origin or _read_init_from(config)
    if origin and (saved := origin[storage.KEY])["tokenizer"]:
        tokenizer, context = tokenizer_from_state(saved["tokenizer"]), saved["settings"].get("seq_len")
    elif bundled := cls.bundled_tokenizer(arguments):
        tokenizer, context = bundled
    else:
        return
    if stage == "fit" and (arguments.get("init_from") or not origin):
        _require_same_tokenizer(tokenizer, corpus.tokenizer_name)
    corpus.adopt(tokenizer, context)


def _require_same_tokenizer(own: Tokenizer, asked: str | None) -> None:
    base = getattr(own, "base", own)  # a reduced vocabulary goes by the name of the tokenizer that it reduces
    require(
        asked in (None, base.name) or load_tokenizer(asked).fingerprint == base.fingerprint,
        f"the tokenizer {asked} does not fit these weights, which use {base.name}: pass --data.tokenizer null",
    )


def class_and_arguments(config: Namespace, key: str) -> tuple[Any, dict[str, Any]]:
    spec = config[key].as_dict() if config.get(key) else {}
    cls = import_class(spec["class_path"]) if spec else None
    require(cls not in (None, Corpus, LanguageModel), f"no {key} was chosen: start with --config configs/gclm.yaml")
    return cls, spec.get("init_args", {}) | spec.get("dict_kwargs", {})


def _read_init_from(config: Namespace) -> dict[str, Any] | None:
    path = config.get("model.init_args.init_from")
    return convert.with_byte_tokens(storage.read_checkpoint(path)) if path else None


def _inherit_architecture(config: Namespace, description: dict[str, Any], typed: set[str]) -> None:
    """With `init_from`, replace the config's sizes with the checkpoint's. Sizes that were given as flags stay."""
    cls, arguments = class_and_arguments(config, "model")
    if not arguments.get("init_from"):
        return
    require(
        description["class_path"] in map(class_path, cls.__mro__),
        f"{arguments['init_from']} holds a {description['class_path']}, and the config a {class_path(cls)}",
    )
    cls.trust(arguments)
    saved = description["settings"]
    if saved.get("lora") and "model.lora.base" in typed and arguments["lora"]["base"] != saved["lora"]["base"]:
        raise UserError(f"{arguments['init_from']} stores its base as it was trained: leave out --model.lora.base")
    names = [name for name in arguments if name in saved and name not in NOT_ARCHITECTURE]
    names = [name for name in names if name != "lora" or saved[name]]  # plain weights can be given adapters
    typed = {".".join(flag.split(".")[:2]) for flag in typed}
    changed = {name: saved[name] for name in names if saved[name] != arguments[name] and f"model.{name}" not in typed}
    for name, value in changed.items():
        config.model.init_args[name] = value
    if changed:
        log.info("From the checkpoint: " + ", ".join(f"{name} {value}"[:40] for name, value in changed.items()))


def _replace_optimizer(model: LanguageModel, optimizer: Any, scheduler: Any) -> None:
    """Apply LightningCLI's `--optimizer` and `--lr_scheduler`. With no epochs to count, the scheduler counts steps."""
    replaced = "optimiser and schedule" if optimizer else "schedule"
    log.info(f"--{'optimizer' if optimizer else 'lr_scheduler'} replaces the {replaced} of --model.optim.")

    def configure_optimizers(self: Any) -> Any:
        try:
            built = instantiate_class(self.parameters(), optimizer) if optimizer else self.build_optimizer()
            if not scheduler:
                return built
            config = {"scheduler": instantiate_class(built, scheduler), "interval": "step"}
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"--optimizer or --lr_scheduler cannot be built: {error}") from error
        if isinstance(config["scheduler"], torch.optim.lr_scheduler.ReduceLROnPlateau):  # it steps at each validation
            monitor = config["scheduler"].monitor if isinstance(config["scheduler"], ReduceLROnPlateau) else "val/loss"
            config |= {"monitor": monitor, "frequency": self.trainer.val_check_interval}
        return {"optimizer": built, "lr_scheduler": config}

    model.configure_optimizers = MethodType(configure_optimizers, model)  # type: ignore[method-assign]
