import pytest
import torch

from lm_lightning.ops.sinkhorn import sinkhorn


@pytest.mark.parametrize("iterations", [1, 2, 20])
def test_the_gradient_matches_finite_differences(iterations):
    torch.manual_seed(0)
    matrices = torch.randn(3, 3, 2, dtype=torch.float64).exp().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: sinkhorn(x, iterations, 0.1), [matrices])


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("size", [2, 3])
def test_it_equals_the_plain_loop(size):
    torch.manual_seed(0)
    matrices, upstream = torch.randn(size, size, 7, 20).exp().requires_grad_(), torch.randn(size, size, 7, 20)
    plain = matrices
    for axis in [0, 1, 0, 1, 0]:
        plain = plain / (plain.sum(axis, keepdim=True) + 0.1)
    ours, theirs = ([y, *torch.autograd.grad(y, matrices, upstream)] for y in (sinkhorn(matrices, 3, 0.1), plain))
    torch.testing.assert_close(ours, theirs)


def test_columns_sum_to_one_and_rows_nearly():
    torch.manual_seed(0)
    result = sinkhorn(torch.randn(3, 3, 50).exp(), 20, 1e-6)
    torch.testing.assert_close(result.sum(0), torch.ones(3, 50), rtol=0, atol=1e-5)
    torch.testing.assert_close(result.sum(1), torch.ones(3, 50), rtol=0, atol=1e-3)
