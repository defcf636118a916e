"""Each check fails on the fault that it is there for, and says where to look."""

import pytest
import torch
from torch import nn

from lm_lightning import UserError
from lm_lightning.checks import run_checks
from lm_lightning.models import LanguageModel


class Fault(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.gain = nn.Parameter(torch.zeros(16))  # hides every fault until the parameters are randomised
        self.unsaved = torch.randn(16)
        self.batch_norm = nn.BatchNorm1d(16, affine=False)

    def forward(self, x, cache):
        match self.kind:
            case "leak":
                y = 0.05 * x.roll(-1, 1)
            case "batch norm":
                y = self.batch_norm(x.mT).mT
            case "length":
                y = x / x.shape[1]
            case "rows":
                y = x.mean(0)
            case "forgetful":
                y = x.cumsum(1)
            case "one at a time":
                y = x.flip(1) if cache and cache.position else x
            case "unsaved":
                y = self.unsaved
            case "rounding":
                y = x * torch.inf if torch.is_autocast_enabled("cpu") else x
            case "raises":
                y = x[..., :3]
            case _:
                y = x
        return x + self.gain * y


class Net(LanguageModel):
    def __init__(self, kind=None, vocab_size=50, **kwargs):
        super().__init__(vocab_size, **kwargs)
        self.kind, self.uses_cache = kind, kind in (None, "forgetful", "one at a time")
        self.embedding = nn.Embedding(vocab_size, 16)
        self.blocks = nn.ModuleList([Fault(None), Fault(kind), Fault(None)])
        self.head = nn.Linear(16, vocab_size)
        if kind == "dead":
            self.spare = nn.Parameter(torch.ones(3))
        self.logit_scale = {"loud": 20.0, "mute": 1e-4}.get(kind, 1.0)

    def hidden(self, ids, cache=None):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, cache)
        return x


def failures(kind):
    torch.manual_seed(0)
    return {result.name: result.detail for result in run_checks(Net(kind)) if result.status == "FAIL"}


def test_a_sound_model_passes_and_is_left_as_it_was():
    model = Net()
    before, state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    assert {result.status for result in run_checks(model)} == {"pass"}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kind", "check", "where"),
    [
        ("leak", "no leak from the future", "first in the output of blocks.1"),
        ("batch norm", "no leak from the future", "in training mode"),
        ("rows", "independent of other rows", "blocks.1"),
        ("raises", "no leak from the future", "RuntimeError at " + __file__),
    ],
)
def test_a_planted_fault_is_found(kind, check, where):
    assert where in failures(kind)[check]


@pytest.mark.parametrize(
    ("kind", "check", "where"),
    [
        ("dead", "every parameter has a gradient", "no gradient for spare"),
        ("length", "independent of length", "blocks.1"),
        ("loud", "sane first loss", "scale of the head"),
        ("mute", "overfits one batch", "in 200 steps"),
        ("forgetful", "cached decoding", "token by token"),
        ("one at a time", "cached decoding", "several tokens"),
        ("rounding", "bfloat16", "float32"),
        ("unsaved", "save and load", "blocks.1"),
    ],
)
def test_a_planted_fault_fails_its_own_check_only(kind, check, where):
    found = failures(kind)
    assert list(found) == [check] and where in found[check]


def test_a_window_too_short_to_show_a_leak_is_refused():
    with pytest.raises(UserError, match="seq_len"):
        list(run_checks(Net(seq_len=2)))
