"""Gated DeltaNet and Mamba-2: mixers that keep a state of a fixed size, so that every decoded token costs the same."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require, require_positive
from lm_lightning.models.cache import Cache
from lm_lightning.models.layers import RMSNorm, rms_norm
from lm_lightning.ops.conv import causal_conv
from lm_lightning.ops.delta_rule import gated_delta_rule
from lm_lightning.ops.ssd import ssd


class ShortConv(nn.Module):
    """SiLU of a causal depthwise convolution."""

    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        bound = taps**-0.5  # the default initialisation of a depthwise Conv1d
        self.kernel = nn.Parameter(torch.empty(channels, taps).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        if cache is None:
            return F.silu(causal_conv(x, self.kernel, self.bias))
        time, past = x.shape[1], self.kernel.shape[1] - 1
        x = cache.with_past(self, x, past)
        if time > 1:
            return F.silu(causal_conv(x, self.kernel, self.bias)[:, past:])
        y = (x * self.kernel.T).sum(1, keepdim=True)  # for one token, a dot product is faster
        return F.silu(y if self.bias is None else y + self.bias).to(x.dtype)


def step_bias(heads: int) -> nn.Parameter:
    """δ, such that the time step softplus(δ) starts log-uniform in [0.001, 0.1]."""
    step = torch.empty(heads).uniform_(math.log(0.001), math.log(0.1)).exp()
    return nn.Parameter(step + torch.log(-torch.expm1(-step)))


class GatedDeltaNet(nn.Module):
    """Gated DeltaNet (Yang et al., 2024, arXiv:2412.06464). `ops/delta_rule.py` has the recurrence.

    Args:
        width: Width of the input and the output.
        head_dim: Size of a head's keys. The heads' keys together span the width.
        value_dim: Size of a head's values; head_dim if not given.
        taps: Length of the convolution over queries, keys and values.
        negative_eigenvalues: Let β reach 2, so that a step can flip the state along a key. Parity needs this.
    """

    unlimited_context = True

    def __init__(
        self, width: int, head_dim: int, value_dim: int | None = None, taps: int = 4, negative_eigenvalues: bool = False
    ) -> None:
        super().__init__()
        require_positive(head_dim=head_dim, value_dim=value_dim, taps=taps)
        require(width % head_dim == 0, f"width ({width}) must be a multiple of head_dim ({head_dim})")
        self.heads, self.head_dim, self.value_dim = width // head_dim, head_dim, value_dim or head_dim
        self.largest_beta = 2 if negative_eigenvalues else 1
        values = self.heads * self.value_dim
        self.qk = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, values, bias=False)
        self.qk_conv = ShortConv(2 * width, taps, bias=False)
        self.value_conv = ShortConv(values, taps, bias=False)
        self.rates = nn.Linear(width, 2 * self.heads, bias=False)  # for β, then for α
        self.log_a = nn.Parameter(torch.empty(self.heads).uniform_(0.01, 16).log())
        self.step_bias = step_bias(self.heads)
        self.gate = nn.Linear(width, values, bias=False)
        self.norm = RMSNorm(self.value_dim)
        self.out = nn.Linear(values, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        qk = self.qk_conv(self.qk(x), cache).unflatten(-1, (2 * self.heads, -1))
        v = self.value_conv(self.value(x), cache).unflatten(-1, (self.heads, -1))
        # An RMS norm with a gain of 1 / √K gives unit vectors.
        size = self.head_dim
        q, k = rms_norm(qk, torch.full((size,), size**-0.5, device=x.device), eps=1e-6 / size).chunk(2, 2)
        beta, step = self.rates(x).float().chunk(2, -1)
        log_decay = -self.log_a.float().exp() * F.softplus(step + self.step_bias)
        state = cache[self].get("state") if cache else None
        o, state = gated_delta_rule(q * size**-0.5, k, v, log_decay, self.largest_beta * beta.sigmoid(), state)
        if cache:
            cache[self]["state"] = state
        return self.out(self.norm(o).flatten(2) * F.silu(self.gate(x)))

    def mixing_flops(self, seq_len: int) -> float:
        return 7 * self.heads * self.head_dim * self.value_dim  # step by step: one decay and three multiply-adds


class Mamba2(nn.Module):
    """Mamba-2 (Dao and Gu, 2024, arXiv:2405.21060), with one group. `ops/ssd.py` has the recurrence.

    Args:
        width: Width of the input and the output.
        head_dim: Size of a head, P.
        state_size: Size of B and C, N; head_dim if not given.
        expand: The heads together span this many widths.
        taps: Length of the convolution over u, B and C.
    """

    unlimited_context = True

    def __init__(
        self, width: int, head_dim: int, state_size: int | None = None, expand: int = 2, taps: int = 4
    ) -> None:
        super().__init__()
        require_positive(head_dim=head_dim, state_size=state_size, expand=expand, taps=taps)
        inner = expand * width
        require(inner % head_dim == 0, f"expand x width ({inner}) must be a multiple of head_dim ({head_dim})")
        self.heads, self.head_dim, self.state_size = inner // head_dim, head_dim, state_size or head_dim
        self.value = nn.Linear(width, inner, bias=False)  # u
        self.bc = nn.Linear(width, 2 * self.state_size, bias=False)
        self.value_conv = ShortConv(inner, taps, bias=True)
        self.bc_conv = ShortConv(2 * self.state_size, taps, bias=True)
        self.rates = nn.Linear(width, self.heads, bias=False)  # τ
        self.log_a = nn.Parameter(torch.arange(1.0, self.heads + 1).log())
        self.step_bias = step_bias(self.heads)
        self.skip = nn.Parameter(torch.ones(self.heads))  # D
        self.gate = nn.Linear(width, inner, bias=False)  # z
        self.norm = RMSNorm(inner, eps=1e-5)
        self.out = nn.Linear(inner, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        u = self.value_conv(self.value(x), cache).unflatten(-1, (self.heads, -1))
        b, c = self.bc_conv(self.bc(x), cache).chunk(2, -1)
        step = F.softplus(self.rates(x).float() + self.step_bias)  # Δ
        state = cache[self].get("state") if cache else None
        y, state = ssd((u * step[..., None]).to(u.dtype), -self.log_a.float().exp() * step, b, c, state)
        if cache:
            cache[self]["state"] = state
        y = y.addcmul(u, self.skip[:, None].to(u.dtype)).flatten(2)
        return self.out(self.norm(y * F.silu(self.gate(x))))

    def mixing_flops(self, seq_len: int) -> float:
        return 5 * self.heads * self.head_dim * self.state_size  # step by step: one decay and two multiply-adds
