"""Hyper-connections: how a sub-layer reads from several residual streams, and writes back to them.

Each connection returns three things: the sub-layer's input, the streams to carry on, and `post`, the weight with which
`write` adds the sub-layer's output to each stream.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lm_lightning.models.layers import rms_norm
from lm_lightning.models.spikewhale.weights import normal
from lm_lightning.ops.sinkhorn import sinkhorn

Streams = Sequence[Tensor]  # each (batch, time, width)
EPS = 1e-6
SINKHORN_ITERATIONS = 20


def weighted_sum(streams: Streams, weights: Tensor) -> Tensor:
    """Σ_i weights[i] streams[i]."""
    first, *others = weights.to(streams[0].dtype)
    total = streams[0] * first
    for stream, weight in zip(streams[1:], others, strict=True):
        total.addcmul_(stream, weight)
    return total


def write(streams: Streams, post: Tensor | None, y: Tensor) -> Streams:
    """X_j + post_j y for each stream j."""
    if post is None:
        return [stream + y for stream in streams]
    return [stream.addcmul(weight, y) for stream, weight in zip(streams, post.to(streams[0].dtype), strict=True)]


class Residual(nn.Module):
    """One stream, as in any transformer."""

    def forward(self, streams: Streams) -> tuple[Tensor, Streams, None]:
        return streams[0], streams, None


class StaticConnection(nn.Module):
    """The same learned weights for every token, and no mixing between streams."""

    def __init__(self, streams: int, index: int) -> None:
        super().__init__()
        self.pre = nn.Parameter(torch.eye(streams)[index % streams].clone())  # uneven, or the streams would stay equal
        self.post = nn.Parameter(torch.ones(streams))

    def forward(self, streams: Streams) -> tuple[Tensor, Streams, Tensor]:
        return weighted_sum(streams, self.pre.softmax(0)), streams, self.post


class ManifoldConnection(nn.Module):
    """mHC (arXiv:2512.24880): read h = Σ_i pre_i X_i, and carry on X'_j = Σ_i mix_ij X_i.

    Each token computes its own weights from z = scale ⊙ router(RMS(X)) + bias, in float32: pre = σ(z_pre),
    post = 2σ(z_post), and the doubly stochastic matrix mix = Sinkhorn(softmax(z_mix)).
    """

    def __init__(self, width: int, streams: int, index: int) -> None:
        super().__init__()
        eye = torch.eye(streams)
        self.router = normal(2 * streams + streams**2, streams * width)  # rows: pre, post, mix
        self.bias = nn.Parameter(torch.cat([2 * eye[index % streams] - 1, torch.zeros(streams), 4 * eye.flatten()]))
        self.scale = nn.Parameter(torch.full((3,), 0.01))

    def forward(self, streams: Streams) -> tuple[Tensor, Streams, Tensor]:
        pre, post, mix = self.weights(streams)
        return weighted_sum(streams, pre), [weighted_sum(streams, column) for column in mix.unbind(1)], post

    def weights(self, streams: Streams) -> tuple[Tensor, Tensor, Tensor]:
        """Return pre and post, each (streams, batch, time, 1), and mix, which is (from, to, batch, time, 1)."""
        n, (batch, time, _) = len(streams), streams[0].shape
        with torch.autocast(self.router.device.type, enabled=False):
            flat = torch.cat(list(streams), -1).flatten(0, 1).float()
            z = (self.router.float() @ rms_norm(flat).T).view(-1, batch, time, 1)  # tokens last, to vectorise over them
            sizes = [n, n, n * n]
            parts = zip(z.split(sizes), self.scale, self.bias.view(-1, 1, 1, 1).split(sizes), strict=True)
            pre, post, mix = (part * scale + bias for part, scale, bias in parts)
            mix = sinkhorn(mix.unflatten(0, (n, n)).softmax(1) + EPS, SINKHORN_ITERATIONS, EPS)
            return pre.sigmoid() + EPS, 2 * post.sigmoid(), mix
