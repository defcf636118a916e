"""DeepSeek-V4's mixture of experts: shared experts for every token, plus a few routed experts for each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.models.spikewhale.weights import normal, swiglu
from lm_lightning.ops.experts import grouped_linear


class Routing(NamedTuple):
    load: Tensor  # (experts,): each expert's number of tokens, divided by an even share
    balance: Tensor | None  # Switch Transformer's loss (arXiv:2101.03961): 1 if balanced, None in a hash layer


class Experts(nn.Module):
    """shared(h) + Σ_e w_e down_e(silu(gate_e h) ⊙ up_e h) over the chosen experts e, with w ∝ sqrt(softplus(router h)).

    The routed experts' matrices are stacked, so that DDP does not see an idle expert as an unused parameter.
    The router is a parameter and not an `nn.Linear`, because it computes in float32 whatever the weights' dtype.
    """

    def __init__(self, width: int, inner: int, experts: int, active: int, shared: int) -> None:
        super().__init__()
        self.active = active
        self.router = normal(experts, width)
        self.gate = normal(experts, inner, width)
        self.up = normal(experts, inner, width)
        self.down = normal(experts, width, inner)
        self.shared = swiglu(width, shared * inner) if shared else None

    def forward(self, h: Tensor, hashes: Tensor | None) -> tuple[Tensor, Routing]:
        """Send each token to its highest-scoring experts or, given `hashes`, to experts hash, hash + 1 and so on."""
        experts = torch.arange(len(self.router), device=h.device)
        with torch.autocast(h.device.type, enabled=False):
            # The offset keeps the square root's gradient finite when softplus underflows.
            scores = (F.softplus(F.linear(h.float(), self.router.float())) + 1e-12).sqrt()
        if hashes is None:
            chosen = scores.topk(self.active, sorted=False).indices
        else:
            chosen = (hashes[..., None] + experts[: self.active]) % len(experts)
        weights = scores.gather(-1, chosen)  # (batch, time, active)
        if self.active > 1:  # a single weight would always be 1, which gives the router no gradient
            weights = weights / weights.sum(-1, keepdim=True)

        counts = (chosen[..., None] == experts).sum((1, 2))  # (batch, experts); bincount would wait for the device
        y = self._mix(h.flatten(0, 1), chosen.flatten(), weights.flatten(), counts.sum(0)).view_as(h)

        # Measure the balance within each window, so that the loss does not depend on how a batch is divided.
        load = counts.float() * (len(experts) / chosen[0].numel())
        balance = (load * (scores / scores.sum(-1, keepdim=True)).mean(1)).sum(1).mean() if hashes is None else None
        return y, Routing(load.mean(0), balance)

    def _mix(self, h: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Sort the tokens by expert, run the experts, and add their weighted outputs back in token order."""
        order, ends = chosen.argsort(stable=True), counts.cumsum(0, dtype=torch.int32)
        tokens = order // self.active
        x = h.index_select(0, tokens)
        inner = F.silu(grouped_linear(x, self.gate, ends)) * grouped_linear(x, self.up, ends)
        routed = grouped_linear(inner, self.down, ends) * weights.index_select(0, order)[:, None]
        y = torch.zeros_like(h) if self.shared is None else self.shared(h)
        return y.to(routed.dtype).index_add(0, tokens, routed).to(h.dtype)

    def idle_parameters(self) -> int:
        return (len(self.router) - self.active) * 3 * self.gate.shape[1:].numel()
