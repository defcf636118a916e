"""Feed-forward layers that keep only their activation's input for the backward pass: half of what autograd would."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import is_eager_training, product_dtype


def feed_forward(x: Tensor, up: Tensor, down: Tensor, gated: bool) -> Tensor:
    """down(relu(up x)²), or if `gated` down(silu(gate x) * up x), where the gate is the first half of up's rows."""
    if is_eager_training():
        return _FeedForward.apply(*_autocast(x.flatten(0, -2), up, down), gated).view(x.shape)
    if gated:
        gate, value = F.linear(x, up).chunk(2, -1)
        return F.linear(F.silu(gate) * value, down)
    return F.linear(F.relu(F.linear(x, up)).square(), down)


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if is_eager_training():
        return _GeluLinear.apply(*_autocast(x.flatten(0, -2), weight, bias)).unflatten(0, x.shape[:-1])
    return F.linear(F.gelu(x), weight, bias)


def _autocast(*tensors: Tensor) -> Iterator[Tensor]:
    dtype = product_dtype(tensors[0])
    return (tensor.to(dtype) for tensor in tensors)


class _GeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(F.gelu(x), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        active = F.gelu(x)
        d_weight = grad.T @ active
        d_active = torch.mm(grad, weight, out=active)
        return torch.ops.aten.gelu_backward.grad_input(d_active, x, grad_input=d_active), d_weight, grad.sum(0)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, gated: bool) -> Tensor:
        inner = x @ up.T
        if gated:
            gate, value = inner.chunk(2, 1)
            active = F.silu(gate).mul_(value)
        else:
            active = inner.relu_() * inner
        ctx.gated = gated
        ctx.save_for_backward(x, up, down, inner)
        return active @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, up, down, inner = ctx.saved_tensors
        if ctx.gated:
            d_inner = torch.empty_like(inner)
            (gate, value), (d_gate, d_value) = inner.chunk(2, 1), d_inner.chunk(2, 1)
            swish = torch.ops.aten.silu.out(gate, out=d_value)
            active = swish * value
            d_down = grad.T @ active
            d_active = torch.mm(grad, down, out=active)
            swish.mul_(d_active)
            torch.ops.aten.silu_backward.grad_input(d_active.mul_(value), gate, grad_input=d_gate)
        else:
            active = inner * inner
            d_down = grad.T @ active
            d_inner = torch.mm(grad, 2 * down, out=active).mul_(inner)
        return d_inner @ up, d_inner.T @ x, d_down, None
