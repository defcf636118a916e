"""Root-mean-square normalisation (arXiv:1910.07467)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.ops.modes import is_eager_training


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps) over the last dimension, in x's dtype."""
    weight = weight if weight is None else weight.to(x.dtype)
    if x.is_cpu and x.dtype == torch.float32 and is_eager_training():
        with torch.autocast("cpu", enabled=False):
            return _CpuRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU, torch's own is a chain of elementwise operations that saves two copies of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return x * scale if weight is None else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # LayerNorm has a fused kernel. Told that the mean is zero, it differs only in centring the gradient.
        x, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale.contiguous(), weight, None, wanted
        )
        sums = grad.sum(-1) if weight is None else grad @ weight
        return d_x.add_(sums[..., None] * scale, alpha=1 / x.shape[-1]), d_weight, None
