"""The feed-forward layer of a transformer."""

import torch.nn.functional as F
from torch import Tensor, nn


class FeedForward(nn.Module):
    """down(relu(up x)²). If `gated`, SwiGLU: down(silu(gate) * value), where `up` outputs the gate, then the value."""

    def __init__(self, width: int, inner: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.up = nn.Linear(width, 2 * inner if gated else inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x)
        return self.down(swiglu(h) if self.gated else F.relu(h).square())


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value
