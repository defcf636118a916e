"""Engram (arXiv:2601.07372): a memory that is looked up by hashes of the last few token ids."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.cache import Cache
from lm_lightning.models.spikewhale.weights import linear

PRIME = 2**31 - 1


def ngram_hashes(ids: Tensor, order: int, heads: int) -> Tensor:
    """(batch, time, heads) hashes of each run of `order` ids in (batch, order - 1 + time). Saved weights rely on it."""
    state = 1 + order + 16 * torch.arange(heads, device=ids.device)
    for token in ids.unfold(1, order, 1).split(1, -1):
        state = (state + token + 1) * 48271 % PRIME
        state = (state ^ (state >> 15)) * 1103515245 % PRIME
    return state


class Engram(nn.Module):
    def __init__(self, width: int, rows: int, row_width: int, heads: int, orders: int) -> None:
        super().__init__()
        self.rows, self.heads, self.orders = rows, heads, orders
        self.tables = nn.Embedding(heads * rows, row_width)  # one after another
        nn.init.normal_(self.tables.weight, std=0.01)
        self.up = linear(row_width, width, std=row_width**-0.5)
        self.gate = linear(2 * width, width)
        self.gate.bias = nn.Parameter(torch.zeros(width))
        self.alpha, self.gamma = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.full((width,), -1.0))

    def forward(self, ids: Tensor, embedded: Tensor, cache: Cache | None) -> Tensor:
        memory = self.up(self.recall(ids, cache))
        gate = self.gate(torch.cat([memory.to(embedded.dtype), embedded], -1))
        return memory * (self.gamma / 2) * (1 + torch.erf(self.bias.addcmul(self.alpha, gate)))

    def recall(self, ids: Tensor, cache: Cache | None) -> Tensor:
        """The mean of the rows of every n-gram that ends at each position and does not begin before the start."""
        back, start, time = self.orders - 1, cache.position if cache else 0, ids.shape[1]
        ids = cache.with_past(self, ids, back) if cache else F.pad(ids, (back, 0))
        hashes = [ngram_hashes(ids[:, back - order :], order + 1, self.heads) for order in range(self.orders)]
        rows = torch.stack(hashes, 2) % self.rows + self.rows * torch.arange(self.heads, device=ids.device)
        found = self.tables(rows).mean(3)  # (batch, time, orders, row_width)
        whole = found.new_ones(time, self.orders).tril(start)[..., None]
        return (found * (whole / whole.sum(1, keepdim=True))).sum(2)
