"""What a checkpoint stores about a `LanguageModel`, and how its weights are loaded."""

import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lm_lightning import migrate
from lm_lightning.errors import require
from lm_lightning.step.lora import TRAINED_TOKENS

log = logging.getLogger(__name__)


def class_path(cls: type) -> str:
    """The importable name of a class. Our own classes use their public name, which survives a move between files."""
    module = "lm_lightning.models" if cls.__module__.startswith("lm_lightning.models.") else cls.__module__
    return f"{module}.{cls.__name__}"


def description(model: Any) -> dict[str, Any]:
    """Everything besides the weights that is needed to rebuild the model, in plain types."""
    described = {
        "format": migrate.FORMAT,
        "class_path": model.class_path,
        "settings": model.settings(),
        "tokenizer": model.tokenizer.stored() if model.tokenizer else None,
    }
    if model.adapters:  # `storage` writes these tensors once, beside the checkpoints
        parameters = model.named_parameters(remove_duplicate=False)
        described["frozen"] = [name for name, parameter in parameters if not parameter.requires_grad]
    return described


def load_weights(model: Any, weights: dict[str, Tensor], origin: object) -> None:
    """Like `load_state_dict`, but the error names `origin` and the first tensor that does not fit."""
    if TRAINED_TOKENS in weights:
        require(model.lora, f"{origin} has LoRA adapters, and this model has none: give it the same lora settings")
        model.adapt(weights)
    own = model.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, weights))
        require(here == there, f"{origin} does not fit this model: {name} is {there} there and {here} here")
    check_ties(model, weights, origin)
    model.load_state_dict(weights)
    model.has_weights = True


def check_ties(model: Any, weights: dict[str, Tensor], origin: object) -> None:
    """Catch a difference in weight tying, which `load_state_dict` accepts: the later name would overwrite the first."""
    tied_here = _tied_pairs(model.state_dict())
    for first, second in tied_here:
        if first in weights and second in weights:
            require(
                torch.equal(weights[first].nan_to_num(), weights[second].nan_to_num()),
                f"{origin} does not fit this model: {first} and {second} differ there, and are tied here",
            )
    for first, second in _tied_pairs(weights) - tied_here:
        log.warning(f"{first} and {second} are tied in {origin}. This model trains them as separate copies.")


def _tied_pairs(weights: dict[str, Tensor]) -> set[tuple[str, str]]:
    names = defaultdict(list)
    for name, tensor in sorted(weights.items()):
        if type(tensor) is Tensor and tensor.data_ptr():  # sharded, empty and meta tensors have no address
            names[tensor.data_ptr(), tensor.shape].append(name)
    return {(first, other) for first, *others in names.values() for other in others}
