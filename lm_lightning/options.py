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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"allow_abbrev": False})  # an abbreviation breaks when an option is added

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse is trying out one type of a union
            super().error(message, ex)
        raise UserError(self._shorten(message)) from ex

    def _shorten(self, message: str) -> str:
        if unknown := re.search(
            r"(?:nrecognized arguments: (?:--)?|(?:accept|Option) (?:option )?')([\w.+-]+)", message
        ):
            owner = re.search(r"class_path '([\w.]+)'", message)
            cls = import_class(owner[1]) if owner else None
            if cls in (Corpus, LanguageModel):
                return f"{unknown[1]} must come after the --config that chooses the class it belongs to"
            parser = Parser() if cls else self
            if cls:
                parser.add_class_arguments(cls, "data" if issubclass(cls, Corpus) else "model", fail_untyped=False)
            known = {action.dest.rpartition(".")[2]: action.dest for action in parser._actions}
            guess = difflib.get_close_matches(unknown[1].rpartition(".")[2], known, n=1, cutoff=0.75)
            remedy = f"did you mean --{known[guess[0]]}?" if guess else "see --help"
            return f"{unknown[1]} is not an option{f' of {cls.__name__}' if cls else ''}; {remedy}"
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
    layers = [config_keys(name) for name in files]
    config = parser.parse_args(resolved)

    given = [keys & BUDGETS.keys() for keys in layers]
    given.append({name for name in flags(argv) & BUDGETS.keys() if config[name] != BUDGETS[name]})
    latest = next((names for names in reversed(given) if names), set(BUDGETS))
    for name in BUDGETS.keys() - latest:
        config[name] = BUDGETS[name]
    return config


def config_keys(name: str) -> set[str]:
    """The options that a config file sets, two levels deep."""
    try:
        content = yaml.safe_load(find_config(name).read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())[:200]}") from error
    require(isinstance(content, dict), f"{name} is not a config: it should hold keys such as model, data and trainer")
    sections = {key: inner for key, inner in content.items() if isinstance(inner, dict)}
    content |= {f"{key}.{name}": value for key, inner in sections.items() for name, value in inner.items()}
    return {key for key, value in content.items() if value not in (None, -1)}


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
