import pytest
import torch
import torch.nn.functional as F

from lm_lightning.ops.row_linear import row_linear


@pytest.mark.parametrize("outputs", [3, 16, 257])
@pytest.mark.parametrize("biased", [True, False])
def test_it_equals_the_plain_product(outputs, biased):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, 1, 12), torch.randn(outputs, 12), torch.randn(outputs) if biased else None
    torch.testing.assert_close(row_linear(x, weight, bias), F.linear(x, weight, bias))
