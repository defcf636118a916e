"""RWKV-4 (Peng et al., 2023, arXiv:2305.13048)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lm_lightning.errors import require_positive
from lm_lightning.models.cache import Cache
from lm_lightning.models.rwkv.common import (
    Depth,
    RWKVBase,
    feed_forward,
    lerps,
    linear,
    ramp,
    token_shift,
    widening_gain,
)
from lm_lightning.ops.wkv4 import wkv4


class TimeMix(nn.Module):
    """Time mixing: output(σ(r) ⊙ wkv), where for each channel, with λ = exp(ω),

    wkv_t = (Σ_(i<t) e^(k_i - (t-1-i)λ) v_i + e^(u + k_t) v_t) / (Σ_(i<t) e^(k_i - (t-1-i)λ) + e^(u + k_t)).
    """

    def __init__(self, width: int, depth: Depth) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        mu = ramp(width, depth.tau)
        self.mix = nn.ParameterDict({"k": mu, "v": mu + 0.3 * depth.rho, "r": mu.sqrt()})
        self.decay = nn.Parameter(-5 + 8 * torch.linspace(0, 1, width) ** (0.7 + 1.3 * depth.rho))  # ω
        self.bonus = nn.Parameter(math.log(0.3) + 0.5 * ((torch.arange(width) + 1) % 3 - 1))  # u
        self.key = linear(width, width, gain=0)
        self.value = linear(width, width, gain=1)
        self.receptance = linear(width, width, gain=0)
        self.output = linear(width, width, gain=0)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.norm(x)
        x_k, x_v, x_r = lerps(token_shift(self, x, cache), x, [self.mix[c] for c in "kvr"])
        k, v, r = self.key(x_k), self.value(x_v), self.receptance(x_r)
        decay = self.decay.float().clamp(max=30).exp()  # λ; the clamp avoids infinity, whose gradient is NaN
        state = cache[self] if cache else {}
        before = (state["mean"], state["mass"]) if "mean" in state else None
        y, (state["mean"], state["mass"]) = wkv4(decay, self.bonus, k, v, before)
        return self.output(r.sigmoid() * y.to(r.dtype))


class ChannelMix(nn.Module):
    """Channel mixing: σ(r) ⊙ down(relu(up x_k)²)."""

    def __init__(self, width: int, ffn_width: int, depth: Depth) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.ParameterDict({c: ramp(width, depth.tau) for c in "kr"})
        self.ffn = feed_forward(width, ffn_width, widening_gain(width, ffn_width))
        self.receptance = linear(width, width, gain=0)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.norm(x)
        x_k, x_r = lerps(token_shift(self, x, cache), x, [self.mix[c] for c in "kr"])
        return self.receptance(x_r).sigmoid() * self.ffn(x_k)


class Block(nn.Module):
    def __init__(self, width: int, ffn_width: int, depth: Depth) -> None:
        super().__init__()
        self.time_mix = TimeMix(width, depth)
        self.channel_mix = ChannelMix(width, ffn_width, depth)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.time_mix(x, cache)
        return x + self.channel_mix(x, cache)


class RWKV(RWKVBase):
    """RWKV-4: each channel keeps a decaying, weighted average of the past.

    Args:
        width: Width of the residual stream.
        layers: Number of blocks.
        ffn_width: Inner width of the channel mix; 4 x width if not given.
        dropout: Dropout on the normalised embedding.
    """

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        width: int = 512,
        layers: int = 4,
        ffn_width: int | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(vocab_size, seq_len, **kwargs)
        require_positive(width=width, layers=layers, ffn_width=ffn_width)
        blocks = [Block(width, ffn_width or 4 * width, Depth(layer, layers)) for layer in range(layers)]
        self.build_layers(width, blocks, dropout)
        self._scan_flops = 20 * width * layers  # counted for the step-by-step recurrence

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, cache)
        return self.norm(x)

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "bonus" if name.endswith(".bonus") else super().parameter_group(name, parameter)

    def mixing_flops(self, seq_len: int) -> float:
        return self._scan_flops
