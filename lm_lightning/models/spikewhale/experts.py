"""The feed-forward: shared experts that every token meets, and routed ones (DeepSeek-V4)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.spikewhale.weights import normal, swiglu
from lm_lightning.ops.experts import grouped_linear


class Routing(NamedTuple):
    load: Tensor  # (experts,): each expert's tokens over an even share
    balance: Tensor | None  # 1 at perfect balance (Switch Transformer, arXiv:2101.03961); none under a fixed rule


class Experts(nn.Module):
    """Routed experts are stacked, so that one with no tokens is not an unused parameter."""

    def __init__(self, width: int, inner: int, experts: int, active: int, shared: int) -> None:
        super().__init__()
        self.active = active
        self.router = normal(experts, width)
        self.gate, self.up = normal(experts, inner, width), normal(experts, inner, width)
        self.down = normal(experts, width, inner)
        self.shared = swiglu(width, shared * inner) if shared else None

    def forward(self, h: Tensor, hashes: Tensor | None) -> tuple[Tensor, Routing]:
        """With `hashes`, a token goes to the experts that follow its hash; otherwise to those it scores highest."""
        experts = torch.arange(len(self.router), device=h.device)
        with torch.autocast(h.device.type, enabled=False):
            # The offset keeps the root's gradient finite once softplus underflows.
            scores = (F.softplus(F.linear(h.float(), self.router.float())) + 1e-12).sqrt()
        if hashes is None:
            chosen = scores.topk(self.active, sorted=False).indices
        else:
            chosen = (hashes[..., None] + experts[: self.active]) % len(experts)
        weights = scores.gather(-1, chosen)  # (batch, time, active)
        if self.active > 1:  # a lone weight would always be 1, and the router would learn nothing from the task
            weights = weights / weights.sum(-1, keepdim=True)

        counts = (chosen[..., None] == experts).sum((1, 2))  # (batch, experts); bincount would wait for the device
        y = self._mix(h.flatten(0, 1), chosen.flatten(), weights.flatten(), counts.sum(0)).view_as(h)

        # Balance is taken within each window, so that the loss does not depend on how a batch is divided.
        load = counts.float() * (len(experts) / chosen[0].numel())
        balance = (load * (scores / scores.sum(-1, keepdim=True)).mean(1)).sum(1).mean() if hashes is None else None
        return y, Routing(load.mean(0), balance)

    def _mix(self, h: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        order, ends = chosen.argsort(stable=True), counts.cumsum(0, dtype=torch.int32)
        tokens = order // self.active
        x = h.index_select(0, tokens)
        inner = F.silu(grouped_linear(x, self.gate, ends)) * grouped_linear(x, self.up, ends)
        routed = grouped_linear(inner, self.down, ends) * weights.index_select(0, order)[:, None]
        y = torch.zeros_like(h) if self.shared is None else self.shared(h)
        return y.to(routed.dtype).index_add(0, tokens, routed).to(h.dtype)

    def idle_parameters(self) -> int:
        return (len(self.router) - self.active) * 3 * self.gate.shape[1:].numel()
