import math
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from lm_lightning.errors import UserError
from lm_lightning.models import RWKV, RWKV7, Cache
from tests.models.losses import loss_of


def randomised(cls, **sizes):
    torch.manual_seed(0)
    model = cls(50, **{"width": 32, "layers": 3} | ({"head_dim": 8} if cls is RWKV7 else {}) | sizes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def renamed(name, changes):
    frame = {"^input_norm": "blocks.0.ln0", "^norm": "ln_out", "time_mix.norm": "ln1", "channel_mix.norm": "ln2"}
    frame |= {"ffn.up": "key", "ffn.down": "value"}
    for ours, theirs in (frame | changes).items():
        name = re.sub(ours, theirs, name)
    return name


def test_rwkv4_has_the_logits_and_gradients_of_transformers():
    from transformers import RwkvConfig, RwkvForCausalLM

    ours, ids = randomised(RWKV), torch.randint(50, (2, 21))
    oracle = RwkvForCausalLM(RwkvConfig(vocab_size=50, hidden_size=32, num_hidden_layers=3, rescale_every=0))
    changes = {"embedding": "embeddings", "ln0": "pre_ln", "time_mix": "attention", "channel_mix": "feed_forward"}
    changes |= {"mix.k": "time_mix_key", "mix.v": "time_mix_value", "mix.r": "time_mix_receptance"}
    changes |= {"decay": "time_decay", "bonus": "time_first", "^(?!head)": "rwkv."}
    pairs = [(p, oracle.get_parameter(renamed(name, changes))) for name, p in ours.named_parameters()]
    assert len(pairs) == len(list(oracle.parameters()))
    for mine, theirs in pairs:
        theirs.data.copy_(mine.view_as(theirs))
    logits = ours(ids), oracle(ids, use_cache=False).logits
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    sum(x.logsumexp(-1).mean() for x in logits).backward()
    for mine, theirs in pairs:
        torch.testing.assert_close(mine.grad, theirs.grad.view_as(mine), rtol=1e-3, atol=1e-5)


@pytest.fixture
def rwkv_package(monkeypatch):
    for name, value in {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}.items():
        monkeypatch.setenv(name, value)
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    flags = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32  # the import sets them for the whole process
    yield pytest.importorskip("rwkv.model")
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = flags


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_rwkv7_has_the_logits_of_the_rwkv_package(rwkv_package, tmp_path):
    ours, ids = randomised(RWKV7), torch.randint(50, (1, 45))
    changes = {"embedding": "emb", "time_mix": "att", "channel_mix": "ffn", r"mix\.": "x_", "mix$": "x_k"}
    for name, letter in {"decay": "w", "rate": "a", "residual": "v", "gate": "g"}.items():
        changes |= {
            f"{name}$": f"{letter}0",
            f"{name}_lora.0.weight": f"{letter}1",
            f"{name}_lora.2.weight": f"{letter}2",
        }
    changes |= {"erase": "k_k", "write": "k_a", "bonus": "r_k", "head_gain": "ln_x.weight", "head_bias": "ln_x.bias"}
    weights = {
        renamed(name, changes): p.T if "_lora" in name else p.view(4, 8) if "bonus" in name else p
        for name, p in ours.state_dict().items()
    }
    torch.save(weights, tmp_path / "model.pth")
    expected, _ = rwkv_package.RWKV(str(tmp_path / "model"), "cpu fp32").forward(
        ids[0].tolist(), None, full_output=True
    )
    torch.testing.assert_close(ours(ids)[0], expected, rtol=1e-4, atol=1e-4)


def test_rwkv4_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = RWKV(24000)
    matrices = 24000 * 512 + 13 * 4 * 512**2
    assert model.parameter_counts()["total"] == 24000 * 512 + matrices + (11 * 4 + 4) * 512
    assert model.flops_per_token() == pytest.approx(6 * matrices, rel=0.01)


def test_rwkv4_starts_from_the_published_values():
    first, _, last = (block.time_mix for block in RWKV(50, width=9, layers=3).blocks)
    assert first.decay[[0, 4, 8]].tolist() == pytest.approx([-5, -5 + 8 * 0.5**0.7, 3], abs=1e-6)
    assert last.decay[4].item() == pytest.approx(-3)
    assert (first.bonus[:3] - math.log(0.3)).tolist() == pytest.approx([0, 0.5, -0.5], abs=1e-6)
    assert last.mix["v"][3].item() == pytest.approx((1 / 3) ** (1 / 3) + 0.3)
    torch.testing.assert_close(first.value.weight @ first.value.weight.T, torch.eye(9))


@pytest.mark.parametrize(
    ("cls", "own"),
    [(RWKV, {"decay": 3 * 32, "bonus": 3 * 32}), (RWKV7, {"decay": 3 * 32, "low_rank": 11 * 2 * 32 * 32})],
)
def test_the_recipes_can_name_their_parameter_groups(cls, own):
    sizes = {name: sum(p.numel() for p in group) for name, group in randomised(cls).parameter_groups().items()}
    assert sizes.keys() == {"embedding", "head", "matrix", "vector", *own}
    assert own.items() <= sizes.items()


@pytest.mark.parametrize("cls", [RWKV, RWKV7])
@pytest.mark.parametrize("decay", [-100, 100])
def test_extreme_decays_and_large_keys_give_finite_gradients(cls, decay):
    model, ids = randomised(cls), torch.randint(50, (2, 70))
    for block in model.blocks:
        block.time_mix.decay.data.fill_(decay)
        block.time_mix.key.weight.data.mul_(100)
    loss_of(model, ids, ids)[0].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("cls", [RWKV, RWKV7])
@pytest.mark.parametrize("autocast", [True, False], ids=["float16 autocast", "bfloat16 weights"])
def test_low_precision_stays_near_float32(cls, autocast):
    model, ids = randomised(cls), torch.randint(50, (2, 40))
    expected = loss_of(model, ids, ids)[0].item()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        total = loss_of((model if autocast else model.bfloat16()), ids, ids)[0]
    total.backward()
    assert total.item() == pytest.approx(expected, rel=0.02)
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("cls", [RWKV, RWKV7])
@torch.no_grad()
def test_decoding_past_the_window_is_exact_and_its_state_does_not_grow(cls):
    model, ids, cache = randomised(cls, seq_len=8), torch.randint(50, (2, 60)), Cache()
    logits, held = [], set()
    for token in ids.split(1, 1):
        logits.append(model(token, cache))
        held.add(sum(x.untyped_storage().nbytes() for x in tree_leaves([cache[m] for m in model.modules()])))
    torch.testing.assert_close(torch.cat(logits, 1), model(ids), rtol=1e-4, atol=1e-4)
    assert len(held) == 1


@pytest.mark.parametrize(
    ("cls", "sizes", "name"),
    [
        (RWKV, {"width": 0}, "width"),
        (RWKV, {"ffn_width": -1}, "ffn_width"),
        (RWKV, {"dropout": 1.0}, "dropout"),
        (RWKV7, {"layers": 0}, "layers"),
        (RWKV7, {"head_dim": 1}, "head_dim"),
        (RWKV7, {"head_dim": 5}, r"width \(32\) must be a multiple of head_dim"),
    ],
)
def test_impossible_sizes_are_refused_by_name(cls, sizes, name):
    with pytest.raises(UserError, match=name):
        randomised(cls, **sizes)
