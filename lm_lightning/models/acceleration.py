"""Compilation and activation checkpointing, applied to a block in place so that its parameters keep their names."""

import importlib.util
import os
import shutil
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# The modes that replay recorded launches on CUDA, and for each the one that does not.
GRAPH_MODES: dict[bool | str, str] = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
COMPILE_MODES = (*GRAPH_MODES.values(), *GRAPH_MODES)


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` needs on this device and cannot find."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "the triton package"
        return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang", "cl"))) else "a C compiler"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return None if any(map(shutil.which, names)) else f"a C++ compiler ({' or '.join(names)})"


class _TrainingForward:
    """Stands in for a block's `forward`. Validation and decoding stay plain: each new shape would compile again."""

    def __init__(self, block: nn.Module, compile: bool | str, recompute: bool) -> None:
        self.plain = self.fast = partial(type(block).forward, block)
        if compile:
            mode = compile if isinstance(compile, str) else None
            self.fast = partial(torch.compile(type(block).forward, mode=mode, dynamic=False), block)
        if recompute:
            self.fast = partial(checkpoint, self.fast, use_reentrant=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.fast if torch.is_grad_enabled() else self.plain)(*args, **kwargs)


def accelerate(block: nn.Module, *, compile: bool | str, recompute: bool) -> None:
    if compile or recompute:
        block.forward = _TrainingForward(block, compile, recompute)


@torch.no_grad()
def begin_replay(model: nn.Module) -> None:
    """Call before each forward pass of CUDA graphs, which writes over the gradients that the last pass left."""
    grads = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    if grads:
        for parameter, copy in zip(grads, torch._foreach_mul(list(grads.values()), 1), strict=True):
            parameter.grad = copy
    torch.compiler.cudagraph_mark_step_begin()
