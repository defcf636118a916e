"""Layers that several architectures share: a norm, a feed-forward, rotary positions and causal attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.ops.attention import block_attention, causal_blocks
from lm_lightning.ops.modes import is_eager_cpu
from lm_lightning.ops.norm import rms_norm


class RMSNorm(nn.Module):
    """weight * x / sqrt(mean(x²) + eps). Unlike `nn.RMSNorm`, it casts the weight to x's dtype under autocast."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class FeedForward(nn.Module):
    """down(relu(up x)²). If `gated`, SwiGLU: down(silu(gate) * value), where `up` outputs the gate, then the value."""

    def __init__(self, width: int, inner: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        self.up = nn.Linear(width, 2 * inner if gated else inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x)
        if not self.gated:
            return self.down(F.relu(h).square())
        gate, value = h.chunk(2, -1)
        return self.down(F.silu(gate) * value)


# Rotary positions (RoFormer, arXiv:2104.09864)


def rotary_at(positions: Tensor, size: int, theta: float) -> Tensor:
    """The cosine and sine of t * theta^(-2j / size), for each position t and pair j: (..., time, 1, size / 2, 2).

    Call this once in each forward pass. A buffer would be rounded to 16 bits along with the weights under `bf16-true`.
    """
    frequencies = theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / -size)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotary_table(start: int, length: int, size: int, theta: float, device: torch.device) -> Tensor:
    """`rotary_at` for `length` consecutive positions from `start`."""
    return rotary_at(torch.arange(start, start + length, device=device), size, theta)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotate the last `size` entries of each head of x, which is (batch, time, heads, head_dim), in float32.

    A pair is entries (2j, 2j + 1), which can be viewed as a complex number. Llama pairs (j, j + size / 2) instead.
    """
    unrotated = x.shape[-1] - 2 * table.shape[-2]
    if unrotated:
        first, last = x.split([unrotated, x.shape[-1] - unrotated], -1)
        return torch.cat([first, rotate(last.contiguous(), table)], -1)
    pairs = x.to(torch.promote_types(x.dtype, table.dtype)).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor generates no kernels for complex numbers
        (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return rotated.flatten(-2).to(x.dtype)


# Causal grouped-query attention and its key-value cache. q, k and v are (batch, time, heads, head_dim).


class AttentionWeights(nn.Module):
    """The projections of an attention layer, with QK-norm. A subclass writes `forward`."""

    def __init__(self, width: int, heads: int, kv_heads: int, head_dim: int, qk_norm: bool = True) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * head_dim, bias=False)
        self.qk_norm = RMSNorm(head_dim) if qk_norm else nn.Identity()  # one gain for queries and keys
        self.out = nn.Linear(heads * head_dim, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def project(self, x: Tensor, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v."""
        qk, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split([self.heads + self.kv_heads, self.kv_heads], 2)
        qk = self.qk_norm(qk)
        if rotary is not None:
            qk = rotate(qk, rotary)
        q, k = qk.split([self.heads, self.kv_heads], 2)
        return q, k, v


def head_count(width: int) -> int:
    """Heads of about 32, 64 or 128 channels as the width grows. A head's size is even, and best a multiple of 8."""
    wanted = 32 if width < 192 else 64 if width < 768 else 128

    def misfit(size: int) -> float:
        return abs(math.log(size / wanted)) + 0.5 * bool(size % 8)

    return width // min((size for size in range(2, width + 1, 2) if width % size == 0), key=misfit, default=width)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, mask: Tensor | None = None) -> Tensor:
    """Each group of heads / kv_heads adjacent query heads shares a key-value head.

    The queries are the last positions of k and v. A boolean `mask`, true where a query may attend, replaces that rule.
    """
    queries, keys = q.shape[1], k.shape[1]
    if mask is None and queries == keys and v.dtype == torch.bfloat16 and is_eager_cpu(v):
        return block_attention(q, k, v, causal_blocks(keys, v.dtype), dropout)
    if mask is None and 1 < queries < keys:  # `is_causal` would align the first query with the first key
        mask = causal_mask(queries, keys, q.device)
    group = q.shape[2] // k.shape[2]
    if group > 1 and v.is_cuda and (mask is not None or not _has_flash_attention(v.dtype)):
        # Of CUDA's kernels only flash attention shares heads. Without it, torch would hold all the scores at once.
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    return F.scaled_dot_product_attention(
        q.to(v.dtype).transpose(1, 2),
        k.to(v.dtype).transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None and queries == keys,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


@torch.compiler.assume_constant_result
def _has_flash_attention(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0)


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """(queries, keys), true where a query may attend. The queries are the last positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def attention_mask(ids: Tensor, cache: Cache | None, documents: Tensor | None = None) -> Tensor | None:
    """(batch, 1, queries, keys) for packed documents, or for a cache whose rows differ in length.

    None where the causal rule is enough.
    """
    if documents is not None:
        return (documents[:, :, None] == documents[:, None]).tril()[:, None]
    if cache is None or cache.shortfall is None:
        return None
    keys = torch.arange(cache.position + ids.shape[1], device=ids.device)
    return keys <= token_positions(ids, cache)[:, None, :, None]


def with_past_keys(cache: Cache | None, module: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Add k and v to the module's cache, and return the keys and values of all positions so far."""
    if cache is None:
        return k, v
    return _append(cache, module, "keys", k), _append(cache, module, "values", v)


def _append(cache: Cache, module: nn.Module, name: str, new: Tensor) -> Tensor:
    buffer, start = cache[module].get(name, (new[:, :0], 0))
    end = start + new.shape[1]
    if end > buffer.shape[1] or buffer.requires_grad:  # autograd needs the old buffer unchanged
        spare = 32 + end // 4  # so that most tokens are written in place
        buffer = F.pad(buffer[:, :start], (0, 0, 0, 0, 0, new.shape[1] + spare))
    if cache.shortfall is None:
        buffer[:, start:end] = new
    else:
        buffer.scatter_(1, token_positions(new, cache)[..., None, None].expand_as(new), new)
    cache[module][name] = buffer, end
    return buffer[:, :end]
