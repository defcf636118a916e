import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lm_lightning.ops import onednn, recompute
from lm_lightning.ops.loss import chunked_cross_entropy

SETTING = torch.backends.mkldnn.matmul
detect_cpu = onednn._is_amd_with_avx512.__wrapped__


@pytest.fixture(autouse=True)
def as_amd(monkeypatch):
    """Any CPU takes the path. On one with AMX, the check of exactness has to turn it down."""
    monkeypatch.setattr(onednn, "_is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)


@pytest.fixture
def routed(monkeypatch):
    """A routed linear layer, and a list that grows each time oneDNN is asked for."""
    asked, layer = [], nn.Linear(24, 56)
    monkeypatch.setattr(onednn, "_is_exact", lambda: True)
    monkeypatch.setattr(onednn, "_allow_bfloat16", lambda: asked.append(True) or onednn.nullcontext())
    onednn.route_linears(layer)
    return layer, asked


@pytest.mark.parametrize("sizes", [(1, 256, 5000), (33, 65, 17), (320, 256, 3001), (128, 4096, 256)])
def test_matmuls_keep_float32(sizes):
    rows, inner, columns = sizes
    a, b = torch.randn(rows, inner), torch.randn(inner, columns)
    with onednn.onednn_matmuls():
        results = [a @ b, a.T.contiguous().T @ b, torch.zeros(rows, columns).addmm_(a, b.T.contiguous().T)]
    for result in results:  # in bfloat16 or TF32, the error would be 1e-2 or 1e-3 of a typical entry
        assert (result - a.double() @ b.double()).abs().max() < 2e-5 * inner**0.5


@pytest.mark.parametrize("frozen", [False, True])
def test_a_routed_layer_has_the_values_and_gradients_of_torch_and_its_hooks(routed, frozen):
    layer, asked = copy.deepcopy(routed[0]), routed[1]
    layer.weight.requires_grad_(not frozen)
    layer.register_forward_hook(lambda _module, _inputs, y: y.mul_(2))
    x = torch.randn(2, 40, 24, requires_grad=True)
    outputs = layer(x), 2 * nn.functional.linear(x, layer.weight, layer.bias)
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in outputs), rtol=1e-4, atol=1e-4)
    assert len(asked) == 2


@pytest.mark.parametrize("route", [False, True])
def test_recomputation_does_not_repeat_the_matmul(routed, monkeypatch, route):
    monkeypatch.setattr(recompute, "MIN_ELEMENTS", 0)
    layer, calls = routed[0] if route else nn.Linear(24, 56), []
    x = torch.randn(10, 24, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        recompute.recompute(lambda h: calls.append(True) or layer(h.sin()), x).sum().backward()
    assert (len(calls), counter.get_total_flops()) == (2, 3 * 2 * 10 * 24 * 56)


@pytest.mark.parametrize("exact", [True, False])
def test_it_is_used_only_if_exact_and_only_inside_the_context(monkeypatch, exact):
    monkeypatch.setattr(onednn, "_is_exact", lambda: exact)
    before = SETTING.fp32_precision
    with pytest.raises(KeyError, match="bf16" if exact else before), onednn.onednn_matmuls():
        raise KeyError(SETTING.fp32_precision)
    assert SETTING.fp32_precision == before != "bf16"


def test_the_check_sees_rounding(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.half().float(), b))
    assert not onednn._is_exact.__wrapped__()


@pytest.mark.parametrize("training", [True, False])
def test_only_training_uses_it(routed, training):
    layer, asked = routed
    with torch.set_grad_enabled(training):
        chunked_cross_entropy(layer(torch.ones(4, 24)), layer.weight.T, None, torch.arange(4))
    assert len(asked) == 2 * training


def test_a_torch_that_cannot_describe_the_cpu_stays_with_mkl(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True, "avx512_bf16": True}, raising=False)
    assert detect_cpu()
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert not detect_cpu()
