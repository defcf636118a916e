"""Feed-forward layers that keep only their activation's input for the backward pass: half of what autograd would."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import is_eager_training, product_dtype
from lm_lightning.ops.products import wide_products


def feed_forward(x: Tensor, up: Tensor, down: Tensor, gated: bool) -> Tensor:
    """down(relu(up x)²), or if `gated` down(silu(gate x) * up x), where the gate is the first half of up's rows."""
    if is_eager_training():
        return (_SwiGLU if gated else _SquaredRelu).apply(*_autocast(x.flatten(0, -2), up, down)).view(x.shape)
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
    @wide_products()
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(F.gelu(x), weight, bias)

    @staticmethod
    @wide_products()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        active = F.gelu(x)
        d_weight = grad.T @ active
        d_active = torch.mm(grad, weight, out=active)
        return torch.ops.aten.gelu_backward.grad_input(d_active, x, grad_input=d_active), d_weight, grad.sum(0)


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    @wide_products()
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        inner = (x @ up.T).relu_()
        ctx.save_for_backward(x, up, down, inner)
        return (inner * inner) @ down.T

    @staticmethod
    @wide_products()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, inner = ctx.saved_tensors
        active = inner * inner
        d_down = grad.T @ active
        d_inner = torch.mm(grad, 2 * down, out=active).mul_(inner)
        return d_inner @ up, d_inner.T @ x, d_down


class _SwiGLU(torch.autograd.Function):
    """The gate and the value have a product each: on halves of one, a GPU's elementwise steps take twice as long."""

    @staticmethod
    @wide_products()
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate, value = (x @ half.T for half in up.chunk(2))
        ctx.save_for_backward(x, up, down, gate, value)
        return F.silu(gate).mul_(value) @ down.T

    @staticmethod
    @wide_products()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, up, down, gate, value = ctx.saved_tensors
        swish = F.silu(gate)
        active = swish * value
        d_down = grad.T @ active
        d_active = torch.mm(grad, down, out=active)
        d_value = swish.mul_(d_active)
        d_gate = torch.ops.aten.silu_backward.grad_input(d_active.mul_(value), gate, grad_input=d_active)
        to_gate, to_value = up.chunk(2)
        return (d_gate @ to_gate).addmm_(d_value, to_value), torch.cat([d_gate.T @ x, d_value.T @ x]), d_down
