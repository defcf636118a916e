"""Causal grouped-query attention and its key-value cache. q, k and v are (batch, time, heads, head_dim)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.ops.attention import block_attention, causal_blocks
from lm_lightning.ops.modes import is_eager_cpu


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
