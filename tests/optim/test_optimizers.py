import math

import pytest
import torch
from torch import nn

from lm_lightning import UserError
from lm_lightning.models import GCLM
from lm_lightning.optim import OptimSettings
from lm_lightning.optim.build import build_optimizer
from lm_lightning.optim.muon import orthogonalize
from lm_lightning.optim.schedule import lr_factor


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16), (16, 20)])
@pytest.mark.parametrize("condition", [1, 1e6])
def test_newton_schulz_equals_its_polynomial_on_the_singular_values(shape, condition):
    torch.manual_seed(0)
    u, s, v = torch.linalg.svd(torch.randn(3, *shape, dtype=torch.float64), full_matrices=False)
    s = s * torch.logspace(0, -math.log10(condition), s.shape[1])
    x = (u * s[:, None]) @ v
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalize(x.float()).double(), (u * s[:, None]) @ v, rtol=0, atol=0.01)


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
def test_newton_schulz_in_bfloat16_is_close_to_float32(shape):
    x = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    exact = orthogonalize(x)
    assert 0 < (orthogonalize(x, torch.bfloat16) - exact).norm() < 0.04 * exact.norm()


def test_muon_follows_torchs_muon_on_matrices_and_its_adamw_on_the_rest():
    torch.manual_seed(0)
    stack, bias = torch.randn(2, 32, 8), torch.randn(8)
    ours = [nn.Parameter(stack.clone()), nn.Parameter(bias.clone())]
    theirs = [nn.Parameter(tensor.clone()) for tensor in (*stack, bias)]
    optimizers = [
        build_optimizer({"matrix": ours[:1], "vector": ours[1:]}, OptimSettings(name="muon")),
        torch.optim.Muon(theirs[:2], lr=0.02, weight_decay=0.1),
        torch.optim.AdamW(theirs[2:], betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        ours[0].grad, ours[1].grad = torch.randn_like(stack), torch.randn_like(bias)
        for parameter, grad in zip(theirs, (*ours[0].grad, ours[1].grad), strict=True):
            parameter.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    moved = torch.stack(theirs[:2]) - stack
    assert (ours[0] - stack - moved).norm() < 0.03 * moved.norm()  # torch's iteration is in bfloat16
    torch.testing.assert_close(ours[1], theirs[2])


def test_muon_gives_the_same_update_however_it_stacks_the_matrices(monkeypatch):
    updated = []
    for elements in (1, 2 * 96, 10**6):
        monkeypatch.setattr("lm_lightning.optim.muon.STACK_ELEMENTS", elements)
        torch.manual_seed(0)
        updated.append([nn.Parameter(torch.randn(8, 12)) for _ in range(5)])
        optimizer = build_optimizer({"matrix": updated[-1]}, OptimSettings(name="muon"))
        for _ in range(2):
            for parameter in updated[-1]:
                parameter.grad = torch.randn(8, 12)
            optimizer.step()
    torch.testing.assert_close(updated[1:], [updated[0]] * 2)


def test_groups_get_their_decay_and_their_rate():
    groups = GCLM(20, 16, width=8, layers=1).parameter_groups()
    optimizer = build_optimizer(groups, OptimSettings(lr=1, lr_multipliers={"embedding": 3}))
    found = {group["name"]: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups}
    assert found == {"embedding": (3, 0), "vector": (1, 0), "kernel": (1, 0), "matrix": (1, 0.1), "head": (1, 0.1)}
    everything = build_optimizer(groups, OptimSettings(decay_groups=["all"]))
    assert {group["weight_decay"] for group in everything.param_groups} == {0.1}
    with pytest.raises(UserError, match="no parameter group 'embeding'; it has embedding"):
        build_optimizer(groups, OptimSettings(lr_multipliers={"embeding": 3}))


@pytest.mark.parametrize("warmup", [2, 0.2])
@pytest.mark.parametrize(
    ("schedule", "at_4_6_8_10"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [0.8, 0.6, 0.4, 0.2]),
        ("cosine", [0.8828, 0.6, 0.3172, 0.2]),
        ("wsd", [1, 1, 0.6, 0.2]),
    ],
)
def test_schedules(warmup, schedule, at_4_6_8_10):
    settings = OptimSettings(warmup=warmup, schedule=schedule, min_lr_ratio=0.2)
    factors = [lr_factor(settings, step, 10) for step in (0, 1, 4, 6, 8, 10)]
    assert factors == pytest.approx([0.5, 1, *at_4_6_8_10], abs=1e-4)
