"""Layers whose frozen weights are stored in 16 or 4 bits, and are widened for each matmul."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lm_lightning.errors import import_extra
from lm_lightning.ops.modes import matmul_dtype

BLOCK = 64  # 4-bit weights that share a scale, as in QLoRA (arXiv:2305.14314)
STORED_DTYPES = {"bfloat16": torch.bfloat16, "nf4": torch.uint8}


def is_linear(layer: nn.Module) -> bool:
    """GPT-2 calls its linear layers Conv1D, and stores their weights as (inputs, outputs)."""
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"


def matrix_names(layer: nn.Module) -> list[str]:
    """The parameters that `compress` shrinks: a linear layer's weight, or the stacked matrices of experts."""
    if is_linear(layer):
        return ["weight"]
    if type(layer).__name__.endswith("Experts"):
        return [name for name, parameter in layer.named_parameters(recurse=False) if parameter.ndim == 3]
    return []


def fits_bfloat16(layer: nn.Module) -> bool:
    """Whether bfloat16 holds the layer's matrices exactly, as it does if they were published in that type."""
    matrices = (getattr(layer, name) for name in matrix_names(layer))
    return all(matrix.equal(matrix.bfloat16().to(matrix.dtype)) for matrix in matrices)


def compress(layer: Any, kind: str) -> None:
    """Store the layer's matrices as `bfloat16` or `nf4`. It keeps its class, and has plain tensors as its state."""
    layer.dense_shapes = {name: getattr(layer, name).shape for name in matrix_names(layer)}
    for name in layer.dense_shapes:
        weight = getattr(layer, name)
        if kind == "nf4":
            library = import_extra("bitsandbytes.functional", "bitsandbytes")
            packed, state = library.quantize_4bit(weight.data.float(), blocksize=BLOCK, quant_type="nf4")
            setattr(layer, name, nn.Parameter(packed, requires_grad=False))
            setattr(layer, _scales_name(name), nn.Parameter(state.absmax, requires_grad=False))
        else:
            weight.data = weight.data.bfloat16()
    layer.forward = partial(_linear_forward if is_linear(layer) else _experts_forward, layer)


def expand(layer: Any, dtype: torch.dtype) -> None:
    """Undo `compress`."""
    for name in layer.dense_shapes:
        setattr(layer, name, nn.Parameter(_dense(layer, name, dtype), requires_grad=False))
        if hasattr(layer, _scales_name(name)):
            delattr(layer, _scales_name(name))
        vars(layer).pop(f"{name}_bits", None)
    del layer.forward, layer.dense_shapes


def hide_bfloat16(model: nn.Module) -> None:
    """Let a compiled graph read the bfloat16 matrices as integers, from the same memory. Call it on the final device.

    Inductor refuses a graph with a bfloat16 input on a GPU that lacks that type, such as a T4.
    """
    for layer in model.modules():
        for name in getattr(layer, "dense_shapes", ()):
            if getattr(layer, name).dtype == torch.bfloat16:
                bits = getattr(layer, name).detach().view(torch.int16)
                torch._dynamo.mark_static_address(bits)  # or a CUDA graph would copy it at each replay
                setattr(layer, f"{name}_bits", bits)


def _scales_name(name: str) -> str:
    return "scales" if name == "weight" else f"{name}_scales"


def _dense(layer: Any, name: str, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling() and hasattr(layer, f"{name}_bits"):
        bits = getattr(layer, f"{name}_bits")
        return (bits.int() << 16).view(torch.float32).to(dtype)  # bfloat16 is the upper half of a float32
    stored = getattr(layer, name).detach()
    if stored.is_floating_point():
        return stored.to(dtype)
    # `compress` has imported bitsandbytes, which registers this operator. An import here would break a compiled graph.
    scales, shape = getattr(layer, _scales_name(name)).float(), layer.dense_shapes[name]
    return torch.ops.bitsandbytes.dequantize_4bit(stored, scales, BLOCK, "nf4", [shape.numel()], dtype).view(shape)


def _linear_forward(layer: Any, x: Tensor) -> Tensor:
    y = _FrozenMatmul.apply(x.to(matmul_dtype(x)), layer)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _as_inputs_by_outputs(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    weight = _dense(layer, "weight", dtype)
    return weight.T if isinstance(layer, nn.Linear) else weight


class _FrozenMatmul(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep a wide copy of every layer until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Module) -> Tensor:
        ctx.layer = layer
        return x @ _as_inputs_by_outputs(layer, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ _as_inputs_by_outputs(ctx.layer, grad.dtype).T, None


def _experts_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run the layer's own code on wide copies of its matrices. The backward pass repeats this, so none is kept."""
    dtype = matmul_dtype(x)
    if all(getattr(layer, name).dtype == dtype for name in layer.dense_shapes):
        return type(layer).forward(layer, x, *args, **kwargs)

    def widened(*args: Any, **kwargs: Any) -> Any:
        twin = copy.copy(layer)
        vars(twin).update({name: _dense(layer, name, dtype) for name in layer.dense_shapes})
        return type(layer).forward(twin, *args, **kwargs)

    return checkpoint(widened, x, *args, use_reentrant=False, **kwargs)
