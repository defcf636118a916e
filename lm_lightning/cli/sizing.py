"""`--size`: one number sets a model's shape, its learning rates, the batch and the budget."""

import logging
import math
import re
from dataclasses import asdict
from typing import Any

from jsonargparse import Namespace

from lm_lightning.cli import building
from lm_lightning.cli.shapes import TOLERANCE, ShapeSearch, SizeError
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError
from lm_lightning.models import LanguageModel
from lm_lightning.optim import OptimSettings
from lm_lightning.training import hardware
from lm_lightning.training.console import short
from lm_lightning.training.run.plan import BUDGETS

log = logging.getLogger(__name__)

UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}
LARGEST = 10**12
TOKENS_PER_PARAMETER = 10  # nanochat fitted 10.5 for Muon
REFERENCE = 100_000  # the size at which the rates and the batch below apply unscaled
MICRO_BATCH_TOKENS = 2**14
VALIDATIONS = 4


def parse_size(text: str | float) -> int:
    """Read a count such as 300k, 1.5M, 1B, 2e6 or 1,500,000."""
    plain = str(text).strip().lower().replace("_", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", plain):
        plain = plain.replace(",", "")
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?) ?([kmbg]?)", plain)
    size = float(found[1]) * UNITS[found[2]] if found else 0
    if not 1 <= size <= LARGEST:
        raise UserError(
            f"--size takes a number of parameters up to 1000B, such as 300k or 1.5M, not {str(text)[:40]!r}"
        )
    return round(size)


def label(size: str | float) -> str:
    """A size in its usual spelling, for the name of a folder."""
    return short(parse_size(size))


def usual_rates(size: int, optimizer: str) -> dict[str, float]:
    """The learning rates for a size. Muon's hardly depends on the width, and AdamW's falls faster."""
    scale = size / REFERENCE
    if optimizer == "muon":
        return {"lr": 0.008 * scale ** (-1 / 6), "muon_lr": 0.04 * scale**-0.1}
    return {"lr": 0.01 * scale**-0.25}


def step_tokens(size: int) -> float:
    """The tokens in an optimiser step. The exponent is that of OLMo's model ladder."""
    return 2048 * (size / REFERENCE) ** (2 / 3)


def apply_size(config: Namespace, fixed: set[str]) -> None:
    """Set every option that follows from `config.size`, except those in `fixed`, which are named as flags."""
    parse_size(config.size)  # refuses a mistyped size before the corpus is read
    cls, settings = building.class_and_arguments(config, "model")
    if settings.get("init_from") or cls.has_weights:
        raise SizeError(f"this {cls.__name__} starts from trained weights, whose size is set: pass --size null")
    corpus = building.training_corpus(config)
    _size_model(config, fixed, corpus)
    _size_training(config, fixed, corpus.seq_len)


def _size_model(config: Namespace, fixed: set[str], corpus: Corpus) -> None:
    """Set the model's shape and its learning rates."""
    size = parse_size(config.size)
    cls, settings = building.class_and_arguments(config, "model")
    settings |= {"vocab_size": corpus.tokenizer.vocab_size, "seq_len": corpus.seq_len}  # a head's bias counts
    fixed = {name.removeprefix("model.") for name in fixed if name.startswith("model.")}
    for name, value in _shape(cls, settings, fixed, size).items():
        config.model.init_args[name] = value

    optim = asdict(OptimSettings()) | (settings.get("optim") or {})
    rates = usual_rates(size, optim["name"])
    rates |= cls.rates_at(settings, size, rates)
    optim |= {name: float(f"{rate:.3g}") for name, rate in rates.items() if f"optim.{name}" not in fixed}
    config.model.init_args.optim = Namespace(**optim)


def _size_training(config: Namespace, fixed: set[str], seq_len: int) -> None:
    """Set the batch and the budget. They are the same for every architecture."""
    size = parse_size(config.size)
    values = _batch(config, fixed, size, seq_len)
    if not any(config[name] != unset for name, unset in BUDGETS.items() if name in fixed):
        tokens = TOKENS_PER_PARAMETER * size
        windows = config.global_batch_size if "global_batch_size" in fixed else values["global_batch_size"]
        steps = tokens / (seq_len * windows if windows else step_tokens(size))
        values |= {"val_every": math.ceil(steps / VALIDATIONS)}
        for name, value in (BUDGETS | {"max_tokens": tokens}).items():
            config[name] = value
    for name, value in values.items():
        if name not in fixed:
            config[name.replace("data.", "data.init_args.")] = value


def _shape(cls: type[LanguageModel], settings: dict[str, Any], fixed: set[str], size: int) -> dict[str, Any]:
    arguments, count = ShapeSearch(cls, settings, fixed, size).best()
    if abs(count / size - 1) > TOLERANCE:
        shape = ", ".join(
            f"{name} {value}" for name, value in (settings | arguments).items() if name in ("width", "layers")
        )
        nearest = f"the nearest {cls.__name__} has {short(count)} non-embedding parameters ({shape or arguments})"
        if not fixed & {"width", "layers"}:
            raise SizeError(f"--size {short(size)} cannot be met: {nearest}. Choose another size")
        log.warning(f"The given width or depth overrides the size of {short(size)}: {nearest}.")
    return arguments


def _batch(config: Namespace, fixed: set[str], size: int, seq_len: int) -> dict[str, Any]:
    """A power of two of windows for each device."""
    if "trainer.accumulate_grad_batches" in fixed:
        return {"global_batch_size": None}
    devices = hardware.world_size(config.trainer.as_dict())
    each = 2 ** max(0, round(math.log2(step_tokens(size) / seq_len / devices)))
    micro_batch = max(1, MICRO_BATCH_TOKENS // seq_len)
    return {"global_batch_size": each * devices, "data.batch_size": min(each, micro_batch)}
