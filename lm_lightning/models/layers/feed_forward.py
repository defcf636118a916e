"""The feed-forward layer of a transformer: down(relu(up x)²), or down(silu(gate x) * up x)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FeedForward(nn.Module):
    """If `gated`, the first half of the rows of `up` are the gate's."""

    def __init__(self, width: int, inner: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.up = nn.Linear(width, 2 * inner if gated else inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            device = x.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
            tensors = (tensor.to(dtype) for tensor in (x.flatten(0, -2), self.up.weight, self.down.weight))
            return _LeanFeedForward.apply(*tensors, self.gated).view(x.shape)
        if self.gated:
            gate, value = self.up(x).chunk(2, -1)
            return self.down(F.silu(gate) * value)
        return self.down(F.relu(self.up(x)).square())


class _LeanFeedForward(torch.autograd.Function):
    """Keeps only the output of `up`, which is half of what autograd would, and works in place where it can."""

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
