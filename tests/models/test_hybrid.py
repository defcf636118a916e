import json
import sys

import pytest
import torch
from torch.func import functional_call
from torch.testing import assert_close
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from lm_lightning import UserError, checkpoint, load
from lm_lightning.checks import run_checks
from lm_lightning.checks.suite import randomised
from lm_lightning.models import Cache, Hybrid
from lm_lightning.models.hybrid.attention import Attention, SlidingAttention
from lm_lightning.models.hybrid.model import MIXERS
from lm_lightning.models.hybrid.recurrent import GatedDeltaNet, Mamba2
from tests.runs import result, run

OWN = """
from torch import nn
from lm_lightning.models import Pretrained

class Average(nn.Module):
    def __init__(self, width, scale=1.0):
        super().__init__()
        self.out, self.scale = nn.Linear(width, width), scale

    def forward(self, x):
        return self.out(self.scale * x.cumsum(1) / x.new_ones(x.shape[1], 1).cumsum(0))
"""


def hybrid(*names, **settings):
    torch.manual_seed(0)
    return Hybrid(64, 128, list(names), **{"width": 16, "head_dim": 8, "window": 5} | settings)


def assert_same_function(ours, oracle, translate):
    """`translate` makes the oracle's weights from ours, so both sets of gradients are with respect to ours."""
    ours, x = randomised(ours), torch.randn(2, 75, 16, requires_grad=True)
    weights = dict(ours.named_parameters())
    theirs = translate(weights)
    assert theirs.keys() == dict(oracle.named_parameters()).keys()
    outputs, direction = [ours(x, None), functional_call(oracle, theirs, (x,))], torch.randn(2, 75, 16)
    found, wanted = ([y, *torch.autograd.grad(y, [x, *weights.values()], direction)] for y in outputs)
    assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_gated_deltanet_equals_that_of_transformers_qwen3_5(qwen_without_fla):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = qwen.Qwen3_5TextConfig(hidden_size=16, linear_key_head_dim=8, linear_value_head_dim=12, **heads)
    torch.manual_seed(0)
    assert_same_function(
        GatedDeltaNet(16, 8, value_dim=12),
        qwen.Qwen3_5GatedDeltaNet(config, 0),
        lambda w: {
            "in_proj_qkv.weight": torch.cat([w["qk.weight"], w["value.weight"]]),
            "conv1d.weight": torch.cat([w["qk_conv.kernel"], w["value_conv.kernel"]])[:, None],
            "in_proj_b.weight": w["rates.weight"][:2],
            "in_proj_a.weight": w["rates.weight"][2:],
            "in_proj_z.weight": w["gate.weight"],
            "A_log": w["log_a"],
            "dt_bias": w["step_bias"],
            "norm.weight": w["norm.weight"],
            "out_proj.weight": w["out.weight"],
        },
    )


def test_mamba2_equals_that_of_transformers():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    config = Mamba2Config(hidden_size=16, num_heads=4, head_dim=8, state_size=6, n_groups=1, chunk_size=16)
    torch.manual_seed(0)
    assert_same_function(
        Mamba2(16, 8, state_size=6),
        Mamba2Mixer(config, 0),
        lambda w: {
            "in_proj.weight": torch.cat([w[f"{name}.weight"] for name in ("gate", "value", "bc", "rates")]),
            "conv1d.weight": torch.cat([w["value_conv.kernel"], w["bc_conv.kernel"]])[:, None],
            "conv1d.bias": torch.cat([w["value_conv.bias"], w["bc_conv.bias"]]),
            "A_log": w["log_a"],
            "dt_bias": w["step_bias"],
            "D": w["skip"],
            "norm.weight": w["norm.weight"],
            "out_proj.weight": w["out.weight"],
        },
    )


@pytest.mark.parametrize(("time", "window"), [(4, 5), (6, 5), (23, 5), (20, 5), (7, 1)])
def test_sliding_attention_equals_a_softmax_over_the_last_tokens(time, window):
    q, k, v = torch.randn(3, 2, time, 2, 8)
    distance = torch.arange(time)[:, None] - torch.arange(time)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
    assert_close(SlidingAttention(16, 8, window).attend(q, k, v, None), torch.einsum("bhij,bjhd->bihd", weights, v))


def test_the_borrowed_mixers_pass_every_check():  # the other four are in the tiny Hybrid
    assert [each for each in run_checks(hybrid("gclm", "rwkv7")) if each.status != "pass"] == []


@pytest.mark.parametrize("name", sorted(MIXERS.keys() - {"attention"}))
@torch.no_grad()
def test_decoding_past_the_window_is_exact_and_its_state_does_not_grow(name):
    model, ids, cache = randomised(hybrid(name)).eval(), torch.randint(64, (2, 300)), Cache()
    assert model.unlimited_context and not hybrid(name, "attention").unlimited_context
    pieces, sizes = [], []
    for piece in ids.split([3, 1, 294, 1, 1], 1):
        pieces.append(model(piece, cache))
        sizes.append(sum(value.numel() for module in model.modules() for value in cache[module].values()))
    assert_close(torch.cat(pieces, 1), model(ids), rtol=1e-3, atol=1e-3)
    assert len(set(sizes)) == 1


def test_the_list_names_each_layer_and_repeats_over_more_layers():
    def kinds(model):
        return [type(block.mixer) for block in model.blocks]

    assert kinds(hybrid("mamba2", "mamba2", "attention")) == [Mamba2, Mamba2, Attention]
    assert kinds(hybrid("deltanet", "sliding", layers=4)) == [GatedDeltaNet, SlidingAttention] * 2
    assert hybrid({"class_path": "mamba2", "init_args": {"state_size": 3}}).blocks[0].mixer.state_size == 3


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["mamba"], {}, r"no mixer 'mamba': choose from attention, sliding"),
        (["no_such.Mixer"], {}, "cannot import no_such.Mixer"),
        (["os.system"], {}, "not an nn.Module"),
        ([{"class_path": "mamba2", "init_args": {"size": 3}}], {}, "mamba2 takes .*state_size"),
        ([{"name": "mamba2"}], {}, "a mixer is a name, or a dict"),
        ([], {}, "mixers is empty"),
        (["deltanet", "attention"], {"layers": 3}, "multiple of 2"),
        (["deltanet"], {"head_dim": 5}, "multiple of head_dim"),
    ],
)
def test_a_mistake_in_the_mixers_is_named(names, settings, message):
    with pytest.raises(UserError, match=message):
        hybrid(*names, **settings)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A user's module, and a function that forgets it, as a new process would."""
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        sys.modules.pop("own", None)

    yield forget
    forget()


def test_a_users_mixer_trains_and_loads_only_when_it_is_named(own, tmp_path, story, capsys):
    spec = json.dumps([{"class_path": "own.Average", "init_args": {"scale": 2.0}}, "deltanet"])
    fit = ["fit", "-c", "configs/hybrid.yaml", "--model.mixers", spec, "--model.width", 16, "--data.path", story]
    fit += ["--data.tokenizer", "bytes", "--data.seq_len", 16, "--trainer.max_steps", 2, "--sample_tokens", 2]
    run(*fit, "--run_dir", tmp_path / "run")
    path = tmp_path / "run/checkpoints/last.ckpt"
    own()
    for named in (None, "lm_lightning.models.Hybrid"):
        with pytest.raises(UserError, match=r"own\.Average.*--model"):
            load(path, named)
    assert "own" not in sys.modules
    model = load(path, "own.Average")
    assert model.blocks[0].mixer.scale == 2 and not model.uses_cache
    own()
    with pytest.raises(UserError, match=r"own\.Average.*not one of this package's"):
        run(*fit[:3], *fit[5:], "--run_dir", tmp_path / "unnamed", "--model.init_from", path)
    assert "own" not in sys.modules
    run(*fit, "--run_dir", tmp_path / "further", "--model.init_from", path)
    assert result(tmp_path / "further")["val/loss"] < result(tmp_path / "run")["val/loss"]


def test_naming_a_mixer_does_not_trust_what_its_module_imports(own, tmp_path):
    model = hybrid("own.Average")
    model.hparams["mixers"] = ["own.Pretrained"]
    checkpoint.save(model, tmp_path / "changed.ckpt")
    with pytest.raises(UserError, match=r"own\.Pretrained.*not one of this package's"):
        load(tmp_path / "changed.ckpt", "own.Average")
