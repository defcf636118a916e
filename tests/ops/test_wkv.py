import math

import pytest
import torch
import torch.nn.functional as F

from lm_lightning.ops.wkv4 import wkv4
from lm_lightning.ops.wkv7 import wkv7
from lm_lightning.step.acceleration import missing_compiler


def assert_same_with_gradients(fast, plain, inputs, tolerance):
    """`fast` runs in float32 and `plain` in float64. Errors count against the largest entry."""
    results = []
    for function, dtype in ((fast, torch.float32), (plain, torch.float64)):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        y = function(*leaves)
        torch.manual_seed(1)
        upstream = torch.randn(y.shape)
        results.append([y, *torch.autograd.grad((y * upstream).sum(), leaves, materialize_grads=True)])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item()))


def wkv4_by_definition(omega, bonus, k, v):
    t = torch.arange(k.shape[1])
    age = (t[:, None] - 1 - t)[..., None]  # (query, key, 1)
    log_weights = k[:, None] + torch.where(age == -1, bonus, -age * omega.exp())
    return (log_weights.masked_fill(age < -1, -math.inf).softmax(2) * v[:, None]).sum(2)


def wkv4_whole(omega, bonus, k, v):
    return wkv4(omega.exp(), bonus, k, v)[0]


def wkv4_inputs(time, key_size=1, decays=(-5, 3)):
    torch.manual_seed(0)
    return torch.linspace(*decays, 12), torch.randn(12), key_size * torch.randn(2, time, 12), torch.randn(2, time, 12)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("time", [2, 3, 8, 33, 70])
@pytest.mark.parametrize(
    ("key_size", "decays", "tolerance"), [(1, (-5, 3), 1e-5), (100, (-5, 3), 2e-4), (1, (-30, 30), 1e-5)]
)
def test_wkv4_and_its_gradients_follow_the_definition(time, key_size, decays, tolerance):
    assert_same_with_gradients(wkv4_whole, wkv4_by_definition, wkv4_inputs(time, key_size, decays), tolerance)


@pytest.mark.usefixtures("either_backend")
def test_wkv4_carries_values_and_gradients_through_its_state():
    def in_pieces(omega, bonus, k, v):
        outputs, state = [], None
        for piece in zip(k.split([5, 1, 1, 13], 1), v.split([5, 1, 1, 13], 1), strict=True):
            y, state = wkv4(omega.exp(), bonus, *piece, state)
            outputs.append(y)
        return torch.cat(outputs, 1)

    assert_same_with_gradients(in_pieces, wkv4_by_definition, wkv4_inputs(20), 1e-5)


def test_wkv4_matches_transformers_over_a_long_window():
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    inputs = wkv4_inputs(1000, 3, (-9, 3))
    torch.testing.assert_close(wkv4_whole(*inputs), rwkv_linear_attention_cpu(*inputs)[0], rtol=0, atol=2e-4)


@pytest.mark.skipif(missing_compiler(torch.device("cpu")) is not None, reason="no C++ compiler")
def test_inductor_keeps_the_gradients_of_wkv4(monkeypatch):
    assert_same_with_gradients(torch.compile(wkv4_whole, fullgraph=True), wkv4_by_definition, wkv4_inputs(9), 1e-5)


def wkv7_by_definition(r, log_decay, k, v, alpha, beta, state):
    """The outputs and the last state, in one row."""
    outputs = []
    for t in range(r.shape[1]):
        transition = torch.diag_embed(log_decay[:, t].exp()) + alpha[:, t, :, :, None] * beta[:, t, :, None]
        state = state @ transition + v[:, t, :, :, None] * k[:, t, :, None]
        outputs.append((state @ r[:, t, :, :, None])[..., 0])
    return torch.cat([torch.stack(outputs, 1).flatten(), state.flatten()])


def wkv7_whole(*inputs):
    return torch.cat([x.flatten() for x in wkv7(*inputs)])


def wkv7_inputs(time, key_size=1, log_decays=(-0.607, 0), heads=3, size=8):
    torch.manual_seed(0)
    r, k, v, erased, rate = torch.randn(5, 2, time, heads, size)
    erased, log_decay = F.normalize(erased, dim=-1), torch.empty_like(r).uniform_(*log_decays)
    return r, log_decay, key_size * k, v, -erased, erased * rate.sigmoid(), torch.randn(2, heads, size, size)


@pytest.mark.parametrize("time", [1, 5, 32, 33, 100])
@pytest.mark.parametrize(("key_size", "log_decays"), [(1, (-0.607, 0)), (100, (-0.607, -0.607)), (100, (0, 0))])
def test_wkv7_and_its_gradients_follow_the_recurrence(time, key_size, log_decays):
    assert_same_with_gradients(wkv7_whole, wkv7_by_definition, wkv7_inputs(time, key_size, log_decays), 2e-5)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(("time", "size"), [(1, 8), (7, 2), (6, 20)])
def test_wkv7_takes_heads_of_any_size(time, size):
    assert_same_with_gradients(wkv7_whole, wkv7_by_definition, wkv7_inputs(time, heads=2, size=size), 2e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("log_decays", [(-0.607, 0), (-0.607, -0.607), (0, 0)])
def test_the_kernels_gradients_do_not_drift_over_a_long_window(log_decays, size):
    inputs = [x.cuda() for x in wkv7_inputs(2048, 1, log_decays, heads=1, size=size)]
    with torch.device("cuda"):
        assert_same_with_gradients(wkv7_whole, wkv7_by_definition, inputs, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scan", "inputs"), [(wkv4, wkv4_inputs(40, 100, (0, 3))), (wkv7, wkv7_inputs(40)[:6])])
def test_scans_stay_in_float32_under_autocast(scan, inputs, dtype):
    with torch.autocast("cpu", dtype):
        y = scan(*(x.to(dtype) for x in inputs))[0]
    torch.testing.assert_close(y, scan(*(x.to(dtype).float() for x in inputs))[0], rtol=0, atol=0)
