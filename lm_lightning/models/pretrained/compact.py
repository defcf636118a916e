"""A faster way to run packed documents through a `transformers` model on a CPU.

On a CPU, masked attention computes every score in a window, even those that the mask then hides. This layout saves
that work in three ways:

1. The rows of the batch are joined into one row, and their padding is left out.
2. If all documents open with the same tokens, such as a system prompt, only the first document keeps them.
   The other documents attend to that copy.
3. Attention runs on one block of queries at a time, and reads only the keys that this block may see.

Each document gets the same hidden states as it would get alone.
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
        is_start = (positions == 0) & is_real
        starts = is_start.nonzero()[:, 0]
        number = is_start.cumsum(0) - 1  # of each token's document
        shortest = int(number[is_real].bincount().min())

        # Count the opening tokens that all documents share. Each document keeps at least one token of its own.
        openings = flat[starts[:, None] + torch.arange(shortest - 1)]
        shared = int((openings == openings[0]).all(0).cumprod(0).sum())
        is_kept = is_real & ((number == 0) | (positions >= shared))
        origins = torch.where(is_kept, is_kept.cumsum(0) - 1, positions * is_real)

        # oneDNN generates code for each new shape, so the row is padded to whole tiles.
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
