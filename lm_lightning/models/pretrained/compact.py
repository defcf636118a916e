"""Run packed documents through a `transformers` model on a CPU, without the work that a masked window wastes.

The batch becomes one row with no padding. The opening that all its documents share, such as a system prompt, appears
in it once. Attention then runs a document at a time, so its cost does not grow with the window.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.batch import PADDING
from lm_lightning.models.cache import token_positions
from lm_lightning.models.layers import causal_mask

NAME = "sdpa_by_document"


@dataclass
class Layout:
    ids: Tensor  # (1, tokens): the first document, then each other one without the shared opening
    positions: Tensor  # (1, tokens)
    origins: Tensor  # (batch, time): where in that row each state of the packed batch is found
    shared: int  # the length of the opening
    lengths: list[int]  # of each document's part of the row
    masks: list[Tensor | None]  # for each part: (its length, shared + its length), or None for the causal rule

    @classmethod
    def of(cls, ids: Tensor, documents: Tensor) -> Self:
        flat, positions = ids.flatten(), token_positions(ids, None, documents).flatten()
        is_real = documents.flatten() != PADDING
        is_real[0] = True  # even a batch of nothing but padding needs a row
        starts = ((positions == 0) & is_real).nonzero()[:, 0]
        number = ((positions == 0) & is_real).cumsum(0) - 1
        lengths = number[is_real].bincount()
        openings = flat[starts[:, None] + torch.arange(int(lengths.min()) - 1)]  # each keeps a token of its own
        shared = int((openings == openings[0]).all(0).cumprod(0).sum())
        is_kept = is_real & ((number == 0) | (positions >= shared))
        origins = torch.where(is_kept, is_kept.cumsum(0) - 1, positions * is_real)
        own = [int(lengths[0]), *(lengths[1:] - shared).tolist()]
        masks = [None, *(_additive(causal_mask(n, shared + n, ids.device)) if shared else None for n in own[1:])]
        return cls(flat[None, is_kept], positions[None, is_kept], origins.view_as(ids), shared, own, masks)


def _additive(mask: Tensor) -> Tensor:
    """Made once for all layers. Attention would otherwise convert, and keep, a copy in each."""
    return torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)


def register() -> None:
    """Offer `transformers` the attention implementation `NAME`: its own SDPA, unless the call has a `layout`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    sdpa = AttentionInterface()["sdpa"]

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, layout: Any = None, **options: Any) -> Any:
        if layout is None:
            return sdpa(module, q, k, v, *args, **options)
        return _attend(layout, q, k, v, options.get("dropout", 0.0), options.get("scaling")), None

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def _attend(layout: Layout, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
    """q, k and v are (1, heads, tokens, head_dim), and the result is (1, tokens, heads, head_dim)."""
    queries, keys, values = (x.split(layout.lengths, 2) for x in (q, k, v))
    opening = keys[0][:, :, : layout.shared], values[0][:, :, : layout.shared]
    outputs = []
    for query, key, value, mask in zip(queries, keys, values, layout.masks, strict=True):
        if mask is not None:
            key, value = torch.cat([opening[0], key], 2), torch.cat([opening[1], value], 2)
            mask = mask.to(query.dtype)
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)
