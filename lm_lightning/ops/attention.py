"""Attention on a CPU, as plain matmuls over one block of queries at a time.

In bfloat16 this is two to three times as fast as torch's CPU kernel, which gains nothing from AVX512-BF16. A block
reads only the tiles of keys that it may attend to.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCK = 128  # queries in a block
TILE = 64  # keys in a tile
KEPT_TILES = 8  # a block with more recomputes its probabilities in the backward pass, so that memory stays linear
LARGEST_SCORE = 16  # up to here, bfloat16 rounds a score by at most 0.03. Pythia's scores reach the thousands


class Block(NamedTuple):
    tiles: Sequence[int]  # the tiles that hold a key for any of its queries
    bias: Tensor  # (queries, n): added to the scores of its last n keys; -inf where a query may not attend


def causal_blocks(time: int, dtype: torch.dtype) -> list[Block]:
    """The blocks in which each position attends to itself and to all earlier ones."""
    triangle = torch.full((BLOCK, BLOCK), -torch.inf, dtype=dtype).triu(1)
    blocks = []
    for start in range(0, time, BLOCK):
        size = min(BLOCK, time - start)
        blocks.append(Block(range(-(-(start + size) // TILE)), triangle[:size, :size]))
    return blocks


def masked_block(mask: Tensor, dtype: torch.dtype) -> Block:
    """The block for a (queries, keys) mask that is true where a query may attend. The keys fill whole tiles."""
    tiled = mask.unflatten(1, (-1, TILE))
    tiles = tiled.any(2).any(0).nonzero()[:, 0]
    return Block(tiles.tolist(), torch.where(tiled[:, tiles].flatten(1), 0, -torch.inf).to(dtype))


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """q, k and v are (batch, time, heads, head_dim). Adjacent query heads share a key-value head."""
    kv_heads, head_dim = k.shape[2:]
    q = q.to(v.dtype) * (scale or head_dim**-0.5)
    queries = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).split(BLOCK, 2)  # (batch, kv_heads, BLOCK, group, dim)
    keys, values = (x.to(v.dtype).transpose(1, 2).split(TILE, 2) for x in (k, v))  # (batch, kv_heads, TILE, dim)

    def attend(query: Tensor, block: Block) -> Tensor:
        key, value = (torch.cat([tiles[n] for n in block.tiles], 2) for tiles in (keys, values))
        rows = query.flatten(2, 3)

        def masked(scores: Tensor) -> Tensor:
            # Adding a constant changes no gradient, so autograd need not see it.
            scores.detach().unflatten(2, query.shape[2:4])[..., -block.bias.shape[1] :].add_(block.bias[:, None])
            return scores

        scores = masked(rows @ key.mT)
        if scores.dtype != torch.float32:
            top = scores.detach().amax(-1, keepdim=True)
            if top.abs().max() > LARGEST_SCORE:
                # The matmul sums in float32. So subtracting the top score inside it keeps the differences exact.
                centred = torch.baddbmm(-top.flatten(0, 1), rows.flatten(0, 1), key.flatten(0, 1).mT)
                scores = masked(centred.view_as(scores))
        y = F.dropout(scores.softmax(-1), dropout) @ value
        return y.unflatten(2, query.shape[2:4]).transpose(1, 2)

    outputs = []
    for query, block in zip(queries, blocks, strict=True):
        if len(block.tiles) > KEPT_TILES:
            outputs.append(checkpoint(attend, query, block, use_reentrant=False))
        else:
            outputs.append(attend(query, block))
    return torch.cat(outputs, 1).flatten(2, 3)
