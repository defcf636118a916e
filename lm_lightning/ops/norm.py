"""Root-mean-square normalisation (arXiv:1910.07467)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import is_eager_cpu_training


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps) over the last dimension, in x's dtype."""
    if is_eager_cpu_training(x) and x.dtype != torch.float64:
        with torch.autocast("cpu", enabled=False):
            return _CpuRMSNorm.apply(x.float(), None if weight is None else weight.float(), eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU, `F.rms_norm` is a chain of elementwise operations that saves two copies of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return x * scale if weight is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # Borrow LayerNorm's fused kernel, with a mean of zero. It also centres the gradient, which we undo.
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale.contiguous(), weight, None, wanted
        )
        sums = grad.sum(-1) if weight is None else grad @ weight
        return d_x.add_(sums[..., None] * scale, alpha=1 / x.shape[-1]), d_weight, None
