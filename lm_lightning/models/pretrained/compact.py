"""Run packed documents through a `transformers` model on a CPU, without the work that a masked window wastes.

The batch becomes one row with almost no padding. The opening that all its documents share, such as a system prompt,
appears in it once. Each block of queries reads only its own documents, so attention costs no more in a
longer window.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.batch import PADDING
from lm_lightning.models.cache import token_positions
from lm_lightning.ops.attention import BLOCK, TILE, Block, block_attention, masked_block

NAME = "sdpa_by_document"


@dataclass
class Layout:
    ids: Tensor  # (1, tokens): the first document, then each other one without the shared opening
    positions: Tensor  # (1, tokens)
    origins: Tensor  # (batch, time): where in that row each state of the packed batch is found
    blocks: list[Block]

    @classmethod
    def of(cls, ids: Tensor, documents: Tensor, dtype: torch.dtype) -> Self:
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

        # Padding the row to whole tiles also keeps the shapes few. oneDNN generates code for each one.
        spare = (0, -int(is_kept.sum()) % TILE)
        number = F.pad(number[is_kept], spare, value=PADDING)
        places = torch.arange(len(number))
        blocks = []
        for queries in places.split(BLOCK):
            is_visible = (number[queries, None] == number) | (places < shared)
            blocks.append(masked_block(is_visible & (places <= queries[:, None]), dtype))
        row, row_positions = F.pad(flat[is_kept], spare), F.pad(positions[is_kept], spare)
        return cls(row[None], row_positions[None], origins.view_as(ids), blocks)


def register() -> None:
    """Offer `transformers` the attention implementation `NAME`: its own SDPA, unless the call has a `layout`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    sdpa = AttentionInterface()["sdpa"]

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, layout: Any = None, **options: Any) -> Any:
        if layout is None:
            return sdpa(module, q, k, v, *args, **options)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # from (1, heads, tokens, head_dim)
        return block_attention(q, k, v, layout.blocks, options.get("dropout", 0.0), options.get("scaling")), None

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
