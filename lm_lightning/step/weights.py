"""Checks that stored weights and settings fit a model, and that loading them imports only trusted code."""

import importlib
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import fsspec
import torch
from torch import Tensor, nn

from lm_lightning import storage
from lm_lightning.errors import UserError, require
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

MODELS = "lm_lightning.models"


def class_path(cls: type) -> str:
    """The importable name of a class. Our own models use their public name, which survives a move between files."""
    module = MODELS if cls.__module__.startswith(f"{MODELS}.") else cls.__module__
    return f"{module}.{cls.__name__}"


def import_class(path: str) -> Any:
    """Import a class by its dotted name. A name without a module is one of our models."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module or MODELS), name)
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(f"cannot import {path} ({error}): run from its folder, or set PYTHONPATH") from error


def read_any_checkpoint(source: str | Path | IO[bytes]) -> dict[str, Any]:
    """Like `storage.read_checkpoint`, for an open file or a URL too."""
    if not isinstance(source, str | Path):
        with TemporaryDirectory() as folder:
            with Path(folder, "copy.ckpt").open("wb") as copy:
                shutil.copyfileobj(source, copy)
            return storage.read_checkpoint(copy.name, mapped=False)
    if "://" in str(source):
        with fsspec.open(source) as file:
            return read_any_checkpoint(file)
    return storage.read_checkpoint(source)


def require_trusted(stored: Iterable[str], named: Iterable[str]) -> None:
    """Refuse a class path from a checkpoint, unless it is defined in the module of a class that the user has named."""
    modules = {module for path in named for module in (path.rpartition(".")[0], import_class(path).__module__)}
    for path in stored:
        require(
            path.rpartition(".")[0] in modules and import_class(path).__module__ in modules,
            f"the checkpoint needs {path[:80]!r}, which is not one of this package's classes. "
            "If you trust that code, name it with --model (model= in Python)",
        )


def require_fit(model: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Name the first tensor of `weights` that the model could not load."""
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, weights))
        require(here == there, f"{origin} does not fit this model: {name} is {there} there and {here} here")


def require_same_tokens(ours: Tokenizer, teachers: Tokenizer) -> None:
    """Refuse tokenizers in which an id stands for different text. Only the teacher's may have more special ids."""
    for token in range(max(ours.vocab_size, teachers.vocab_size)):
        here, there = (each.token_bytes(token) if token < each.vocab_size else b"" for each in (ours, teachers))
        if here != there or token >= teachers.vocab_size:
            raise UserError(
                f"the model's tokenizer ({ours.name}) and the teacher's ({teachers.name}) differ: id {token} is "
                f"{_token_name(ours, token)} in the first and {_token_name(teachers, token)} in the second.\n"
                "Choose a teacher with the same tokens, or train a fresh model with --data.tokenizer null"
            )


def _token_name(tokenizer: Tokenizer, token: int) -> str:
    if token >= tokenizer.vocab_size:
        return "absent"
    text = tokenizer.token_bytes(token).decode(errors="backslashreplace")
    return repr(text) if text else "special"


def check_ties(model: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Catch a difference in weight tying, which `load_state_dict` accepts: the later name would overwrite the first."""
    here, there = (tied_names(dict(sorted(side.items()))) for side in (model.state_dict(), weights))
    for name, first in here.items():
        if first in weights and name in weights:
            require(
                torch.equal(weights[first].nan_to_num(), weights[name].nan_to_num()),
                f"{origin} does not fit this model: {first} and {name} differ there, and are tied here",
            )
    for name, first in there.items() - here.items():
        log.warning(f"{first} and {name} are tied in {origin}. This model trains them as separate copies.")


def tied_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each later name of a shared tensor to its first name."""
    first_names: dict[tuple[int, torch.Size], str] = {}
    tied = {}
    for name, tensor in weights.items():
        # Sharded, empty and meta tensors have no address.
        if type(tensor) in (Tensor, nn.Parameter) and tensor.data_ptr():
            first = first_names.setdefault((tensor.data_ptr(), tensor.shape), name)
            if first != name:
                tied[name] = first
    return tied
