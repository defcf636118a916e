"""Attention as a mixer: over all earlier tokens, or over a sliding window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.errors import require, require_positive
from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.models.layers import AttentionWeights, attention_mask, causal_attention, rotary_at, with_past_keys
from lm_lightning.ops.chunks import split_time


class Attention(AttentionWeights):
    """GPT's attention, with QK-norm and rotary positions.

    Args:
        width: Width of the input and the output.
        head_dim: Size of a head, even. The heads together span the width.
        rope_theta: Base of the rotary wavelengths; null for no positions.
    """

    unlimited_context = False

    def __init__(self, width: int, head_dim: int, rope_theta: float | None = 10_000.0) -> None:
        require_positive(head_dim=head_dim, rope_theta=rope_theta)
        require(width % head_dim == 0, f"width ({width}) must be a multiple of head_dim ({head_dim})")
        require(head_dim % 2 == 0, f"head_dim must be even, not {head_dim}")
        super().__init__(width, width // head_dim, width // head_dim, head_dim)
        self.rope_theta = rope_theta

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        rotary = rotary_at(token_positions(x, cache), self.head_dim, self.rope_theta) if self.rope_theta else None
        q, k, v = self.project(x, rotary)
        return self.out(self.attend(q, k, v, cache).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        return causal_attention(q, *with_past_keys(cache, self, k, v), mask=attention_mask(q, cache))

    def mixing_flops(self, seq_len: int) -> float:
        return 2 * seq_len * self.heads * self.head_dim  # on average a token attends to half of the window


class SlidingAttention(Attention):
    """Attention in which a token sees only the last `window` tokens, itself included."""

    unlimited_context = True

    def __init__(self, width: int, head_dim: int, window: int, rope_theta: float | None = 10_000.0) -> None:
        super().__init__(width, head_dim, rope_theta)
        require_positive(window=window)
        self.window = window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        """Each block of queries attends to its own keys and the `window` before them, so the cost is linear in time."""
        batch, time = q.shape[:2]
        if cache is None and time <= self.window:
            return causal_attention(q, k, v)
        past, block = self.window, min(self.window, time)
        kv = torch.cat([k.to(v.dtype), v], 2)
        kv = cache.with_past(self, kv, past) if cache else F.pad(kv, (0, 0, 0, 0, past, 0))
        kv = F.pad(kv, (0, 0, 0, 0, 0, -time % block)).unfold(1, past + block, block)
        k, v = kv.movedim(-1, 2).flatten(0, 1).chunk(2, 2)  # (batch x blocks, past + block, heads, head_dim)

        offsets = torch.arange(-past, block, device=q.device)  # of each key from its block's first query
        distance = offsets[past:, None] - offsets
        firsts = token_positions(q, cache)[:, ::block].expand(batch, -1).reshape(-1, 1, 1, 1)
        mask = (distance >= 0) & (distance < self.window) & (firsts + offsets >= 0)
        y = causal_attention(split_time(q, block).flatten(0, 1), k, v, mask=mask)
        return y.unflatten(0, (batch, -1)).flatten(1, 2)[:, :time]

    def mixing_flops(self, seq_len: int) -> float:
        seen = min(self.window, seq_len)
        return 4 * seen * (1 - seen / (2 * seq_len)) * self.heads * self.head_dim
