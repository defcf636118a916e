"""Engram (arXiv:2601.07372): an embedding table indexed by hashes of the last few token ids."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.models.spikewhale.weights import linear

PRIME = 2**31 - 1


def ngram_hashes(ids: Tensor, order: int, heads: int) -> Tensor:
    """Hash each n-gram: (batch, order - 1 + time) ids to (batch, time, heads). Saved weights depend on this hash."""
    state = 1 + order + 16 * torch.arange(heads, device=ids.device)
    for token in ids.unfold(1, order, 1).split(1, -1):
        state = (state + token + 1) * 48271 % PRIME
        state = (state ^ (state >> 15)) * 1103515245 % PRIME
    return state


class Engram(nn.Module):
    """m ⊙ γ ⊙ (1 + erf(α ⊙ gate([m; e]) + b)) / 2, for the projected n-gram memory m and the token embedding e."""

    def __init__(self, width: int, rows: int, row_width: int, heads: int, orders: int) -> None:
        super().__init__()
        self.rows, self.heads, self.orders = rows, heads, orders
        self.tables = nn.Embedding(heads * rows, row_width)  # one table for each head, concatenated
        nn.init.normal_(self.tables.weight, std=0.01)
        self.up = linear(row_width, width, std=row_width**-0.5)
        self.gate = linear(2 * width, width)
        self.gate.bias = nn.Parameter(torch.zeros(width))
        self.alpha = nn.Parameter(torch.ones(width))
        self.gamma = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.full((width,), -1.0))

    def forward(self, ids: Tensor, embedded: Tensor, cache: Cache | None, documents: Tensor | None = None) -> Tensor:
        memory = self.up(self.look_up(ids, cache, documents))
        gate = self.gate(torch.cat([memory.to(embedded.dtype), embedded], -1))
        return memory * (self.gamma / 2) * (1 + torch.erf(self.bias.addcmul(self.alpha, gate)))

    def look_up(self, ids: Tensor, cache: Cache | None, documents: Tensor | None = None) -> Tensor:
        """At each position, the mean of the rows of all n-grams that end there."""
        back, positions = self.orders - 1, token_positions(ids, cache, documents)
        # (batch, time, orders, 1): false for an n-gram that would begin before the text does
        complete = positions[..., None, None] >= torch.arange(self.orders, device=ids.device)[:, None]
        ids = cache.with_past(self, ids, back) if cache else F.pad(ids, (back, 0))
        hashes = [ngram_hashes(ids[:, back - order :], order + 1, self.heads) for order in range(self.orders)]
        rows = torch.stack(hashes, 2) % self.rows + self.rows * torch.arange(self.heads, device=ids.device)
        found = self.tables(rows).mean(3)  # (batch, time, orders, row_width)
        return (found * complete).sum(2) / complete.sum(2)
