"""Compilation and activation checkpointing. They change a block in place, so its parameters keep their names."""

import importlib.util
import logging
import os
import shutil
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lm_lightning.errors import require
from lm_lightning.ops.onednn import route_linears

log = logging.getLogger(__name__)

# The `torch.compile` modes that replay CUDA graphs, and for each the same mode without them.
GRAPH_MODES: dict[bool | str, str] = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
COMPILE_MODES = (*GRAPH_MODES.values(), *GRAPH_MODES)


@dataclass
class Acceleration:
    """A model's `compile` and `activation_checkpointing` options."""

    compile: bool | str
    recompute: bool

    def __post_init__(self) -> None:
        require(self.compile in (True, False, *COMPILE_MODES), f"compile is true, false or one of {COMPILE_MODES}")

    def apply(self, model: Any, device: torch.device) -> None:
        if self.compile and (missing := missing_compiler(device)):
            log.warning(f"Compiling needs {missing}, which was not found. The run continues uncompiled.")
            self.compile = False
        if self.recompute and device.type == "cuda" and self.compile in GRAPH_MODES:
            self.compile = GRAPH_MODES[self.compile]  # torch fails to replay a graph that a recomputation feeds
            log.warning(f"CUDA graphs do not work with activation checkpointing. The run compiles as {self.compile}.")
        for block in model.blocks:
            if device.type == "cpu" and not self.compile:
                route_linears(block)
            if self.compile or self.recompute:
                block.forward = _TrainingForward(block, self.compile, self.recompute)

    @torch.no_grad()
    def before_forward(self, model: Any) -> None:
        """Copy the accumulated gradients out of the CUDA graphs' memory, which the next replay overwrites."""
        if self.compile not in GRAPH_MODES or model.device.type != "cuda":
            return
        if parameters := [parameter for parameter in model.parameters() if parameter.grad is not None]:
            copies = torch._foreach_mul([parameter.grad for parameter in parameters], 1)
            for parameter, copy in zip(parameters, copies, strict=True):
                parameter.grad = copy
        torch.compiler.cudagraph_mark_step_begin()


def missing_compiler(device: torch.device) -> str | None:
    """Name what `torch.compile` needs on this device and cannot find."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "the triton package"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang", "cl"))) else "a C compiler"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, names)) else f"a C++ compiler ({' or '.join(names)})"


class _TrainingForward:
    """Replaces a block's `forward`. Validation and decoding run uncompiled, as each new shape would compile again."""

    def __init__(self, block: nn.Module, compile: bool | str, recompute: bool) -> None:
        self.plain = self.fast = partial(type(block).forward, block)
        if compile:
            mode = compile if isinstance(compile, str) else None
            self.fast = partial(torch.compile(type(block).forward, mode=mode, dynamic=False), block)
        if recompute:
            self.fast = partial(checkpoint, self.fast, use_reentrant=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.fast if torch.is_grad_enabled() else self.plain)(*args, **kwargs)
