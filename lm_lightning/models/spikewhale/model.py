"""SpikeWhale's blocks, options and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.batch import IGNORE, Features
from lm_lightning.errors import require, require_fraction, require_positive
from lm_lightning.models.base import LanguageModel
from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.models.layers import RMSNorm, attention_mask, rotary_at
from lm_lightning.models.spikewhale.attention import Attention
from lm_lightning.models.spikewhale.engram import Engram
from lm_lightning.models.spikewhale.experts import Experts, Routing
from lm_lightning.models.spikewhale.streams import (
    ManifoldConnection,
    Residual,
    StaticConnection,
    Streams,
    weighted_sum,
    write,
)
from lm_lightning.models.spikewhale.weights import STD, linear, swiglu


class Block(nn.Module):
    def __init__(
        self, width: int, attention: Attention, ffn: nn.Module, connections: list[nn.Module], dropout: float
    ) -> None:
        super().__init__()
        self.attention_connection, self.ffn_connection = connections
        self.attention_norm = RMSNorm(width)
        self.attention = attention
        self.ffn_norm = RMSNorm(width)
        self.ffn = ffn
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, streams: Streams, rotary: Tensor | None, mask: Tensor | None, hashes: Tensor | None, cache: Cache | None
    ) -> tuple[Streams, Routing | None]:
        h, streams, post = self.attention_connection(streams)
        streams = write(streams, post, self.dropout(self.attention(self.attention_norm(h), rotary, mask, cache)))
        h, streams, post = self.ffn_connection(streams)
        h = self.ffn_norm(h)
        y, routing = self.ffn(h, hashes) if isinstance(self.ffn, Experts) else (self.ffn(h), None)
        return write(streams, post, self.dropout(y)), routing


class SpikeWhale(LanguageModel):
    """A transformer with experts, hyper-connections, an n-gram memory and multi-token prediction.

    Args:
        width: Width of each residual stream.
        layers: Number of blocks.
        heads: Query heads.
        kv_heads: Key and value heads; 1 is multi-query attention.
        head_dim: Size of each head, even.
        rope_dim: How many of a head's last entries rotate with the position: an even number, about half if not given.
        rope_theta: Base of the rotary wavelengths.
        q_rank: Bottleneck of the queries: max(32, width / 4) if not given, and 0 for none.
        o_rank: Bottleneck of the attention output: max(32, width / 8) if not given, and 0 for none.
        qk_norm: RMS-normalise queries and keys.
        xsa: Subtract from each attention output its component along the position's own value.
        derf: Attend with weights 1 + erf(score) instead of exp(score). Needs memory quadratic in the window.
        ffn_width: Inner width of one expert; width if not given.
        experts: Routed experts in each block; 0 leaves one plain SwiGLU.
        active_experts: Routed experts for each token; min(2, experts) if not given.
        shared_experts: Experts that process every token.
        hash_layers: Number of leading blocks that choose experts by token id.
        streams: Parallel residual streams; 1 turns hyper-connections off.
        static_streams: Read and write the streams with the same weights for every token, which is cheaper than mHC.
        engram_rows: Rows of each n-gram table; 0 turns Engram off.
        engram_width: Width of a row.
        engram_heads: Number of tables.
        engram_order: The longest n-gram.
        mtp_heads: Extra heads, used only in training, that predict the tokens after the next.
        mtp_weight: Weight of their mean cross-entropy in the loss.
        balance_weight: Weight of the experts' balance loss.
        z_loss: Weight of the mean of logsumexp(logits)².
        tie_head: Use the embedding as the head.
        dropout: Dropout on each residual branch.
    """

    uses_cache = True

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        width: int = 256,
        layers: int = 4,
        heads: int = 4,
        kv_heads: int = 1,
        head_dim: int = 32,
        rope_dim: int | None = None,
        rope_theta: float = 10000.0,
        q_rank: int | None = None,
        o_rank: int | None = None,
        qk_norm: bool = True,
        xsa: bool = True,
        derf: bool = False,
        ffn_width: int | None = None,
        experts: int = 4,
        active_experts: int | None = None,
        shared_experts: int = 1,
        hash_layers: int = 1,
        streams: int = 2,
        static_streams: bool = False,
        engram_rows: int = 4096,
        engram_width: int = 48,
        engram_heads: int = 2,
        engram_order: int = 3,
        mtp_heads: int = 0,
        mtp_weight: float = 0.3,
        balance_weight: float = 0.01,
        z_loss: float = 1e-4,
        tie_head: bool = False,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(vocab_size, seq_len, **kwargs)
        require_positive(width=width, layers=layers, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        require_positive(rope_theta=rope_theta, ffn_width=ffn_width, active_experts=active_experts, streams=streams)
        require_positive(engram_width=engram_width, engram_heads=engram_heads, engram_order=engram_order)
        _refuse_negative(q_rank=q_rank, o_rank=o_rank, experts=experts, shared_experts=shared_experts)
        _refuse_negative(hash_layers=hash_layers, engram_rows=engram_rows, mtp_heads=mtp_heads)
        _refuse_negative(mtp_weight=mtp_weight, balance_weight=balance_weight, z_loss=z_loss)
        rope_dim = head_dim // 4 * 2 if rope_dim is None else rope_dim
        q_rank = max(32, width // 4) if q_rank is None else q_rank
        o_rank = max(32, width // 8) if o_rank is None else o_rank
        inner = ffn_width or width
        active = active_experts or min(2, experts)
        require(
            rope_dim in range(0, head_dim + 1, 2),
            f"rope_dim must be an even number from 0 to head_dim ({head_dim}), not {rope_dim}",
        )
        require(active <= experts or not experts, f"active_experts ({active}) cannot exceed experts ({experts})")
        require(hash_layers <= layers, f"hash_layers ({hash_layers}) cannot exceed layers ({layers})")
        require_fraction(dropout=dropout)
        self.rope_dim, self.rope_theta = rope_dim, rope_theta
        self.streams, self.hash_layers = streams, hash_layers
        self.mtp_weight, self.balance_weight, self.z_loss = mtp_weight, balance_weight, z_loss
        self._attention_width = layers * heads * head_dim

        def connection(index: int) -> nn.Module:
            if streams == 1:
                return Residual()
            return StaticConnection(streams, index) if static_streams else ManifoldConnection(width, streams, index)

        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=STD)
        self.engram = Engram(width, engram_rows, engram_width, engram_heads, engram_order) if engram_rows else None
        self.blocks = nn.ModuleList(
            Block(
                width,
                Attention(width, heads, kv_heads, head_dim, q_rank, o_rank, qk_norm=qk_norm, xsa=xsa, derf=derf),
                Experts(width, inner, experts, active, shared_experts) if experts else swiglu(width, inner),
                [connection(2 * layer), connection(2 * layer + 1)],
                dropout,
            )
            for layer in range(layers)
        )
        self.merge = nn.Parameter(torch.zeros(streams)) if streams > 1 else None
        self.norm = RMSNorm(width)
        self.head = linear(width, vocab_size)
        if tie_head:
            self.head.weight = self.embedding.weight
        self.mtp = nn.ModuleList(linear(width, width, std=0) for _ in range(mtp_heads))

    def hidden(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Features:
        x = self.embedding(ids)
        if self.engram is not None:
            x = x + self.engram(ids, x, cache, documents)
        positions = token_positions(ids, cache, documents)
        rotary = rotary_at(positions, self.rope_dim, self.rope_theta) if self.rope_dim else None
        mask = attention_mask(ids, cache, documents)
        streams = [x.clone() for _ in range(self.streams)]  # a compiled block must not get the same tensor twice
        routings = []
        for layer, block in enumerate(self.blocks):
            hashes = ids + layer if layer < self.hash_layers else None
            streams, routing = block(streams, rotary, mask, hashes, cache)
            if routing is not None:
                routings.append(routing)
        x = streams[0] if self.merge is None else weighted_sum(streams, self.merge.softmax(0))
        features = Features(self.norm(x))

        if balances := [routing.balance for routing in routings if routing.balance is not None]:
            features.losses["balance_loss"] = (self.balance_weight, torch.stack(balances).sum())
        if routings:
            loads = torch.stack([routing.load for routing in routings])
            features.stats.update(expert_load_min=loads.min(), expert_load_max=loads.max())
        return features

    def extra_losses(self, hidden: Tensor, targets: Tensor) -> dict[str, tuple[float, Tensor]]:
        """Multi-token prediction: head j predicts j tokens further, from h + P_j h. Skips heads with no target."""
        if not self.mtp:
            return {}
        sums, counts = [], []
        for ahead, projection in enumerate(self.mtp, 1):
            later = F.pad(targets, (0, ahead), value=IGNORE)[:, ahead:]
            sums.append(self.score(hidden + projection(hidden), later, only_sum=True).objective)
            counts.append((later != IGNORE).sum())
        scored = torch.stack(counts)
        mean = (torch.stack(sums) / scored.clamp(min=1)).sum() / (scored > 0).sum().clamp(min=1)
        return {"mtp_loss": (self.mtp_weight, mean)}

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        return "router" if name.endswith(".router") else super().parameter_group(name, parameter)

    def idle_parameters(self) -> int:
        return sum(module.idle_parameters() for module in self.modules() if isinstance(module, Experts))

    def mixing_flops(self, seq_len: int) -> float:
        """Attention's two matmuls over half the window on average, and one pass through the head for each MTP head."""
        return 2 * seq_len * self._attention_width + 2 * len(self.mtp) * self.embedding.weight.numel()


def _refuse_negative(**settings: float | None) -> None:
    for name, value in settings.items():
        require(value is None or value >= 0, f"{name} must be 0 or more, not {value}")
