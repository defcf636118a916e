"""Our calls to fla. Without a GPU, fla's own step-by-step references stand in for its kernels."""

import inspect
from importlib import import_module

import pytest
import torch

from lm_lightning.ops import kernels
from lm_lightning.ops.delta_rule import gated_delta_rule
from lm_lightning.ops.ssd import ssd
from lm_lightning.ops.wkv7 import wkv7
from tests.ops.test_scans import delta_inputs, outputs_and_gradients, ssd_inputs

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def wkv7_inputs(time, strength, key, value):
    r, k, v, _, beta, state = delta_inputs(time, strength, key, key)
    return [r, -0.6 * torch.rand_like(r), k, v, -k.roll(1, 1), k.roll(1, 1) * beta[..., None] / 2, state]


def naive_rwkv7(r, w, k, v, a, b, initial_state, output_final_state, lower_bound, **_):
    assert lower_bound <= w.min()
    r = r.float() * r.shape[-1] ** 0.5  # the reference scales its queries, and `chunk_rwkv7` does not
    recurrence = import_module("fla.ops.generalized_delta_rule.dplr.naive").dplr_recurrence
    y, state = recurrence(*(x.transpose(1, 2) for x in (r, k, v, a, b, w)), initial_state, output_final_state)
    return y.transpose(1, 2), state


@pytest.mark.parametrize(
    ("scan", "draw", "name"),
    [
        (wkv7, wkv7_inputs, "rwkv7"),
        (gated_delta_rule, delta_inputs, "gated_delta_rule"),
        (ssd, ssd_inputs, "simple_gla"),
    ],
)
def test_fla_gives_the_outputs_state_and_gradients_of_our_own_scan(scan, draw, name, monkeypatch):
    module, calls = pytest.importorskip(f"fla.ops.{name}"), []
    kernel = stand_in = getattr(module, f"chunk_{name}")
    if DEVICE == "cpu":
        references = module if name == "rwkv7" else import_module(f"fla.ops.{name}.naive")
        stand_in = getattr(references, f"naive_recurrent_{name}", naive_rwkv7)
    torch.manual_seed(0)
    inputs = [x.to(DEVICE) for x in draw(70, 0.3, key=32, value=64)]
    wanted = outputs_and_gradients(scan, inputs)

    def checked(*args, **kwargs):
        calls.append(inspect.signature(kernel).bind(*args, **kwargs))
        assert "kwargs" not in calls[-1].arguments and args[0].dtype == torch.bfloat16
        with torch.autocast(DEVICE, enabled=False):
            return stand_in(*args, **kwargs)

    monkeypatch.setattr(module, f"chunk_{name}", checked)
    monkeypatch.setattr(kernels, "supports", lambda x: True)
    monkeypatch.setenv("LM_LIGHTNING_KERNELS", "fla")
    found = outputs_and_gradients(torch.autocast(DEVICE, torch.bfloat16)(scan), inputs)
    assert len(calls) == 1
    for ours, theirs in zip(wanted, found, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 0.03 * ours.norm()
