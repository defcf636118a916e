"""Load a model from a checkpoint, or save one. Neither needs the network or the corpus."""

from pathlib import Path
from typing import Any, TypeGuard

import lightning as L

from lm_lightning import models, storage
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.step.weights import class_path, import_class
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
        loaded.merge_adapters()
    return loaded.eval()


def save(model: LanguageModel, path: str | Path) -> None:
    """Write a checkpoint with no training state: enough to generate, validate, or start a run with `init_from`."""
    checkpoint = {storage.KEY: model.description(), "state_dict": model.state_dict()}
    checkpoint["hyper_parameters"] = model.settings()
    storage.write_checkpoint(checkpoint | {"pytorch-lightning_version": L.__version__}, path)


def rebuild(description: dict[str, Any], model: str | type[LanguageModel] | None = None) -> LanguageModel:
    """The layers and tokenizer that `LanguageModel.description` described, without their weights."""
    named = import_class(model) if isinstance(model, str) else model
    if _is_model_class(named):
        cls, trusted = named, []
    else:  # the user may name a part of one of our models, such as a mixer
        cls = _our_class(description["class_path"])
        trusted = [class_path(named)] if isinstance(named, type) else []
        require(named is None or cls.named_classes(description["settings"]), f"{model} is not a LanguageModel")
    try:
        built = cls.from_stored(description["settings"], trusted)
    except TypeError as error:
        raise UserError(
            f"the checkpoint of a {description['class_path']} does not fit {cls.__name__}: {error}"
        ) from error
    if description["tokenizer"]:
        built.tokenizer = tokenizer_from_state(description["tokenizer"])
    return built


def _is_model_class(cls: object) -> TypeGuard[type[LanguageModel]]:
    return isinstance(cls, type) and issubclass(cls, LanguageModel)


def _our_class(path: str) -> type[LanguageModel]:
    package, _, name = path.rpartition(".")
    cls = vars(models).get(name) if package == models.__name__ else None
    if not _is_model_class(cls):
        raise UserError(
            f"the checkpoint holds a {path!r}, which is not one of this package's models. "
            "If you trust that code, name the class with --model (model= in Python)"
        )
    return cls
