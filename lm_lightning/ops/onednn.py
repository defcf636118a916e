"""float32 matmuls through oneDNN, which is about a third faster than MKL on AMD CPUs with AVX-512.

torch sends a matmul to oneDNN only if it is allowed to round to bfloat16. oneDNN rounds only on CPUs with AMX, so on
these CPUs the result is full float32, which we check. oneDNN generates and keeps code for each shape, so we use it
only for training's linear layers and loss, whose shapes never change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lm_lightning.ops.modes import is_eager_cpu_training, matmul_dtype


def route_linears(module: nn.Module) -> None:
    """Make each `nn.Linear` in the module train through oneDNN, if this CPU gains by it. Their hooks still run."""
    if _is_useful():
        for layer in module.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                layer.forward = partial(_linear_forward, layer)  # type: ignore[method-assign]


def onednn_matmuls() -> AbstractContextManager[None]:
    """A context in which float32 matmuls use oneDNN, if this CPU gains by it."""
    return _allow_bfloat16() if _is_useful() else nullcontext()


def _is_useful() -> bool:
    return _is_amd_with_avx512() and _is_exact()


@cache
def _is_amd_with_avx512() -> bool:
    has: Any = getattr(torch.cpu, "get_capabilities", dict)().get  # torch 2.9 cannot tell, and stays with MKL
    return bool(has("sse4a") and has("avx512_bf16") and not has("amx_tile"))  # only AMD has SSE4a


@cache
def _is_exact() -> bool:
    x = torch.linspace(1, 2, 256 * 256, dtype=torch.float32, device="cpu").view(256, 256)
    eye = torch.eye(256, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False), _allow_bfloat16():
        return all(torch.equal(a @ eye, a) and torch.equal(eye @ a, a) for a in (x, x.T))


@contextmanager
def _allow_bfloat16() -> Iterator[None]:
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _linear_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    plain_weight = type(layer.weight) is nn.Parameter  # a quantised weight is a subclass with its own matmul
    if not (plain_weight and is_eager_cpu_training(x) and matmul_dtype(x) == torch.float32):
        return nn.Linear.forward(layer, x)
    rows = x.reshape(-1, layer.in_features)
    y = _LinearGradients.apply(rows, layer.weight)
    with torch.no_grad(), _allow_bfloat16():
        torch.mm(rows, layer.weight.T, out=y)
    if layer.bias is not None:
        y += layer.bias
    return y.view(*x.shape[:-1], layer.out_features)


class _LinearGradients(torch.autograd.Function):
    """Returns an empty output for the caller to fill, so that a recomputation can stop before the matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_empty(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad
        with _allow_bfloat16():
            return grad @ weight if needs_x else None, grad.T @ x if needs_weight else None
