"""Hyper-connections: how a sub-layer reads from several residual streams, and writes back to them.

Each kind returns the vector that was read, the streams to carry on, and the weight of the output in each of them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lm_lightning.models.layers import rms_norm
from lm_lightning.models.spikewhale.weights import normal
from lm_lightning.ops.blend import weighted_sums
from lm_lightning.ops.sinkhorn import sinkhorn

Streams = Sequence[Tensor]  # each (batch, time, width)
EPS = 1e-6
SINKHORN_ITERATIONS = 20


def merge(streams: Streams, logits: Tensor) -> Tensor:
    """The mean of the streams, weighted by the softmax of one logit for each."""
    return weighted_sums(streams, logits.softmax(0)[:, None])[0]


def write(streams: Streams, post: Tensor | None, y: Tensor) -> Streams:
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
        return merge(streams, self.pre), streams, self.post


class ManifoldConnection(nn.Module):
    """mHC (arXiv:2512.24880): each token sets its own weights, and mixes its streams by a doubly stochastic matrix."""

    def __init__(self, width: int, streams: int, index: int) -> None:
        super().__init__()
        eye = torch.eye(streams)
        self.router = normal(2 * streams + streams**2, streams * width)  # rows: pre, post, mix
        self.bias = nn.Parameter(torch.cat([2 * eye[index % streams] - 1, torch.zeros(streams), 4 * eye.flatten()]))
        self.scale = nn.Parameter(torch.full((3,), 0.01))

    def forward(self, streams: Streams) -> tuple[Tensor, Streams, Tensor]:
        pre, post, mix = self.weights(streams)
        h, *mixed = weighted_sums(streams, torch.cat([pre[:, None], mix], 1))
        return h, mixed, post

    def weights(self, streams: Streams) -> tuple[Tensor, Tensor, Tensor]:
        """pre and post, (streams, batch, time, 1), and mix, (from, to, batch, time, 1), in float32."""
        n, (batch, time, _) = len(streams), streams[0].shape
        with torch.autocast(self.router.device.type, enabled=False):
            flat = torch.cat(list(streams), -1).flatten(0, 1).float()
            z = (self.router.float() @ rms_norm(flat).T).view(-1, batch, time, 1)  # tokens last, to vectorise over them
            parts = zip(
                z.split([n, n, n * n]), self.scale, self.bias.view(-1, 1, 1, 1).split([n, n, n * n]), strict=True
            )
            pre, post, mix = (part * scale + bias for part, scale, bias in parts)
            mix = sinkhorn(mix.unflatten(0, (n, n)).softmax(1) + EPS, SINKHORN_ITERATIONS, EPS)
            return pre.sigmoid() + EPS, 2 * post.sigmoid(), mix
