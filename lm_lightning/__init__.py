"""Train and compare language models with PyTorch Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_lightning.checkpoint import load
    from lm_lightning.errors import UserError
    from lm_lightning.inference.generation import generate

__all__ = ["UserError", "generate", "load"]

_HOMES = {"UserError": "errors", "generate": "inference.generation", "load": "checkpoint"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
