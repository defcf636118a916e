"""Root-mean-square normalisation (arXiv:1910.07467)."""

import torch
from torch import Tensor, nn

from lm_lightning.ops.norm import rms_norm


class RMSNorm(nn.Module):
    """weight * x / sqrt(mean(x²) + eps). Unlike `nn.RMSNorm`, it casts the weight to x's dtype under autocast."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)
