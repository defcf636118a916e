"""Find a `transformers` model's head and router loss by running it, because each family arranges them differently.

A head that can be separated from the rest lets the loss be computed in chunks.
"""

import math
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

TINY, HUGE = 2.0**-14, 2.0**40


def run_to_head(network: nn.Module, head: nn.Module, ids: Tensor, **options: Any) -> tuple[Tensor, Any]:
    """Run the model's forward pass with an empty input to the head. Return the head's real input, and the output."""
    states = []

    def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        states.append(args[0])
        return args[0][:, :0]

    with head.register_forward_pre_hook(intercept):
        output = network(input_ids=ids, **options)
    return states[0], output


@torch.no_grad()
def body_feeds_head(network: Any, head: nn.Module, ids: Tensor) -> bool:
    """Whether the head's input is the output of the model's `base_model`, unchanged."""
    options = {"use_cache": False, "return_dict": True}
    states = getattr(network.base_model(input_ids=ids, **options), "last_hidden_state", None)
    return states is not None and torch.equal(states, run_to_head(network, head, ids, **options)[0])


@torch.no_grad()
def scale_and_cap(network: nn.Module, head: nn.Module | None, ids: Tensor) -> tuple[float, float | None] | None:
    """Find out what the model does to its head's output x. Return (s, c) if the logits are c tanh(s x / c).

    c is None if there is no cap, and the result is None if the logits are anything else. The probe replaces x with
    known values, because a fresh model's own are too small to reach the cap.
    """
    if not isinstance(head, nn.Linear):
        return None
    fed = 30 * torch.randn(*ids.shape, head.out_features, generator=torch.Generator().manual_seed(0)).to(ids.device)
    fed[0, 0, 0], fed[0, 1, 0] = TINY, HUGE
    shapes = []

    def replace(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return fed.clone() if output.shape == fed.shape else output

    with head.register_forward_hook(replace):
        logits = network(input_ids=ids, use_cache=False, return_dict=True).logits.float()
    if shapes != [fed.shape] or logits.shape != fed.shape:
        return None
    scale, limit = float(logits[0, 0, 0]) / TINY, float(logits[0, 1, 0])
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale
    cap = limit if limit < scale * HUGE / 2 else None
    expected = cap * torch.tanh(scale * fed / cap) if cap else scale * fed
    return (scale, cap) if torch.allclose(logits, expected, rtol=1e-5, atol=1e-5) else None


def router_loss(network: Any, output: Any, rows: int) -> Tensor:
    """A mixture's balance loss, averaged over the windows so that it does not depend on the micro-batch size."""
    balance = sys.modules[type(network).__module__].load_balancing_loss_func
    used = getattr(network, "num_experts_per_tok", None) or network.config.get_text_config().num_experts_per_tok
    layers = [logits.reshape(rows, -1, logits.shape[-1]) for logits in output.router_logits]
    return torch.stack([balance(row, row[0].shape[-1], used) for row in zip(*layers, strict=True)]).mean()


def router_weight(network: Any, ids: Tensor) -> tuple[float | None, bool]:
    """Return the weight of the model's router loss, or None if it has none, and whether `router_loss` computes it."""
    text = network.config.get_text_config()
    names = ("router_aux_loss_coef", "aux_loss_coef")
    weights = [getattr(owner, name) for owner in (network, text) for name in names if hasattr(owner, name)]
    weight, by_window = None, False
    if weights and hasattr(text, "output_router_logits"):
        with suppress(Exception):  # a family's loss can fail in any way, such as when no layer has a learned router
            output = network(input_ids=ids[:1], use_cache=False, output_router_logits=True, return_dict=True)
            weight = weights[0] if torch.is_tensor(output.aux_loss) else None
            by_window = torch.allclose(router_loss(network, output, 1), output.aux_loss)
    return weight, by_window
