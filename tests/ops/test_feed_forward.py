import pytest
import torch
import torch.nn.functional as F

from lm_lightning.ops.feed_forward import feed_forward, gelu_linear


def swiglu(x, up, down):
    gate, value = F.linear(x, up).chunk(2, -1)
    return F.linear(F.silu(gate) * value, down)


CASES = {
    "gelu": (gelu_linear, lambda x, weight, bias: F.linear(F.gelu(x), weight, bias), [(4, 6), (4,)]),
    "relu2": (lambda *t: feed_forward(*t, False), lambda x, u, d: (x @ u.T).relu() ** 2 @ d.T, [(10, 6), (6, 10)]),
    "swiglu": (lambda *t: feed_forward(*t, True), swiglu, [(20, 6), (6, 10)]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_plain_formula(name):
    torch.manual_seed(0)
    fast, plain, shapes = CASES[name]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 5, 6), *shapes]]
    outputs = fast(*tensors), plain(*tensors)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), tensors) for output in outputs))
