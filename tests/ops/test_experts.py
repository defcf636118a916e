import pytest
import torch

from lm_lightning.ops.experts import grouped_linear

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
@pytest.mark.parametrize(("inputs", "outputs"), [(16, 8), (7, 5)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("counts", [[0, 3, 0, 6], [0, 1, 0, 0]])
def test_each_row_meets_its_own_expert_and_idle_experts_get_zeros(device, dtype, tolerance, inputs, outputs, counts):
    torch.manual_seed(0)
    counts = torch.tensor(counts, device=device)
    x = torch.randn(int(counts.sum()), inputs, device=device, requires_grad=True)
    weight = torch.randn(4, outputs, inputs, device=device, requires_grad=True)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        y = grouped_linear(x, weight, counts.cumsum(0, dtype=torch.int32))
    expected = (weight.repeat_interleave(counts, 0) @ x[..., None])[..., 0]
    upstream = torch.randn_like(expected)
    ours, theirs = ([z.float(), *torch.autograd.grad((z * upstream).sum(), [x, weight])] for z in (y, expected))
    assert y.dtype == dtype
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    assert not ours[2][counts == 0].any()
