"""A faster way to run packed documents through a `transformers` model on a CPU.

On a CPU, masked attention computes every score in a window, even those that the mask then hides. This layout saves
that work in three ways:

1. The rows of the batch are joined into one row, and their padding is left out.
2. If a document opens with the same tokens as the one before it, it leaves them out and attends to the earlier copy.
   So a system prompt is computed once, and so is the prompt of a preference pair.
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
    ids: Tensor  # (1, tokens): each document, without the opening that it shares with the one before it
    positions: Tensor  # (1, tokens)
    origins: Tensor  # (batch, time): where in that row each state of the packed batch is found
    blocks: list[Block]

    @classmethod
    def of(cls, ids: Tensor, documents: Tensor, dtype: torch.dtype) -> Self:
        flat, positions = ids.flatten(), token_positions(ids, None, documents).flatten()
        is_real = documents.flatten() != PADDING
        is_real[0] = True  # even a batch of nothing but padding needs a row
        lengths = ((positions == 0) & is_real).cumsum(0)[is_real].bincount()[1:]  # of each document

        is_kept, origins = torch.zeros_like(is_real), torch.zeros_like(flat)
        paths = []  # for each document, the places of all its tokens in the new row
        size, previous = 0, flat[:0]
        for tokens in is_real.nonzero()[:, 0].split(lengths.tolist()):
            most = min(len(tokens), len(previous))
            shared = int((flat[tokens[:most]] == flat[previous[:most]]).cumprod(0).sum())
            own = torch.arange(size, size + len(tokens) - shared)
            paths.append(torch.cat([origins[previous[:shared]], own]))
            origins[tokens], is_kept[tokens[shared:]] = paths[-1], True
            size, previous = size + len(own), tokens

        # A token is visible up to the last token of the last document that has it. Padding sees only itself.
        spare = (0, -size % TILE)  # oneDNN generates code for each new shape, so the row is padded to whole tiles
        places = torch.arange(size + spare[1])
        last_reader = places.clone()
        for path in paths:
            last_reader[path] = last_reader[path].clamp(min=path[-1])
        blocks = []
        for queries in places.split(BLOCK):
            blocks.append(masked_block((places <= queries[:, None]) & (queries[:, None] <= last_reader), dtype))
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
