"""What RWKV-4 and RWKV-7 share: the layers around the blocks, the token shift and the initialisers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require_fraction
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.layers.feed_forward import FeedForward
from lm_lightning.ops.products import wide_linear


class Depth(NamedTuple):
    """Where a block stands in the stack. The starting values of its vectors depend on it."""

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


class _WideLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return wide_linear(x, self.weight)


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    """A map with no bias that starts orthogonal, times `gain`."""
    layer = _WideLinear(inputs, outputs, bias=False)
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


def spread(inputs: int, outputs: int) -> float:
    """The gain at which a widening orthogonal map keeps the size of each entry."""
    return max(1, outputs / inputs) ** 0.5


def previous(module: nn.Module, x: Tensor, cache: Cache | None) -> Tensor:
    """The token shift: the module's input one step earlier, and zeros before the start."""
    return cache.with_past(module, x, 1)[:, :-1] if cache else F.pad(x, (0, 0, 1, -1))


class Frame(LanguageModel):
    """A normalised embedding, the blocks, a norm and an untied head. There is no position encoding."""

    uses_cache = True
    unlimited_context = True

    def assemble(self, width: int, blocks: Iterable[nn.Module], dropout: float) -> None:
        require_fraction(dropout=dropout)
        self.embedding = nn.Embedding(self.vocab_size, width)
        nn.init.uniform_(self.embedding.weight, -1e-4, 1e-4)  # tiny and then normalised, so it moves quickly at first
        self.input_norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, self.vocab_size, bias=False)
        _orthogonal(self.head.weight, 0.5 * spread(width, self.vocab_size))

    def embed(self, ids: Tensor) -> Tensor:
        return self.dropout(self.input_norm(self.embedding(ids)))

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "decay" if name.endswith(".decay") else super().parameter_group(name, parameter)
