"""Load a model from a checkpoint, or save one. Neither needs the network or the corpus."""

import importlib
from pathlib import Path
from typing import Any

import lightning as L

from lm_lightning import models, storage
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.step import lora
from lm_lightning.step.weights import class_path
from lm_lightning.tokenization import tokenizer_from_state


def load(path: str | Path, model: str | type[LanguageModel] | None = None) -> LanguageModel:
    """The model in a checkpoint, on the CPU and in eval mode, with its `tokenizer`. LoRA adapters are merged.

    A checkpoint can make this import only the package's own architectures. For any other, pass the class, or its
    dotted name, as `model`.
    """
    return restore(storage.read_checkpoint(path), path, model)


def restore(
    checkpoint: dict[str, Any], path: str | Path, model: str | type[LanguageModel] | None, *, merge: bool = True
) -> LanguageModel:
    loaded = rebuild(checkpoint[storage.KEY], model)
    loaded.load_weights(checkpoint["state_dict"], path)
    if merge:
        lora.merge(loaded)
    return loaded.eval()


def save(model: LanguageModel, path: str | Path) -> None:
    """Write a checkpoint with no training state: enough to generate, validate, or start a run with `init_from`."""
    checkpoint = {storage.KEY: model.description(), "state_dict": model.state_dict()}
    checkpoint["hyper_parameters"] = model.settings()
    storage.write_checkpoint(checkpoint | {"pytorch-lightning_version": L.__version__}, path)


def rebuild(description: dict[str, Any], model: str | type[LanguageModel] | None = None) -> LanguageModel:
    """The layers and tokenizer that `LanguageModel.description` described, without their weights."""
    cls = model_class(description["class_path"], model)
    try:
        built = cls.from_settings(description["settings"])
    except TypeError as error:
        raise UserError(
            f"the checkpoint of a {description['class_path']} does not fit {cls.__name__}: {error}"
        ) from error
    if description["tokenizer"]:
        built.tokenizer = tokenizer_from_state(description["tokenizer"])
    return built


def model_class(stored: str, named: str | type[LanguageModel] | None) -> type[LanguageModel]:
    """The class that the user named, else the stored one if it is ours."""
    if named is not None:
        cls = import_class(named) if isinstance(named, str) else named
        if stored == class_path(models.Hybrid) and isinstance(cls, type) and not issubclass(cls, LanguageModel):
            models.Hybrid.trust({"mixers": [class_path(cls)]})  # the user's own code is a mixer inside our model
            cls = models.Hybrid
    else:
        package, _, name = stored.rpartition(".")
        require(
            package == models.__name__ and name in models.__all__,
            f"the checkpoint holds a {stored!r}, which is not one of this package's models. "
            f"If you trust that code, name the class with --model (model= in Python)",
        )
        cls = getattr(models, name)
    require(isinstance(cls, type) and issubclass(cls, LanguageModel), f"{named or stored} is not a LanguageModel")
    return cls


def import_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module or models.__name__), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"cannot import {path} ({error}): run from its folder, or set PYTHONPATH") from error
