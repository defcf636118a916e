"""From a command line to a config. Every command that takes `--config` shares these options."""

import difflib
import json
import re
import sys
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any, NoReturn

import lightning as L
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lm_lightning import storage
from lm_lightning.cli import COMMANDS, sizing
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.objectives import Objective
from lm_lightning.training.run.plan import BUDGETS, RunSettings

FLAG = re.compile(r"--\w|-[ch](=|$)")
SECTIONS = {"model": LanguageModel, "data": Corpus, "objective": Objective}


class Parser(LightningArgumentParser):
    """Reports a mistake in one line. The stock parser prints every option that it has."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False  # an abbreviation breaks when an option is added
        super().__init__(*args, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        """Read a config whatever the locale. A run's own config.yaml stands for its folder, wherever that is now."""
        path = Path(path)
        text = _config_text(path)
        with chdir(path.parent):  # a config may name another one beside it
            config = self.parse_string(text, path.name, *args, **kwargs)
        if path.name == "config.yaml" and (path.parent / "run.json").exists() and "run_dir" in config:
            config.run_dir = str(path.parent)
        return config

    def dump(self, config: Namespace, *args: Any, **kwargs: Any) -> str:
        config = config.clone()
        config.pop("command_line")  # `parse` adds it, and it is not an option
        return super().dump(config, *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse is trying out one type of a union
            super().error(message, ex)
        raise UserError(self._unknown_option(message) or _wrong_type(message) or _one_line(message)) from ex

    def _unknown_option(self, message: str) -> str | None:
        unknown = re.search(r"(?:nrecognized arguments: (?:--)?|(?:accept|Option) (?:option )?')([\w.+-]+)", message)
        if not unknown:
            return None
        name, parser, of_class = unknown[1], self, ""
        # The message may quote a value from a checkpoint, so the class is looked up and never imported.
        owner = re.search(r"class_path '([\w.]+)\.(\w+)'", message)
        cls = vars(sys.modules[owner[1]]).get(owner[2]) if owner and owner[1] in sys.modules else None
        if isinstance(cls, type):
            if cls in (Corpus, LanguageModel):
                return f"{name} must come after the --config that chooses the class it belongs to"
            section = next((key for key, base in SECTIONS.items() if issubclass(cls, base)), "model")
            parser, of_class = Parser(), f" of {cls.__name__}"
            parser.add_class_arguments(cls, section, fail_untyped=False)
        known = {action.dest.rpartition(".")[2]: action.dest for action in parser._actions}
        guesses = difflib.get_close_matches(name.rpartition(".")[2], known, n=1, cutoff=0.75)
        remedy = f"did you mean --{known[guesses[0]]}?" if guesses else "see --help"
        return f"{name} is not an option{of_class}; {remedy}"


def _wrong_type(message: str) -> str | None:
    keys = re.findall(r'Parser key "(.+?)"', message)
    given = re.search(r"(?:Got|Given) value: (.{,80})", message)
    pattern = r"Expected an? (?:<class '|typing\.(?:Literal)?)?(.+?)(?:'>)?(?:\. Got value.*)?$"
    expected = re.findall(pattern, message, re.MULTILINE)
    kinds = " or ".join(kind for kind in dict.fromkeys(expected) if kind != "NoneType")
    return f"--{'.'.join(keys)} takes {kinds}, not {given[1]!r}" if keys and given and kinds else None


def _one_line(message: str) -> str:
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
    noise = ("Errors:", "Given value type", "Subtypes", "Expected a <class 'NoneType'>")
    return " ".join(line for line in lines if line and not line.startswith(noise))[:400]


def run_parser(command: str, description: str | None = None) -> Parser:
    """A parser for the options of a run."""
    parser = Parser(prog=f"lm-lightning {command}", description=description or COMMANDS[command][1])
    parser.add_argument("-c", "--config", action="config", help="A run config or an overlay; later ones win.")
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
    if command in ("fit", "validate", "test"):
        purpose = "Score text that the weights are trained on, and mark the score, instead of refusing."
        parser.add_argument("--allow_trained_text", type=bool, default=False, help=purpose)
    return parser


class CommandLine:
    """Which options the user gave, and where. jsonargparse merges configs, flags and defaults, and forgets that."""

    def __init__(self, argv: list[str]) -> None:
        self.pairs: list[tuple[str, str | None]] = []  # each flag with its value, in order
        words = list(argv)
        while words:
            flag, equals, value = words.pop(0).partition("=")
            if equals:
                self.pairs.append((flag, value))
            elif FLAG.match(flag) and words and not FLAG.match(words[0]):
                self.pairs.append((flag, words.pop(0)))
            else:
                self.pairs.append((flag, None))

        self.configs: list[set[str]] = []  # the options that each config file sets
        self.nulls: set[str] = set()  # the options that any config file sets to null
        self.flags: dict[str, Any] = {}  # under names such as `model.optim.lr`
        for flag, text in self.pairs:
            name = flag.removeprefix("--").replace(".init_args", "")
            self.flags["config" if flag == "-c" else name] = text
            if flag in ("-c", "--config") and text:
                given = options_in(text).items()  # Lightning's value for no `max_steps` is -1
                self.configs.append({name for name, value in given if value not in (None, -1)})
                self.nulls |= {name for name, value in given if value is None}
            elif text and text.startswith("{"):  # such as --model.optim '{lr: 0.01}'
                with suppress(yaml.YAMLError):
                    self.flags |= storage.flatten({name: yaml.safe_load(text)})

    def words(self, without: tuple[str, ...] = ()) -> list[str]:
        """The command line as jsonargparse needs it, without the flags that start with one of these prefixes."""
        return [_as_word(flag, value) for flag, value in self.pairs if not flag.startswith(without)]

    def given_since(self, *names: str) -> set[str]:
        """The options of the last place that sets one of `names`, and of every later place. The flags come last."""
        given = set(self.flags)
        deciding = {name for name, value in self.flags.items() if value not in ("null", "-1", None, -1)}
        for options in reversed(self.configs):
            if deciding.intersection(names):
                break
            given, deciding = given | options, options
        return given


def _as_word(flag: str, value: str | None) -> str:
    if value is None:
        return flag
    owner, _, name = flag.replace(".init_args", "").rpartition(".")
    if flag in ("-c", "--config"):
        return f"--config={find_config(value)}"
    is_text = name in ("template", "delimiter") or (name.endswith("_column") and value != "null")
    if owner == "--data" and is_text:  # jsonargparse would parse `Q: {a}` or `---` as YAML
        return f"--data={json.dumps({'init_args': {name: value}}, ensure_ascii=False)}"
    if owner in ("--model.optim", "--model.lora") and value == "null":  # this deep, it would become the text "None"
        return f"{owner}={json.dumps({name: None})}"
    return f"{flag}={value}"


def parse(parser: Parser, argv: list[str]) -> Namespace:
    """Resolve a command line to a complete config. `building.build` makes the model and the corpus from it."""
    config = parse_unsized(parser, argv)
    if config.size is not None:
        sizing.apply_size(config, config.command_line.given_since("size"))
    return config


def parse_unsized(parser: Parser, argv: list[str]) -> Namespace:
    """Like `parse`, but `--size` has not yet set the options that follow from it."""
    command_line = CommandLine(argv)
    config = parser.parse_args(command_line.words())
    config.command_line = command_line
    require(0 <= config.seed_everything < 2**32, "--seed_everything must be from 0 to 4294967295")

    # The last place that gives a budget replaces every earlier one, in whatever unit.
    given = command_line.given_since(*BUDGETS)
    for name, unset in (BUDGETS | {"least_steps": None}).items():
        if name not in given:
            config[name] = unset
    return config


def find_config(name: str) -> Path:
    """Return the file itself or, outside a checkout, the packaged copy of `configs/NAME.yaml`."""
    path, package = Path(name), Path(__file__).parents[1]
    copies = [package / path, package.parent / path] if path.parts[:1] == ("configs",) else []
    for candidate in (path, *copies):
        if candidate.is_file():
            return candidate
    raise UserError(f"there is no config file {name}")


def _config_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, or what a byte-order mark says
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from error


def options_in(file: str) -> dict[str, Any]:
    """The options that a config file itself sets, under the names of their flags."""
    path = find_config(file)
    try:
        content = yaml.safe_load(_config_text(path)) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from error
    require(isinstance(content, dict), f"{path} is not a config: it should hold keys such as model, data and trainer")
    options = storage.flatten(content)
    return {name.replace(".init_args", ""): value for name, value in options.items()}
