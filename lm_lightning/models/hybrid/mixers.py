"""From an entry of `mixers` to a module."""

import difflib
import importlib
import inspect
from typing import Any

from torch import nn

from lm_lightning.errors import UserError, require
from lm_lightning.models.hybrid.attention import Attention, SlidingAttention
from lm_lightning.models.hybrid.borrowed import Convolutions, RWKV7Mix
from lm_lightning.models.hybrid.recurrent import GatedDeltaNet, Mamba2

Spec = str | dict[str, Any]
"""A name, a class path, or a dict with either one as `class_path` and, if wanted, `init_args`."""

MIXERS: dict[str, type[nn.Module]] = {
    "attention": Attention,
    "sliding": SlidingAttention,
    "deltanet": GatedDeltaNet,
    "mamba2": Mamba2,
    "gclm": Convolutions,
    "rwkv7": RWKV7Mix,
}
_trusted_modules: set[str] = set()  # those in which the user, and not a checkpoint, has named a mixer


def name_and_arguments(spec: Spec) -> tuple[str, dict[str, Any]]:
    if isinstance(spec, str):
        return spec, {}
    require(
        isinstance(spec, dict)
        and isinstance(spec.get("class_path"), str)
        and isinstance(spec.get("init_args") or {}, dict)
        and spec.keys() <= {"class_path", "init_args"},
        f"a mixer is a name, or a dict of class_path and init_args, not {str(spec)[:80]}",
    )
    return spec["class_path"], spec.get("init_args") or {}


def mixer_class(name: str) -> type[nn.Module]:
    """Import a mixer that the user has named. From then on, a checkpoint may name the mixers of its module too."""
    cls = _find(name)
    if name not in MIXERS:
        _trusted_modules.update([name.rpartition(".")[0], cls.__module__])
    return cls


def require_trusted(spec: Spec) -> None:
    """Refuse a checkpoint's mixer unless it is ours, or is defined in a module that the user has named."""
    name = name_and_arguments(spec)[0]
    require(
        name in MIXERS or (name.rpartition(".")[0] in _trusted_modules and _find(name).__module__ in _trusted_modules),
        f"the checkpoint has a mixer {name[:80]!r}, which is not one of this package's. "
        "If you trust that code, name it with --model (model= in Python)",
    )


def _find(name: str) -> type[nn.Module]:
    if name in MIXERS:
        return MIXERS[name]
    module, _, attribute = name.rpartition(".")
    if not module:
        guess = "".join(f" (did you mean {each}?)" for each in difflib.get_close_matches(name.lower(), MIXERS, n=1))
        raise UserError(
            f"there is no mixer {name!r}{guess}: choose from {', '.join(MIXERS)}, or give a class path such as my.Mixer"
        )
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(f"cannot import the mixer {name} ({error}): run from its folder, or set PYTHONPATH") from error
    require(isinstance(cls, type) and issubclass(cls, nn.Module), f"the mixer {name} is not an nn.Module")
    return cls


def build_mixer(spec: Spec, width: int, shared: dict[str, Any]) -> nn.Module:
    """The constructor gets the width first, then those of `shared` that it names, and the spec's own arguments."""
    name, arguments = name_and_arguments(spec)
    cls = mixer_class(name)
    signature = inspect.signature(cls)
    arguments = {key: value for key, value in shared.items() if key in signature.parameters} | arguments
    try:
        signature.bind(width, **arguments)
    except TypeError as error:
        raise UserError(f"the mixer {name} takes ({', '.join(signature.parameters)}): {error}") from error
    return cls(width, **arguments)
