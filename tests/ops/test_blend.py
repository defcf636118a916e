import pytest
import torch

from lm_lightning.ops.blend import lerps, weighted_sums


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("count", [1, 3])
def test_lerps_are_torchs_with_true_gradients(count):
    start, end, weights = inputs = leaves((2, 3, 4), (2, 3, 4), (count, 4))
    torch.testing.assert_close(lerps(*inputs), [start.lerp(end, weight) for weight in weights])
    assert torch.autograd.gradcheck(lerps, inputs)


@pytest.mark.parametrize("each", [(), (5, 1)])
def test_weighted_sums_are_a_matrix_product_with_true_gradients(each):
    vectors, weights = inputs = leaves((2, 5, 4), (2, 3, *each))
    torch.testing.assert_close(torch.stack(weighted_sums(*inputs)), torch.einsum("i...,ij...->j...", vectors, weights))
    assert torch.autograd.gradcheck(weighted_sums, inputs)
