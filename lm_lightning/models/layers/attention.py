"""Causal grouped-query attention and its key-value cache. Tensors are (batch, time, heads, head_dim)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.cache import Cache


def with_past_keys(cache: Cache | None, module: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values of every position so far: those that `module` has in the cache, then these."""
    if cache is None:
        return k, v
    return _appended(cache[module], "keys", k), _appended(cache[module], "values", v)


def _appended(slot: dict[str, Any], name: str, new: Tensor) -> Tensor:
    """The store keeps room ahead, so that a token does not copy all those before it."""
    store, start = slot.get(name, (new[:, :0], 0))
    end = start + new.shape[1]
    if end > store.shape[1] or store.requires_grad:  # a backward pass needs the earlier store as it was
        store = torch.cat([store[:, :start], new, new.new_empty(len(new), 32 + end // 4, *new.shape[2:])], 1)
    else:
        store[:, start:end] = new
    slot[name] = store, end
    return store[:, :end]


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """(queries, keys), true where a query may look. The queries are the last positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """The queries are the last positions of k and v, and each run of heads / kv_heads of them shares a key head."""
    queries, keys = q.shape[1], k.shape[1]
    # `is_causal` aligns the first query with the first key, so it is wrong after a cache.
    mask = causal_mask(queries, keys, q.device) if 1 < queries < keys else None
    return F.scaled_dot_product_attention(
        q.to(v.dtype).transpose(1, 2),
        k.to(v.dtype).transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=queries == keys,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)
