"""The loss that balances the experts of a `transformers` mixture."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor


def window_loss(network: Any, output: Any, rows: int) -> Tensor:
    """Average the family's loss over the windows. Taken over a whole micro-batch, it would depend on that size."""
    balance = sys.modules[type(network).__module__].load_balancing_loss_func
    used = getattr(network, "num_experts_per_tok", None) or network.config.get_text_config().num_experts_per_tok
    layers = [logits.reshape(rows, -1, logits.shape[-1]) for logits in output.router_logits]
    return torch.stack([balance(row, row[0].shape[-1], used) for row in zip(*layers, strict=True)]).mean()


def probe(network: Any, ids: Tensor) -> tuple[float | None, bool]:
    """Return the weight of the model's router loss, or None if it has none, and whether `window_loss` computes it."""
    text = network.config.get_text_config()
    names = ("router_aux_loss_coef", "aux_loss_coef")
    weights = [getattr(owner, name) for owner in (network, text) for name in names if hasattr(owner, name)]
    weight, by_window = None, False
    if weights and hasattr(text, "output_router_logits"):
        with suppress(Exception):  # a family's loss can fail in any way, such as when no layer has a learned router
            output = network(input_ids=ids[:1], use_cache=False, output_router_logits=True, return_dict=True)
            weight = weights[0] if torch.is_tensor(output.aux_loss) else None
            by_window = torch.allclose(window_loss(network, output, 1), output.aux_loss)
    return weight, by_window
