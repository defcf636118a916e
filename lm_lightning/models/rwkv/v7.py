"""RWKV-7 (Peng et al., 2025, arXiv:2503.14456)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require, require_positive
from lm_lightning.models.cache import Cache
from lm_lightning.models.rwkv.common import Depth, RWKVBase, feed_forward, lerps, linear, ramp, token_shift
from lm_lightning.ops.wkv7 import wkv7

# The token shift has a vector μ for each of these uses. Each starts at 1 - (i / width)^(power x tau).
MIX_POWERS = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}


def low_rank(width: int, rank_factor: float, activation: nn.Module) -> nn.Sequential:
    rank = 32 * max(1, round(rank_factor * width**0.5 / 32))
    return nn.Sequential(linear(width, rank, gain=0), activation, linear(rank, width, gain=0.1))


class TimeMix(nn.Module):
    """Time mixing. Each head has a state matrix S, which maps keys to values:

    S_t = S_(t-1) (diag(w_t) - κ_t (a_t ⊙ κ_t)ᵀ) + v_t k_tᵀ        y_t = S_t r_t

    w is the decay, a the in-context learning rate, κ the removal key and k the replacement key.
    """

    def __init__(self, width: int, head_dim: int, depth: Depth) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.norm = nn.LayerNorm(width)
        self.mix = nn.ParameterDict({c: 1 - ramp(width, power * depth.tau) for c, power in MIX_POWERS.items()})
        self.receptance = linear(width, width, gain=1)
        self.key = linear(width, width, gain=0.1)
        self.value = linear(width, width, gain=1)
        self.output = linear(width, width, gain=0)

        across = torch.linspace(0, 1, width)
        within = torch.linspace(-1, 1, head_dim).repeat(width // head_dim)
        slope, zigzag = across - 0.5, within * within.abs()
        self.decay = nn.Parameter(-5.5 + 6 * across ** (1 + depth.rho**0.3) + 2.5 * zigzag)  # w_0
        self.decay_lora = low_rank(width, 2.5, nn.Tanh())
        self.rate = nn.Parameter(-0.19 + 0.3 * zigzag + 0.4 * slope)  # a_0
        self.rate_lora = low_rank(width, 2.5, nn.Identity())
        self.gate_lora = low_rank(width, 5, nn.Sigmoid())
        if depth.layer:
            self.residual = nn.Parameter(0.73 - 0.4 * slope)  # v_0
            self.residual_lora = low_rank(width, 1.7, nn.Identity())
        self.erase = nn.Parameter(0.71 - 0.1 * slope)  # ξ
        self.write = nn.Parameter(torch.full((width,), 1.02))  # η
        self.bonus = nn.Parameter(torch.full((width,), -0.04))  # ζ
        self.head_gain = nn.Parameter(torch.full((width,), ((depth.layer + 1) / depth.layers) ** 0.7))
        self.head_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, first_v: Tensor | None, cache: Cache | None) -> tuple[Tensor, Tensor]:
        """Return the output and v. The first block's v is `first_v` in all later blocks."""
        x = self.norm(x)
        x_r, x_w, x_k, x_v, x_a, x_g = lerps(x, token_shift(self, x, cache), [self.mix[c] for c in "rwkvag"])
        r, k, v = self.receptance(x_r).float(), self.key(x_k).float(), self.value(x_v).float()
        log_w = -math.exp(-0.5) * torch.sigmoid(self.decay + self.decay_lora(x_w).float())
        a = torch.sigmoid(self.rate + self.rate_lora(x_a).float())
        if first_v is not None:  # the value residual
            v = v.lerp(first_v, torch.sigmoid(self.residual + self.residual_lora(x_v).float()))

        heads = self.heads
        kappa = heads(k * self.erase)
        kappa = kappa * kappa.square().sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()  # unit length in each head
        k = k * torch.addcmul(1 - self.write, a, self.write)  # k ⊙ (1 + (a - 1) ⊙ η)
        state = cache[self].get("state") if cache else None
        y, state = wkv7(heads(r), heads(log_w), heads(k), heads(v), -kappa, kappa * heads(a), state)
        if cache:
            cache[self]["state"] = state

        y = F.layer_norm(y, (self.head_dim,), eps=64e-5)  # with the gain and bias, a GroupNorm of each token
        y = heads(self.head_bias.addcmul(y.flatten(2), self.head_gain))
        y = y.addcmul(heads(r * k * self.bonus).sum(-1, keepdim=True), heads(v))  # the current token's bonus
        gate = self.gate_lora(x_g)
        return self.output(y.flatten(2).to(gate.dtype) * gate), v

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


class ChannelMix(nn.Module):
    """Channel mixing: down(relu(up x_k)²)."""

    def __init__(self, width: int, ffn_width: int, depth: Depth) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Parameter(1 - ramp(width, depth.tau**4))
        self.ffn = feed_forward(width, ffn_width, gain=1)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.norm(x)
        return self.ffn(*lerps(x, token_shift(self, x, cache), [self.mix]))


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int, ffn_width: int, depth: Depth) -> None:
        super().__init__()
        self.time_mix = TimeMix(width, head_dim, depth)
        self.channel_mix = ChannelMix(width, ffn_width, depth)

    def forward(self, x: Tensor, first_v: Tensor | None, cache: Cache | None) -> tuple[Tensor, Tensor | None]:
        y, v = self.time_mix(x, first_v, cache)
        x = x + y
        return x + self.channel_mix(x, cache), v if first_v is None else None


class RWKV7(RWKVBase):
    """RWKV-7: each head keeps a matrix that maps keys to values, and edits it by the delta rule.

    Args:
        width: Width of the residual stream, a multiple of head_dim.
        layers: Number of blocks.
        head_dim: Size of each head, whose state is head_dim x head_dim.
        ffn_width: Inner width of the channel mix; 4 x width if not given.
        dropout: Dropout on the normalised embedding.
    """

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        width: int = 512,
        layers: int = 4,
        head_dim: int = 64,
        ffn_width: int | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(vocab_size, seq_len, **kwargs)
        require_positive(width=width, layers=layers, ffn_width=ffn_width)
        require(head_dim >= 2, f"head_dim must be 2 or more, not {head_dim}")
        require(width % head_dim == 0, f"width ({width}) must be a multiple of head_dim ({head_dim})")
        blocks = [Block(width, head_dim, ffn_width or 4 * width, Depth(layer, layers)) for layer in range(layers)]
        self.build_layers(width, blocks, dropout)
        self._scan_flops = 9 * head_dim * width * layers  # step by step: one decay and four multiply-adds

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        first, *others = self.blocks
        x, first_v = first(self.embed(ids), None, cache)
        for block in others:
            x, _ = block(x, first_v, cache)
        return self.norm(x)

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "low_rank" if "_lora." in name else super().parameter_group(name, parameter)

    def mixing_flops(self, seq_len: int) -> float:
        return self._scan_flops


class RWKV7Mix(nn.Module):
    """The mixer `rwkv7` of a `Hybrid`: the time mixing of a first layer, which needs no value residual."""

    has_norm = True
    unlimited_context = True

    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        require(head_dim >= 2 and width % head_dim == 0, f"head_dim ({head_dim}) must divide width ({width})")
        self.time_mix = TimeMix(width, head_dim, Depth(layer=0, layers=1))
        self._flops = 9 * head_dim * width

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        return self.time_mix(x, None, cache)[0]

    def mixing_flops(self, seq_len: int) -> float:
        return self._flops
