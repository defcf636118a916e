"""What RWKV-4 and RWKV-7 share: the layers around the blocks, the token shift and the initialisers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require_fraction
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.layers import FeedForward


class Depth(NamedTuple):
    """A block's place in the stack, which sets the initial values of its vectors."""

    layer: int
    layers: int

    @property
    def rho(self) -> float:
        """From 0 in the first block to 1 in the last."""
        return self.layer / max(self.layers - 1, 1)

    @property
    def tau(self) -> float:
        """From 1 in the first block to almost 0 in the last."""
        return 1 - self.layer / self.layers


def ramp(width: int, power: float) -> Tensor:
    """(i / width)^power for each channel i."""
    return (torch.arange(width) / width) ** power


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    """A linear layer with no bias and an orthogonal initialisation, scaled by `gain`."""
    layer = nn.Linear(inputs, outputs, bias=False)
    _orthogonal(layer.weight, gain)
    return layer


def feed_forward(width: int, inner: int, gain: float) -> FeedForward:
    """down(relu(up x)²), where `up` starts orthogonal, times `gain`, and `down` at zero."""
    layer = FeedForward(width, inner, gated=False)
    _orthogonal(layer.up.weight, gain)
    _orthogonal(layer.down.weight, 0)
    return layer


@torch.no_grad()
def _orthogonal(weight: Tensor, gain: float) -> None:
    start = torch.zeros_like(weight, dtype=torch.float32)  # there is no QR decomposition in bfloat16
    weight.copy_(nn.init.orthogonal_(start, gain) if gain else start)


def widening_gain(inputs: int, outputs: int) -> float:
    """The gain at which an orthogonal layer with more outputs than inputs preserves the variance."""
    return max(1, outputs / inputs) ** 0.5


def token_shift(module: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """x_(t-1) at each position t, with zeros before the start."""
    return cache.with_past(module, x, 1)[:, :-1] if cache else F.pad(x, (0, 0, 1, -1))


def lerps(start: Tensor, end: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    """start + μ ⊙ (end - start) for each vector μ of weights."""
    difference = end - start
    return [start.addcmul(difference, mu) for mu in weights]


class RWKVBase(LanguageModel):
    """A normalised embedding, the blocks, a norm and an untied head. There is no position encoding."""

    uses_cache = True
    unlimited_context = True

    def build_layers(self, width: int, blocks: Iterable[nn.Module], dropout: float) -> None:
        require_fraction(dropout=dropout)
        self.embedding = nn.Embedding(self.vocab_size, width)
        nn.init.uniform_(self.embedding.weight, -1e-4, 1e-4)  # tiny, then normalised, so it learns quickly at first
        self.input_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, self.vocab_size, bias=False)
        _orthogonal(self.head.weight, 0.5 * widening_gain(width, self.vocab_size))

    def embed(self, ids: Tensor) -> Tensor:
        return self.dropout(self.input_norm(self.embedding(ids)))

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "decay" if name.endswith(".decay") else super().parameter_group(name, parameter)
