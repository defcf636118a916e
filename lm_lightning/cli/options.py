"""The options that every `--config` command shares."""

import difflib
import json
import re
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import lightning as L
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lm_lightning.checkpoint import import_class
from lm_lightning.cli import sizing
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.objectives import Objective
from lm_lightning.training.run.settings import BUDGETS, RunSettings


class Parser(LightningArgumentParser):
    """Reports a mistake in one line. The stock parser prints every option that it has."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False  # an abbreviation breaks when an option is added
        super().__init__(*args, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """Read a config whatever the locale. A run's own config.yaml stands for its folder, wherever that is now."""
        path = Path(path)
        text = config_text(path)
        with chdir(path.parent):  # a config may name another one beside it
            config = self.parse_string(text, path.name, *args, **kwargs)
        if path.name == "config.yaml" and (path.parent / "run.json").exists() and "run_dir" in config:
            config.run_dir = str(path.parent)
        return config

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
                key = "data" if issubclass(cls, Corpus) else "objective" if issubclass(cls, Objective) else "model"
                parser.add_class_arguments(cls, key, fail_untyped=False)
            known = {action.dest.rpartition(".")[2]: action.dest for action in parser._actions}
            guess = difflib.get_close_matches(unknown[1].rpartition(".")[2], known, n=1, cutoff=0.75)
            remedy = f"did you mean --{known[guess[0]]}?" if guess else "see --help"
            return f"{unknown[1]} is not an option{f' of {cls.__name__}' if cls else ''}; {remedy}"
        expected = re.findall(
            r"Expected an? (?:<class '|typing\.(?:Literal)?)?(.+?)(?:'>)?(?:\. Got value.*)?$", message, re.M
        )
        given = re.search(r"(?:Got|Given) value: (.{,80})", message)
        if (keys := re.findall(r'Parser key "(.+?)"', message)) and expected and given:
            kinds = " or ".join(kind for kind in dict.fromkeys(expected) if kind != "NoneType")
            if kinds:
                return f"--{'.'.join(keys)} takes {kinds}, not {given[1]!r}"
        lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
        noise = re.compile(r"^(Errors:|Given value type|Subtypes|Expected a <class 'NoneType'>|$)")
        return " ".join(line for line in lines if not noise.match(line))[:400]


def add_run_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the weights and the data order.")
    purpose = "Non-embedding parameters, such as 1.5M. It sets the model's shape, the rates, the batch and the budget."
    parser.add_argument("--size", type=str | float | None, help=purpose)
    parser.add_class_arguments(RunSettings)
    parser.add_lightning_class_args(L.Trainer, "trainer")
    parser.set_defaults({"trainer.log_every_n_steps": 10, "trainer.num_sanity_val_steps": 0})
    parser.add_subclass_arguments(LanguageModel, "model", skip={"vocab_size", "seq_len"}, fail_untyped=False)
    parser.add_subclass_arguments(Corpus, "data", fail_untyped=False)
    default = {"class_path": "lm_lightning.objectives.NextToken"}
    parser.add_subclass_arguments(Objective, "objective", default=default, fail_untyped=False)
    parser.add_optimizer_args()
    parser.add_lr_scheduler_args()


def run_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"lm-lightning {command}", description=description)
    parser.add_argument("-c", "--config", action="config", help="A run config or an overlay; later ones win.")
    add_run_arguments(parser)
    return parser


def find_config(name: str) -> Path:
    """Return the file itself or, outside a checkout, the packaged copy of `configs/NAME.yaml`."""
    path, package = Path(name), Path(__file__).parents[1]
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
    """Parse a command line, and apply its `--size`."""
    config = parse_unsized(parser, argv)
    if config.size is not None:
        sizing.apply_size(config, fixed_options(argv))
    return config


def fixed_options(argv: list[str]) -> set[str]:
    """The options that the size leaves alone: the flags, and those of a config that gives the size or follows it."""
    words = split_flags(argv)
    fixed = flags(argv)
    for flag, value in pairwise(words):
        if flag.startswith("--") and value.startswith("{"):  # such as --model.optim '{lr: 0.01}'
            with suppress(yaml.YAMLError):
                fixed |= set(_dotted({flag[2:]: yaml.safe_load(value)}))
    if "size" not in fixed:
        for name in reversed(config_files(argv)):
            given = {key for key, value in _dotted(_read_config(name)).items() if value not in (None, -1)}
            fixed |= given
            if "size" in given:
                break
    return fixed


def _dotted(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested options, each by the name of its flag."""
    found: dict[str, Any] = {}
    for key, value in content.items():
        name = f"{prefix}{key}".replace(".init_args", "")
        found |= _dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return found


def parse_unsized(parser: LightningArgumentParser, argv: list[str]) -> Namespace:
    """Parse a command line. The budget comes from the last config or flag that gives one, in whatever unit."""
    words, resolved = iter(argv), []
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in ("-c", "--config") and (value := value if equals else next(words, "")):
            resolved += [flag, str(find_config(value))]
        elif text := re.fullmatch(r"--data(?:\.init_args)?\.(template|delimiter)", flag):
            value = value if equals else next(words, "")  # jsonargparse would parse `Q: {a}` or `---` as YAML
            resolved += ["--data", json.dumps({"init_args": {text[1]: value}}, ensure_ascii=False)]
        elif re.fullmatch(r"--model(\.init_args)?\.(optim|lora)\.\w+", flag) and (
            value := value if equals else next(words, "")
        ):
            owner, _, name = flag.rpartition(".")  # at this depth, jsonargparse turns null into the text "None"
            resolved += [owner, f'{{"{name}": null}}'] if value == "null" else [f"{flag}={value}"]
        else:
            resolved.append(word)
    places = [config_keys(name) for name in config_files(argv)]
    config = parser.parse_args(resolved)
    require(0 <= config.seed_everything < 2**32, "--seed_everything must be from 0 to 4294967295")
    places.append(flags(argv) - {name for name, unset in BUDGETS.items() if config[name] == unset})
    _keep_last_budget(config, places)
    return config


def _keep_last_budget(config: Namespace, places: list[set[str]]) -> None:
    """Unset all of a budget that a later one replaces. `places` are the options of each config, and then the flags."""
    given: set[str] = set()
    for names in reversed(places):
        given |= names
        if given & BUDGETS.keys():
            for name, unset in (BUDGETS | {"least_steps": None}).items():
                if name not in given:
                    config[name] = unset
            return


def config_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, or what a byte-order mark says
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error


def _read_config(name: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(config_text(find_config(name))) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())[:200]}") from error
    require(isinstance(content, dict), f"{name} is not a config: it should hold keys such as model, data and trainer")
    return content


def config_keys(name: str) -> set[str]:
    """The options that a config file sets, two levels deep."""
    content = _read_config(name)
    sections = {key: inner for key, inner in content.items() if isinstance(inner, dict)}
    content |= {f"{key}.{name}": value for key, inner in sections.items() for name, value in inner.items()}
    return {key for key, value in content.items() if value not in (None, -1)}
