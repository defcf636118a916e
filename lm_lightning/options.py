"""The options that every `--config` command shares, and the corpus and model that they describe."""

import difflib
import logging
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import lightning as L
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lm_lightning import storage
from lm_lightning.checkpoint import import_class
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.models.base import class_path
from lm_lightning.tokenization import Tokenizer, load_tokenizer, tokenizer_from_state
from lm_lightning.training.settings import RunSettings

log = logging.getLogger(__name__)

BUDGETS = {"trainer.max_steps": -1, "trainer.max_epochs": None, "max_tokens": None, "max_seconds": None}  # name: unset
NOT_ARCHITECTURE = ("optim", "compile", "activation_checkpointing", "init_from", "dropout")


class Parser(LightningArgumentParser):
    """Says what is wrong in a line, where the stock parser prints every option that it has."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse is trying out one type of a union
            super().error(message, ex)
        raise UserError(self._shorten(message)) from ex

    def _shorten(self, message: str) -> str:
        if unknown := re.search(
            r"(?:[Uu]nrecognized arguments: (?:--)?|(?:accept|Option) (?:option )?')([\w.+-]+)", message
        ):
            name = unknown[1]
            if re.match(r"(model|data)\.", name):
                return f"--{name} needs the --config that chooses the {name.split('.')[0]} before it"
            known = [action.dest for action in self._actions]
            guess = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            owner = re.search(r"class_path '([\w.]+)'", message)
            where = f" of {owner[1]}" if owner else ""
            return f"{name} is not an option{where}; " + (f"did you mean --{guess[0]}?" if guess else "see --help")
        lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
        noise = re.compile(r"^(Errors:|Given value type|Subtypes|Expected a <class 'NoneType'>|$)")
        return " ".join(line for line in lines if not noise.match(line))[:400]


def add_run_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the weights and the data order.")
    parser.add_class_arguments(RunSettings)
    parser.add_lightning_class_args(L.Trainer, "trainer")
    parser.set_defaults({"trainer.log_every_n_steps": 10, "trainer.num_sanity_val_steps": 0})
    parser.add_subclass_arguments(LanguageModel, "model", skip={"vocab_size", "seq_len"}, fail_untyped=False)
    parser.add_subclass_arguments(Corpus, "data", fail_untyped=False)


def run_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"lm-lightning {command}", description=description)
    parser.add_argument("-c", "--config", action="config", help="A run config or an overlay; later ones win.")
    add_run_arguments(parser)
    return parser


def find_config(name: str) -> Path:
    """The file, or outside a checkout the packaged copy of `configs/NAME.yaml`."""
    path, package = Path(name), Path(__file__).parent
    copies = [package / path, package.parent / path] if path.parts[:1] == ("configs",) else []
    for candidate in (path, *copies):
        if candidate.is_file():
            return candidate
    raise UserError(f"there is no config file {name}")


def split_flags(argv: list[str]) -> list[str]:
    """`--name=value` as two words."""
    return [word for arg in argv for word in (arg.split("=", 1) if re.match(r"--[\w.+]+=", arg) else [arg])]


def config_files(argv: list[str]) -> list[str]:
    words = split_flags(argv)
    return [name for flag, name in pairwise(words) if flag in ("-c", "--config")]


def flags(argv: list[str]) -> set[str]:
    """The names of the options that were typed."""
    return {word[2:].replace(".init_args", "") for word in split_flags(argv) if word.startswith("--")}


def parse(parser: LightningArgumentParser, argv: list[str]) -> Namespace:
    """Parse, with packaged configs found, and with the budget taken from the last place that gives one."""
    files = {name: find_config(name) for name in config_files(argv)}
    words, resolved = iter(argv), []
    for word in words:
        flag, equals, name = word.partition("=")
        if flag in ("-c", "--config") and (name := name if equals else next(words, "")):
            resolved += [flag, str(files[name])]
        else:
            resolved.append(word)
    config = parser.parse_args(resolved)

    layers = [Namespace(yaml.safe_load(path.read_bytes()) or {}) for path in files.values()]
    given = [{name for name in BUDGETS if _lookup(layer, name) not in (None, -1)} for layer in layers]
    given.append({name for name in flags(argv) & BUDGETS.keys() if config[name] != BUDGETS[name]})
    latest = next((names for names in reversed(given) if names), set(BUDGETS))
    for name in BUDGETS.keys() - latest:
        config[name] = BUDGETS[name]
    return config


def _lookup(layer: Namespace, name: str) -> Any:
    group, _, key = name.rpartition(".")
    section = layer.get(group) if group else layer
    return section.get(key) if section else None


def _arguments(config: Namespace, key: str) -> tuple[Any, dict[str, Any]]:
    require(config.get(key), f"no {key} was chosen: pass a config, such as --config configs/gclm.yaml")
    spec = config[key].as_dict()
    return import_class(spec["class_path"]), spec.get("init_args", {}) | spec.get("dict_kwargs", {})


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


def build_model(
    config: Namespace, corpus: Corpus, origin: dict[str, Any] | None = None, *, stage: str = "fit"
) -> LanguageModel:
    """The configured model, sized for the corpus, which takes the model's tokenizer if the model brings one.

    `origin` describes the checkpoint that the run goes on from or, with `init_from`, starts from.
    """
    cls, arguments = _arguments(config, "model")
    if origin is None and arguments.get("init_from"):
        origin = storage.read_checkpoint(arguments["init_from"])[storage.KEY]
        inherit_architecture(config, origin, flags(sys.argv))
        cls, arguments = _arguments(config, "model")
    if origin and origin["tokenizer"]:
        own = tokenizer_from_state(origin["tokenizer"]), origin["settings"].get("seq_len")
    else:
        own = cls.bundled_tokenizer(arguments)
    if own:
        if stage == "fit" and (arguments.get("init_from") or not origin):
            _require_same_tokenizer(own[0], corpus.tokenizer_name)
        corpus.adopt(*own)
    corpus.check(stage)

    arguments |= {"vocab_size": corpus.tokenizer.vocab_size, "seq_len": corpus.seq_len}
    L.seed_everything(config.seed_everything, verbose=False)
    if origin and arguments.get("init_from"):
        model = cls.from_settings(origin["settings"] | arguments)  # some values are now a file's, not the user's
        model.init_from = arguments["init_from"]
    else:
        model = cls(**arguments)
    model.tokenizer = corpus.tokenizer
    model.check_window(corpus.seq_len)
    model.optim.check_groups(model.parameter_groups())
    return model


def _require_same_tokenizer(own: Tokenizer, asked: str | None) -> None:
    base = getattr(own, "base", own)  # a reduced vocabulary is asked for by its base's name
    require(
        asked in (None, base.name) or load_tokenizer(asked).fingerprint == base.fingerprint,
        f"the tokenizer {asked} does not fit these weights, which use {base.name}: pass --data.tokenizer null",
    )
