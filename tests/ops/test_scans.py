"""The chunked scans of Gated DeltaNet and Mamba-2 against their equations, a step at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lm_lightning.ops.delta_rule import gated_delta_rule
from lm_lightning.ops.ssd import ssd

BATCH, HEADS, KEY, VALUE = 2, 3, 4, 5


def plain_delta_rule(q, k, v, log_decay, beta, state):
    outputs = []
    for t in range(q.shape[1]):
        key, rate = k[:, t, :, :, None], beta[:, t, :, None, None]
        keep = log_decay[:, t, :, None, None].exp() * (torch.eye(q.shape[-1]).to(q) - rate * key @ key.mT)
        state = keep @ state + rate * key @ v[:, t, :, None]
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, 1), state


def plain_ssd(x, log_decay, b, c, state):
    outputs = []
    for t in range(x.shape[1]):
        state = log_decay[:, t, None, :, None].exp() * state + torch.einsum("bn,bhp->bnhp", b[:, t], x[:, t])
        outputs.append(torch.einsum("bnhp,bn->bhp", state, c[:, t]))
    return torch.stack(outputs, 1), state


def delta_inputs(time, strength, key=KEY, value=VALUE):
    q, k = F.normalize(torch.randn(2, BATCH, time, HEADS, key), dim=-1)
    log_decay, beta = torch.rand(2, BATCH, time, HEADS)
    v, state = torch.randn(BATCH, time, HEADS, value), torch.randn(BATCH, HEADS, key, value)
    return [q, k, v, -strength * log_decay, 2 * beta, state]


def ssd_inputs(time, strength, key=KEY, value=VALUE):
    b, c = torch.randn(2, BATCH, time, key) / key**0.5
    x, state = torch.randn(BATCH, time, HEADS, value), torch.randn(BATCH, key, HEADS, value)
    return [x, -strength * torch.rand(BATCH, time, HEADS), b, c, state]


every_scan = pytest.mark.parametrize(
    ("fast", "plain", "draw"),
    [(gated_delta_rule, plain_delta_rule, delta_inputs), (ssd, plain_ssd, ssd_inputs)],
    ids=["delta", "ssd"],
)


def outputs_and_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    loss = sum(
        (each.float() * torch.arange(each.numel()).sin().view(each.shape).to(each.device)).sum() for each in outputs
    )
    return [*outputs, *torch.autograd.grad(loss, inputs)]


@every_scan
@pytest.mark.parametrize("time", [1, 2, 64, 131])
@pytest.mark.parametrize("strength", [0, 0.3, 200], ids=["no decay", "usual", "underflow"])
def test_a_scan_equals_its_equations_in_outputs_state_and_gradients(fast, plain, draw, time, strength):
    torch.manual_seed(0)
    inputs = [x.double() for x in draw(time, strength)]
    assert_close(outputs_and_gradients(fast, inputs), outputs_and_gradients(plain, inputs), rtol=1e-8, atol=1e-8)


@every_scan
def test_float32_stays_accurate_over_a_long_window_and_under_autocast(fast, plain, draw):
    torch.manual_seed(0)
    inputs = draw(600, 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        found = fast(*inputs)
    assert_close(found, plain(*(x.double() for x in inputs)), rtol=1e-3, atol=1e-4, check_dtype=False)


def test_a_key_that_repeats_with_the_largest_beta_keeps_the_delta_rule_exact():
    q, k, v, log_decay, beta, state = delta_inputs(100, 0)
    inputs = [q, k[:, :1].expand_as(k), v, log_decay, torch.full_like(beta, 2), state]
    wanted = plain_delta_rule(*(x.double() for x in inputs))
    assert_close(gated_delta_rule(*inputs), wanted, rtol=1e-3, atol=1e-3, check_dtype=False)
