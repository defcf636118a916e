"""Linear layers whose frozen weight is stored in 16 or 4 bits, and is widened for each matmul."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lm_lightning.errors import import_extra
from lm_lightning.ops.modes import matmul_dtype

BLOCK = 64  # 4-bit weights that share a scale, as in QLoRA (arXiv:2305.14314)


def compress(layer: nn.Linear, kind: str) -> None:
    """Store the weight as `bfloat16` or `nf4`. The layer stays an `nn.Linear`, with plain tensors as its state."""
    if kind == "nf4":
        packed, state = _bitsandbytes().quantize_4bit(layer.weight.data.float(), blocksize=BLOCK, quant_type="nf4")
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.scales = nn.Parameter(state.absmax, requires_grad=False)
    else:
        layer.weight.data = layer.weight.data.bfloat16()
    layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def expand(layer: nn.Linear, dtype: torch.dtype) -> None:
    """Undo `compress`. Any other layer keeps its values."""
    layer.weight = nn.Parameter(dense_weight(layer, dtype), requires_grad=False)
    vars(layer).pop("forward", None)
    if hasattr(layer, "scales"):
        del layer.scales


def dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    if layer.weight.is_floating_point():
        return layer.weight.detach().to(dtype)
    shape, library = torch.Size([layer.out_features, layer.in_features]), _bitsandbytes()
    state = library.QuantState(layer.scales.float(), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return library.dequantize_4bit(layer.weight.data, state).view(shape)


def _bitsandbytes() -> Any:
    return import_extra("bitsandbytes.functional", "bitsandbytes")


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    y = _FrozenMatmul.apply(x.to(matmul_dtype(x)), layer)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


class _FrozenMatmul(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep a wide copy of every layer until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Linear) -> Tensor:
        ctx.layer = layer
        return x @ dense_weight(layer, x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dense_weight(ctx.layer, grad.dtype), None
