"""Hooks, LoRA, quantisation and `torch.compile` work on our architectures as on any PyTorch module."""

import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision
from torch import nn
from torch.testing import assert_close

from lm_lightning.checks.suite import randomised
from lm_lightning.models import Cache
from tests.models.losses import loss_of
from tests.models.tiny import TINY, tiny

IDS = torch.randint(257, (2, 9), generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.parametrize("name", [name for name in TINY if name != "Pretrained"])


def train(model):
    return loss_of(model.train(), IDS[:, :-1], IDS[:, 1:])[0]


@torch.no_grad()
def validate(model):
    return model.eval().score(model.features(IDS[:, :-1]).hidden, IDS[:, 1:]).nats


@torch.no_grad()
def decode(model):
    cache = Cache()
    return torch.cat([model.eval()(token, cache) for token in IDS[:1, :2].split(1, 1)], 1)


def linears(model, prefix=""):
    modules = model.named_modules()
    return {path: layer for path, layer in modules if type(layer) is nn.Linear and path.startswith(prefix)}


@pytest.mark.parametrize("run", [train, validate, decode])
def test_a_hook_on_any_linear_layer_changes_the_result(name, run):
    model = randomised(tiny(name))
    before = run(model)
    for path, layer in linears(model).items():
        with layer.register_forward_hook(lambda _module, _inputs, y: y.flip(-1)):
            changed = not torch.equal(run(model), before)
        assert changed == (run is train or not path.startswith("mtp.")), path  # MTP heads exist only for training


def test_lora_trains_every_linear_layer_and_merges(name):
    peft = pytest.importorskip("peft")
    model = randomised(tiny(name))
    targets, before = list(linears(model)), decode(model)
    lora = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    train(model).backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    assert len(trained) == 2 * len(targets) and all(p.grad.any() for p in trained)
    adapted = validate(model), decode(model)
    assert not torch.allclose(adapted[1], before, atol=0.1)
    merged = lora.merge_and_unload()
    assert_close((validate(merged), decode(merged)), adapted, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantisation_replaces_every_linear_layer(name):
    model = randomised(tiny(name)).eval()
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not [module for module in quantised.modules() if isinstance(module, nn.Linear)]
    for run in (validate, decode):
        assert 0 < (run(quantised) - run(model)).abs().mean() < 0.1


def test_the_whole_objective_is_one_graph_with_the_same_gradients(name):
    torch.compiler.reset()
    model = randomised(tiny(name)).train()
    objectives = torch.compile(loss_of, backend="eager", fullgraph=True), loss_of
    losses = [objective(model, IDS[:, :-1], IDS[:, 1:])[0] for objective in objectives]
    assert_close(*([x, *torch.autograd.grad(x, list(model.parameters()))] for x in losses), rtol=1e-4, atol=1e-4)


def test_pure_bfloat16_rounds_no_table(name):
    """Lightning's `bf16-true` casts buffers along with the weights, and makes bfloat16 the default dtype."""
    model, tables = tiny(name, seq_len=600), []
    assert not list(model.buffers())
    for block in model.blocks:
        if hasattr(block, "attention"):
            block.attention.register_forward_pre_hook(lambda _module, inputs: tables.append(inputs[1]))
    model(torch.zeros(1, 600, dtype=torch.long))
    exact = tables.copy()
    tables.clear()
    plugin = HalfPrecision("bf16-true")
    with plugin.forward_context():
        assert plugin.convert_module(model)(torch.zeros(1, 600, dtype=torch.long)).dtype == torch.bfloat16
    assert_close(tables, exact, rtol=0, atol=0)
    assert bool(tables) == (name in ("GPT", "SpikeWhale"))
