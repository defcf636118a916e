from contextlib import nullcontext

import pytest
import torch

from lm_lightning.ops import products
from lm_lightning.ops.feed_forward import feed_forward
from lm_lightning.ops.loss import chunked_cross_entropy

SETTING = torch.backends.mkldnn.matmul


@pytest.fixture(autouse=True)
def as_amd(monkeypatch):
    """Any CPU takes the path. On one with AMX, the check of exactness has to turn it down."""
    monkeypatch.setattr(products, "_is_wide_amd", lambda: True)


@pytest.mark.parametrize("sizes", [(1, 256, 5000), (33, 65, 17), (320, 256, 3001), (128, 4096, 256)])
def test_they_keep_float32(sizes):
    rows, inner, columns = sizes
    torch.manual_seed(0)
    a, b = torch.randn(rows, inner), torch.randn(inner, columns)
    with products.wide_products():
        results = [a @ b, a.T.contiguous().T @ b, torch.zeros(rows, columns).addmm_(a, b.T.contiguous().T)]
    for result in results:  # in bfloat16 or TF32, the error would be 1e-2 or 1e-3 of a typical entry
        assert (result - a.double() @ b.double()).abs().max() < 2e-5 * inner**0.5


def test_the_linear_map_and_its_gradients_equal_torch_s():
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(2, 40, 24), (56, 24)]]
    outputs = products.wide_linear(*tensors), torch.nn.functional.linear(*tensors)
    grads = [torch.autograd.grad(output.sin().sum(), tensors) for output in outputs]
    torch.testing.assert_close((outputs[0], *grads[0]), (outputs[1], *grads[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("exact", [True, False])
def test_they_are_used_only_if_exact_and_only_inside(monkeypatch, exact):
    monkeypatch.setattr(products, "_is_exact", lambda: exact)
    before = SETTING.fp32_precision
    with pytest.raises(KeyError, match="bf16" if exact else before), products.wide_products():
        raise KeyError(SETTING.fp32_precision)
    assert SETTING.fp32_precision == before != "bf16"


def test_the_check_sees_rounding(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.half().float(), b))
    assert not products._is_exact.__wrapped__()


@pytest.mark.parametrize("training", [True, False])
def test_only_training_uses_them(monkeypatch, training):
    asked = []
    monkeypatch.setattr(products, "_is_exact", lambda: True)
    monkeypatch.setattr(products, "_through_onednn", lambda: asked.append(True) or nullcontext())
    x, weight = torch.ones(2, 4, 4, requires_grad=True)
    with torch.set_grad_enabled(training):
        chunked_cross_entropy(feed_forward(x, weight, weight, False), weight, None, torch.arange(4))
    assert sum(asked) == 2 * training
