"""Multi-query attention with low-rank queries and output, partial RoPE, QK-norm, XSA and optionally DERF."""

import math

import torch
from torch import Tensor, nn

from lm_lightning.errors import require
from lm_lightning.models.cache import Cache
from lm_lightning.models.layers import RMSNorm, causal_attention, causal_mask, rotate, with_past_keys
from lm_lightning.models.spikewhale.weights import linear


class Derf(nn.Module):
    """DERF: causal attention with weights proportional to 1 + erf(α score + b). Each head learns its α and b."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(heads))
        self.bias = nn.Parameter(torch.zeros(heads))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            mask = causal_mask(q.shape[1], k.shape[1], q.device)
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
        scores = (q.transpose(1, 2) @ k.mT).float() / math.sqrt(q.shape[3])  # (batch, heads, queries, keys)
        scores = self.alpha[:, None, None] * scores + self.bias[:, None, None]
        # 1 + erf(s) = 2 Φ(√2 s). Use its logarithm, because erf rounds to -1 for every score below about -4.
        weights = torch.special.log_ndtr(math.sqrt(2) * scores).where(mask, -math.inf).softmax(-1)
        return (weights.to(v.dtype) @ v).transpose(1, 2)


def exclude_self(y: Tensor, v: Tensor) -> Tensor:
    """XSA (arXiv:2603.09078): y_t - (y_t · u) u for each head, where u is the unit vector along v_t."""
    own = v.float()[:, :, :, None]  # (batch, time, kv_heads, 1, head_dim)
    own = own / (torch.linalg.vector_norm(own, dim=-1, keepdim=True) + 1e-8)
    grouped = y.float().unflatten(2, (v.shape[2], -1))
    return grouped.addcmul(-(grouped * own).sum(-1, keepdim=True), own).flatten(2, 3).to(y.dtype)


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        q_rank: int,
        o_rank: int,
        *,
        qk_norm: bool,
        xsa: bool,
        derf: bool,
    ) -> None:
        super().__init__()
        require(heads % kv_heads == 0, f"heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
        require(head_dim % 2 == 0, f"head_dim must be even, not {head_dim}")
        self.head_dim, self.xsa = head_dim, xsa
        inner = heads * head_dim
        self.query = (
            nn.Sequential(linear(width, q_rank), RMSNorm(q_rank), linear(q_rank, inner))
            if q_rank
            else linear(width, inner)
        )
        self.key, self.value = linear(width, kv_heads * head_dim), linear(width, kv_heads * head_dim)
        self.q_norm, self.k_norm = (RMSNorm(head_dim) if qk_norm else nn.Identity() for _ in "qk")
        self.derf = Derf(heads) if derf else None
        self.output = nn.Sequential(linear(inner, o_rank), linear(o_rank, width)) if o_rank else linear(inner, width)

    def forward(self, h: Tensor, rotary: Tensor | None, mask: Tensor | None, cache: Cache | None) -> Tensor:
        q, k, v = (project(h).unflatten(-1, (-1, self.head_dim)) for project in (self.query, self.key, self.value))
        q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = rotate(q, rotary), rotate(k, rotary)
        attend = causal_attention if self.derf is None else self.derf
        y = attend(q, *with_past_keys(cache, self, k, v), mask=mask)
        return self.output((exclude_self(y, v) if self.xsa else y).flatten(2))
