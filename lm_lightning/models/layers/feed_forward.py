"""The feed-forward layer of a transformer: down(relu(up x)²), or down(silu(gate x) * up x)."""

from torch import Tensor, nn

from lm_lightning.ops.feed_forward import feed_forward


class FeedForward(nn.Module):
    """If `gated`, the first half of the rows of `up` are the gate's."""

    def __init__(self, width: int, inner: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.up = nn.Linear(width, 2 * inner if gated else inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return feed_forward(x, self.up.weight, self.down.weight, self.gated)
