"""GPT: the transformer baseline that the other architectures are compared with.

It differs from Llama in four ways: QK-norm, a squared ReLU by default, output projections that start at zero, and
rotary pairs of adjacent entries. One linear layer computes queries, keys and values, and one both inputs of SwiGLU.
Value embeddings are an option, in the form that nanochat takes from modded-nanogpt.
"""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.errors import require, require_fraction, require_positive
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.models.layers import (
    AttentionWeights,
    FeedForward,
    RMSNorm,
    attention_mask,
    causal_attention,
    rotary_at,
    with_past_keys,
)


class ValueEmbedding(nn.Module):
    """What is added to the values of head h: 3 sigmoid(g_h · x[:12]) E[token]_h."""

    def __init__(self, vocab_size: int, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocab_size, heads * head_dim)
        self.gate = nn.Linear(min(12, width), heads, bias=False)
        nn.init.uniform_(self.table.weight, -((3 / width) ** 0.5), (3 / width) ** 0.5)
        nn.init.uniform_(self.gate.weight, 0, 0.02)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        gates = 3 * self.gate(x[..., : self.gate.in_features]).sigmoid()  # (batch, time, heads)
        return gates[..., None] * self.table(ids).unflatten(-1, (gates.shape[-1], -1))


class Attention(AttentionWeights):
    def __init__(self, width: int, heads: int, kv_heads: int, head_dim: int, qk_norm: bool) -> None:
        super().__init__(width, heads, kv_heads, head_dim, qk_norm)
        self.value_embedding: ValueEmbedding | None = None

    def forward(
        self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: Cache | None, ids: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.project(x, rotary)
        if self.value_embedding is not None:
            v = v + self.value_embedding(x, ids).to(v.dtype)
        k, v = with_past_keys(cache, self, k, v)
        return self.out(causal_attention(q, k, v, mask=mask).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention, feed_forward: FeedForward, dropout: float) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(width)
        self.attention = attention
        self.feed_forward_norm = RMSNorm(width)
        self.feed_forward = feed_forward
        self.dropout = nn.Dropout(dropout)
        nn.init.zeros_(feed_forward.down.weight)

    def forward(
        self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: Cache | None, ids: Tensor | None = None
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotary, mask, cache, ids))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class BigramEmbedding(nn.Module):
    """Embeds the hash of each token and the one before it. Saved weights depend on this exact hash."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, width)
        nn.init.zeros_(self.table.weight)

    def forward(self, ids: Tensor, cache: Cache | None, documents: Tensor | None = None) -> Tensor:
        tokens = cache.with_past(self, ids + 1, 1) if cache else F.pad(ids + 1, (1, 0))  # 0 marks the start
        before = tokens[:, :-1] if documents is None else tokens[:, :-1] * (token_positions(ids, None, documents) > 0)
        mixed = (before * 1_000_003 + tokens[:, 1:]) * 1_103_515 % (2**31 - 1)
        return self.table((mixed ^ (mixed >> 13)) % self.table.num_embeddings)


class GPT(LanguageModel):
    """A pre-norm transformer with rotary positions and grouped-query attention.

    Args:
        width: Width of the residual stream.
        layers: Number of blocks.
        heads: Query heads.
        kv_heads: Key and value heads, a divisor of heads; as many as heads if not given.
        head_dim: Size of a head, even; width / heads if not given.
        ffn_width: Inner width of the feed-forward; if not given, 4 x width for relu2 and 3 x width for swiglu.
        activation: Activation of the feed-forward.
        qk_norm: Normalise queries and keys.
        rope_theta: Base of the rotary wavelengths.
        tie_head: Use the embedding as the head.
        bigram_rows: Rows of a hashed embedding of token pairs, added to the token embedding; 0 turns it off.
        logit_softcap: If given as c, the logits become c tanh(logits / c).
        dropout: Dropout on the embedding and on each residual branch.
        value_embeddings: Give every second block, the last included, an embedding table for its values.
    """

    uses_cache = True

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        width: int = 256,
        layers: int = 4,
        heads: int = 4,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        ffn_width: int | None = None,
        activation: Literal["relu2", "swiglu"] = "relu2",
        qk_norm: bool = True,
        rope_theta: float = 10_000.0,
        tie_head: bool = False,
        bigram_rows: int = 0,
        logit_softcap: float | None = None,
        dropout: float = 0.0,
        value_embeddings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(vocab_size, seq_len, **kwargs)
        require_positive(width=width, layers=layers, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        require_positive(ffn_width=ffn_width, rope_theta=rope_theta, logit_softcap=logit_softcap)
        require(
            head_dim or width % heads == 0, f"heads ({heads}) must divide width ({width}), unless head_dim is given"
        )
        kv_heads = kv_heads or heads
        head_dim = head_dim or width // heads
        gated = activation == "swiglu"
        require(heads % kv_heads == 0, f"kv_heads ({kv_heads}) must divide heads ({heads})")
        require(head_dim % 2 == 0, f"head_dim (width / heads, if not given) must be even, not {head_dim}")
        require(activation in ("relu2", "swiglu"), f"activation must be relu2 or swiglu, not {activation}")
        require(bigram_rows >= 0, f"bigram_rows must be 0 or more, not {bigram_rows}")
        require_fraction(dropout=dropout)
        self.heads, self.head_dim, self.rope_theta = heads, head_dim, rope_theta
        self.logit_softcap = logit_softcap

        self.embedding = nn.Embedding(vocab_size, width)
        self.bigram = BigramEmbedding(bigram_rows, width) if bigram_rows else None
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(
                width,
                Attention(width, heads, kv_heads, head_dim, qk_norm),
                FeedForward(width, ffn_width or (3 if gated else 4) * width, gated),
                dropout,
            )
            for _ in range(layers)
        )
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tie_head:  # keep it small: at first each token predicts itself, with a logit of width x std
            self.head.weight = self.embedding.weight
            nn.init.normal_(self.embedding.weight, std=min(0.02, 4 / width))
        if value_embeddings:
            for block in list(self.blocks)[::-2]:
                block.attention.value_embedding = ValueEmbedding(vocab_size, width, kv_heads, head_dim)  # type: ignore[union-attr]

    def hidden(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Tensor:
        x = self.embedding(ids)
        x = self.dropout(x if self.bigram is None else x + self.bigram(ids, cache, documents))
        rotary = rotary_at(token_positions(ids, cache, documents), self.head_dim, self.rope_theta)
        mask = attention_mask(ids, cache, documents)
        for block in self.blocks:
            x = block(x, rotary, mask, cache, ids)
        return self.norm(x)

    def mixing_flops(self, seq_len: int) -> float:
        """Attention's two matmuls. On average a token attends to half of the window."""
        return 2 * seq_len * self.heads * self.head_dim * self.hparams["layers"]
