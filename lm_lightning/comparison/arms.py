"""An arm is one of the things that are compared: a config, with one value of each option that is varied."""

import copy
import itertools
import json
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

import yaml
from jsonargparse import Namespace

from lm_lightning import storage
from lm_lightning.cli import building, options
from lm_lightning.data import Corpus, leaks
from lm_lightning.data.cache import digest
from lm_lightning.errors import require
from lm_lightning.models import LanguageModel
from lm_lightning.models.base import PRECISION_WARNINGS
from lm_lightning.optim import OptimSettings
from lm_lightning.step.weights import import_class
from lm_lightning.training.hardware import is_cpu
from lm_lightning.training.run.plan import ENDLESS, Plan
from lm_lightning.training.run.provenance import input_digests
from lm_lightning.training.run.source import source_digests

MOST_ARMS = 100
SAMPLED_TOKENS = 2**19  # for the bytes in a token

Entry = tuple[str, str, list[str]]  # an arm's name, its config file, and its own flags, which come after everyone's


def grid(files: list[str], varied: dict[str, list[str]]) -> list[Entry]:
    """Every config with every combination of values, under names such as `gpt,weight_decay=0.1`."""
    ends = [key.rpartition(".")[2] for key in varied]
    labels = ends if len(set(ends)) == len(ends) else list(varied)
    entries: list[Entry] = []
    for file, *values in itertools.product(files, *varied.values()):
        require(len(entries) < MOST_ARMS, f"the grid has over {MOST_ARMS} arms: vary fewer options, or fewer values")
        own = [f"{label}={_shortened(value)}" for label, value in zip(labels, values, strict=True)]
        name = ",".join([Path(file).stem, *own])
        entries.append((name, file, [f"--{key}={value}" for key, value in zip(varied, values, strict=True)]))
    return entries


def _shortened(value: str) -> str:
    """A long value goes by its class or its file, and a digest."""
    word = re.search(r"class_path\W+(?:\w+\.)*(\w+)", value) or re.search(r"([\w.-]{,24})\W*$", value)
    return f"{word[1]}-{digest(value)[:4]}" if word and len(value) > 24 else value


@dataclass
class Arm:
    name: str
    file: str
    flags: list[str]
    given: Namespace  # its options, before any is adjusted to its weights or its tokenizer
    config: dict[str, Any]  # the complete config of its runs
    corpus: Corpus
    plan: Plan
    is_trained: bool  # whether it starts from trained weights
    flops_per_token: float
    code: dict[str, str]  # digests of its source, its text, and any weights that it starts from or is taught by

    @property
    def stem(self) -> str:
        """The name in a form that any file system takes. A value may hold a path, or a whole list."""
        plain = re.sub(r"[^\w.,=+-]+", "_", self.name)[:60]
        return f"{plain}-{digest(self.name)[:6]}" if self.flags and plain != self.name else self.name

    @property
    def tokens(self) -> int | None:
        """The budget of a run, unless only the clock ends it."""
        return self.plan.steps * self.plan.step_tokens if self.plan.steps < ENDLESS else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The options under the names of their flags. One whose value is a dict stays whole."""
        values = {name.replace(".init_args", ""): value for name, value in self.given.items()}
        values |= {"max_tokens": self.config["max_tokens"], "data.tokenizer": self.corpus.tokenizer_name}
        del values["config"], values["command_line"]
        return json.loads(json.dumps(values, default=str))

    @cached_property
    def identity(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.corpus.identity()))

    @cached_property
    def bytes_per_token(self) -> float:
        """The bytes of text that a token of the budget stands for, in the first training windows."""
        count = max(1, min(SAMPLED_TOKENS, self.tokens or SAMPLED_TOKENS) // self.plan.seq_len)
        start, stop = self.corpus.bookmark.position, Event()
        batches: Any = self.corpus.training_windows().batches(start, count, slice(0, count), stop)
        with closing(batches):
            windows, _ = next(batches)
            stop.set()
        require("bytes" in windows, f"the windows of {self.name} count no `bytes`, so no arm can read as many")
        return float(windows["bytes"].sum() / windows["inputs"].size)

    def read_as_much_as(self, first: "Arm") -> None:
        """Count the budget in the first arm's tokens, and convert it to this arm's, to the nearest step."""
        tokens = self.config["max_tokens"] + -self.config["max_tokens"] % first.plan.step_tokens
        self.plan.steps = max(1, round(tokens * first.bytes_per_token / self.bytes_per_token / self.plan.step_tokens))
        self.config["max_tokens"] = self.tokens

    def config_at(self, factor: float) -> tuple[dict[str, Any], dict[str, float]]:
        """The config with all of its learning rates multiplied, and those rates."""
        config = copy.deepcopy(self.config)
        if config.get("optimizer"):
            section, names = config["optimizer"]["init_args"], ["lr"]
        else:
            model = config["model"]
            arguments = model["init_args"] if "optim" in model["init_args"] else model.setdefault("dict_kwargs", {})
            section = arguments["optim"] = arguments.get("optim") or asdict(OptimSettings())
            names = ["lr", "muon_lr"] if section["name"] == "muon" else ["lr"]
        rates = {name: section[name] * factor for name in names}
        section.update(rates)
        return config, rates


def build_arm(entry: Entry, given: Namespace, parser: options.Parser, check: Callable[[LanguageModel], None]) -> Arm:
    """Build the model and the corpus once, so that a mistake shows before the first run."""
    config = given.clone()
    arguments = config.model.as_dict().get("init_args", {})
    is_trained = bool(arguments.get("init_from") or import_class(config.model.class_path).bundled_tokenizer(arguments))
    if is_trained:
        config.data.init_args.tokenizer = None
    model, corpus = building.build(config)
    _require_rankable(config.trainer, corpus)
    leaks.check_held_out(corpus, "validation", corpus.bookmark.trained_text, allow=config.allow_trained_text)
    corpus.summary()  # tokenises a small corpus now, so that its first run does not pay the time and memory
    given.model = config.model  # a checkpoint may have set its sizes
    given.data.init_args.seq_len = config.data.init_args.seq_len = corpus.seq_len
    plain = yaml.safe_load(parser.dump(config, skip_unset=False, skip_validation=True))
    code = source_digests(plain) | input_digests(model, corpus) | {"init_from": starting_weights(plain, corpus)}
    check(model)
    plan = building.build_plan(config, corpus)
    return Arm(*entry, given, plain, corpus, plan, is_trained, model.flops_per_token(corpus.seq_len), code)


def starting_weights(config: dict[str, Any], corpus: Corpus) -> str:
    """A digest of the checkpoint that `init_from` names, or "" if it names none."""
    path = config["model"].get("init_args", {}).get("init_from")
    return corpus.cache.file_digest(storage.checkpoint_file(path))[:12] if path else ""


def _require_rankable(trainer: Namespace, corpus: Corpus) -> None:
    """Refuse an arm whose runs would end without a BPB, or would not use the precision that the report names."""
    require(trainer.limit_val_batches != 0, "--trainer.limit_val_batches 0 leaves no score to rank: leave it out")
    require(
        corpus.text.collections or corpus.validation_sets or "bytes" in next(iter(corpus.val_dataloader())),
        f"arms are ranked by BPB, and the windows of {type(corpus).__name__} count no bytes: give them a `bytes` field",
    )
    require(
        not corpus.layout().has_pairs,
        "arms are ranked by BPB, which tuning on preferences does not lower, so the arm that learnt least would win: "
        "run fit for each, and compare their val/preference_accuracy",
    )
    require(trainer.precision != "16-true", PRECISION_WARNINGS["16-true"])
    require(
        str(trainer.precision) not in ("16", "16-mixed") or not is_cpu(trainer.accelerator),
        "on a CPU, Lightning would replace the precision 16-mixed by bf16-mixed: name that one",
    )
