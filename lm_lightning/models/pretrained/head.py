"""Separate a `transformers` model from its head, so that the loss can be computed in chunks."""

import math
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
