import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lm_lightning.batch import IGNORE
from lm_lightning.errors import UserError
from lm_lightning.models import Cache, SpikeWhale
from lm_lightning.models.spikewhale.attention import exclude_self
from lm_lightning.models.spikewhale.engram import Engram, ngram_hashes
from lm_lightning.models.spikewhale.experts import Experts
from lm_lightning.models.spikewhale.streams import ManifoldConnection, write
from tests.models.losses import loss_of

SMALL = {"width": 16, "layers": 2, "head_dim": 8, "q_rank": 6, "o_rank": 5, "engram_rows": 64, "engram_width": 4}
VARIANTS = [
    {},
    {"derf": True, "kv_heads": 2, "mtp_heads": 2, "streams": 3},
    {"static_streams": True, "active_experts": 1, "shared_experts": 0, "rope_dim": 8, "tie_head": True},
    {
        "experts": 0,
        "streams": 1,
        "engram_rows": 0,
        "q_rank": 0,
        "o_rank": 0,
        "rope_dim": 0,
        "xsa": False,
        "qk_norm": False,
    },
    {"width": 15, "head_dim": 6, "experts": 5, "active_experts": 3, "hash_layers": 2, "engram_order": 1},
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randomised(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def small(**options):
    return randomised(SpikeWhale(50, **SMALL | options))


def deepseek(name, *arguments, **sizes):
    module = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    if not hasattr(module, name):
        pytest.skip(f"this transformers has no {name}")
    return getattr(module, name)(module.DeepseekV4Config(vocab_size=50, hidden_size=16, **sizes), *arguments)


def rms(x, gain=1):
    return gain * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize(("static", "total"), [(False, 13_176_666), (True, 13_143_842)])
def test_the_default_sizes_give_the_specified_parameter_count(static, total):
    with torch.device("meta"):
        model = SpikeWhale(16512, static_streams=static)
    counts = model.parameter_counts()
    assert (counts["total"], counts["active"]) == (total, total - 4 * 2 * 3 * 256**2)


def test_the_flop_count_is_what_the_products_do():
    from torch.utils.flop_counter import FlopCounterMode

    model, ids = small(derf=True, mtp_heads=1, active_experts=4), torch.randint(50, (1, 12))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        loss_of(model, ids, ids)
    routed = 2 * 4 * 3 * 2 * 16**2  # inside an operator that the counter cannot see into
    masked = 2 * 2 * 12 * 4 * 8  # DERF also multiplies the half of the scores that it masks
    assert model.flops_per_token(12) / 3 == counter.get_total_flops() / 12 + routed - masked


@pytest.mark.parametrize("streams", [2, 3])
def test_mhc_matches_deepseek_v4(streams):
    ours = randomised(ManifoldConnection(16, streams, 0))
    oracle = deepseek("DeepseekV4HyperConnection", hc_mult=streams)
    oracle.fn, oracle.base, oracle.scale = ours.router, ours.bias, ours.scale
    x, y = torch.randn(2, 5, streams, 16, requires_grad=True), torch.randn(2, 5, 16)
    h, carried, post = ours(x.unbind(2))
    result = torch.stack([h, *write(carried, post, y)], 2)
    post, mix, h = oracle(x)
    expected = torch.cat([h[:, :, None], post[..., None] * y[:, :, None] + mix.mT @ x], 2)
    assert_close(result, expected)
    gradients = (torch.autograd.grad(z.sin().sum(), [x, *ours.parameters()]) for z in (result, expected))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("static", [False, True])
def test_the_first_gradient_already_tells_the_streams_apart(static):
    model, ids = SpikeWhale(50, **SMALL, static_streams=static), torch.randint(50, (2, 9))
    loss_of(model, ids, ids)[0].backward()
    connection = model.blocks[0].attention_connection
    first, second = connection.post.grad if static else connection.bias.grad[2:4]
    assert abs(first - second) > 1e-3 * abs(first + second)


@pytest.mark.parametrize("kind", ["moe", "hash_moe"])
def test_experts_match_deepseek_v4(kind):
    ours, h, ids = randomised(Experts(16, 8, 4, 2, 1)), torch.randn(2, 9, 16), torch.randint(50, (2, 9))
    sizes = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    oracle = deepseek(
        "DeepseekV4SparseMoeBlock", 0, mlp_layer_types=[kind], routed_scaling_factor=1.0, swiglu_limit=1e9, **sizes
    )
    oracle.gate.weight, oracle.experts.down_proj = ours.router, ours.down
    oracle.experts.gate_up_proj.data = torch.cat([ours.gate, ours.up], 1)
    shared = oracle.shared_experts
    shared.gate_proj.weight.data, shared.up_proj.weight.data = ours.shared.up.weight.chunk(2)
    shared.down_proj = ours.shared.down
    if kind == "hash_moe":
        oracle.gate.tid2eid = (torch.arange(50)[:, None] + torch.arange(2)) % 4
    outputs = ours(h.requires_grad_(), ids if kind == "hash_moe" else None)[0], oracle(h, ids)
    assert_close(*outputs)
    gradients = (torch.autograd.grad(y.sin().sum(), [h, ours.router, ours.down]) for y in outputs)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_collapsed_router_raises_the_balance_loss_and_is_pushed_back():
    experts, h = Experts(4, 4, 4, 1, 1), torch.eye(4)[None]
    experts.router.data = 5 * torch.eye(4)
    even = experts(h, None)[1]
    assert even.balance.item() == pytest.approx(1)
    experts.router.data = torch.tensor([5.0, -200, -200, 0])[:, None].repeat(1, 4)  # softplus underflows
    collapsed = experts(h, None)[1]
    assert collapsed.load.tolist() == [4, 0, 0, 0]
    assert collapsed.balance.item() == pytest.approx(4 / (1 + math.sqrt(math.log(2) / math.log1p(math.e**5))), rel=1e-5)
    collapsed.balance.backward()
    assert experts.router.grad.isfinite().all()
    assert (experts.router.grad[0] > 0).all() and (experts.router.grad[3] < 0).all()


def test_with_one_active_expert_the_task_still_trains_the_router():
    experts = randomised(Experts(8, 8, 4, 1, 0))
    experts(torch.randn(1, 5, 8), None)[0].sum().backward()
    assert experts.router.grad.abs().max() > 0.01


def test_the_loss_is_the_weighted_sum_of_its_logged_terms_and_nats_leave_them_out():
    model, (ids, targets) = small(mtp_heads=4), torch.randint(50, (2, 2, 3))
    targets[0, 1] = IGNORE
    total, nats, terms = loss_of(model, ids, targets)
    hidden, logits = model.features(ids).hidden, model(ids)
    entropy = F.cross_entropy(logits.mT, targets)
    z = logits.logsumexp(-1)[targets != IGNORE].square().mean()
    ahead = [F.cross_entropy(model.head(hidden + model.mtp[j - 1](hidden))[:, :-j].mT, targets[:, j:]) for j in (1, 2)]
    assert terms.keys() == {"z_loss", "mtp_loss", "balance_loss", "expert_load_min", "expert_load_max"}
    assert_close([nats.sum() / 5, terms["z_loss"], terms["mtp_loss"]], [entropy, z, sum(ahead) / 2])
    assert_close(total / 5, entropy + 1e-4 * z + 0.3 * sum(ahead) / 2 + 0.01 * terms["balance_loss"])
    total.backward()
    assert [bool(head.weight.grad.any()) for head in model.mtp] == [True, True, False, False]


def test_the_loss_does_not_depend_on_how_a_batch_is_divided():
    model, ids = small(mtp_heads=1, balance_weight=1.0), torch.randint(50, (4, 6))
    assert_close(sum(loss_of(model, row, row)[0] for row in ids.split(1)), loss_of(model, ids, ids)[0])


def test_only_learned_routers_have_a_balance_loss():
    assert not small(hash_layers=2).features(torch.randint(50, (1, 5))).losses


@pytest.mark.parametrize("derf", [False, True])
def test_attention_follows_its_equations(derf):
    model, ids = small(derf=derf, kv_heads=2), torch.randint(50, (1, 7))
    attention, seen = model.blocks[0].attention, []
    attention.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0][0].double(), output[0].double()]))
    model(ids)
    (h, result), w = seen, {name: p.double() for name, p in attention.named_parameters()}

    def turned(x):
        x = x.clone()
        for t in range(7):
            for j, pair in enumerate([slice(4, 6), slice(6, 8)]):
                cos, sin = (f(t * 10000 ** (-2 * j / 4)) for f in (math.cos, math.sin))
                x[t, pair] = x.new_tensor([[cos, -sin], [sin, cos]]) @ x[t, pair].clone()
        return x

    queries = (rms(h @ w["query.0.weight"].T, w["query.1.weight"]) @ w["query.2.weight"].T).split(8, 1)
    keys, values = ((h @ w[name].T).split(8, 1) for name in ("key.weight", "value.weight"))
    heads = []
    for a, q in enumerate(queries):
        scores = turned(rms(q, w["q_norm.weight"])) @ turned(rms(keys[a // 2], w["k_norm.weight"])).T / math.sqrt(8)
        p = (torch.erfc(-w["derf.alpha"][a] * scores - w["derf.bias"][a]) if derf else scores.exp()).tril()
        y, u = p / p.sum(1, keepdim=True) @ values[a // 2], F.normalize(values[a // 2])
        heads.append(y - (y * u).sum(1, keepdim=True) * u)
    expected = torch.cat(heads, 1) @ w["output.0.weight"].T @ w["output.1.weight"].T
    assert_close(result, expected, rtol=1e-4, atol=1e-4)


def test_derf_still_attends_when_every_score_is_far_below_zero():
    derf = small(derf=True).blocks[0].attention.derf
    derf.bias.data.fill_(-30)
    assert_close(derf(*torch.randn(2, 1, 5, 4, 8), torch.ones(1, 5, 4, 8)), torch.ones(1, 5, 4, 8))


def test_xsa_output_is_orthogonal_to_the_own_value_and_survives_a_zero_one():
    y, v = torch.randn(2, 5, 4, 8), torch.randn(2, 5, 1, 8)
    assert (exclude_self(y, v) * v).sum(-1).abs().max() < 1e-5
    assert_close(exclude_self(y.half(), torch.zeros_like(v).half()), y.half())


def test_ngram_hashes_match_the_test_vector():
    rows = [ngram_hashes(torch.tensor([[5, 7, 11][:order]]), order, 2)[0, 0] % 4096 for order in (1, 2, 3)]
    assert torch.stack(rows, 1).tolist() == [[1562, 1455, 2449], [2129, 69, 3732]]


def test_distinct_ngrams_fill_the_table_as_random_rows_would():
    rows = ngram_hashes(torch.cartesian_prod(*[torch.arange(16)] * 3), 3, 2)[:, 0] % 4096
    assert [len(head.unique()) for head in rows.T] == pytest.approx([4096 * (1 - 1 / math.e)] * 2, rel=0.03)


def test_engram_follows_its_equations():
    engram, ids, embedded = randomised(Engram(16, 64, 4, 2, 3)), torch.randint(50, (1, 6)), torch.randn(1, 6, 16)
    result, tables = engram(ids, embedded, None)[0], engram.tables.weight.view(2, 64, 4)
    for t in range(6):
        hashes = [ngram_hashes(ids[:, t + 1 - o : t + 1], o, 2)[0, 0] for o in range(1, min(3, t + 1) + 1)]
        memory = engram.up.weight @ torch.cat([tables[[0, 1], pair % 64] for pair in hashes]).mean(0)
        gate = engram.gate.weight @ torch.cat([memory, embedded[0, t]]) + engram.gate.bias
        assert_close(result[t], memory * engram.gamma * (1 + torch.erf(engram.alpha * gate + engram.bias)) / 2)


@pytest.mark.parametrize("options", VARIANTS)
@torch.no_grad()
def test_every_variant_decodes_in_pieces_as_in_one_pass(options):
    model, ids, cache = small(**options), torch.randint(50, (2, 12)), Cache()
    pieces = [model(piece, cache) for piece in ids.split([1, 1, 4, 1, 5], 1)]
    assert_close(torch.cat(pieces, 1), model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "bfloat16 weights"])
def test_every_variant_gives_every_parameter_a_gradient_even_from_one_token(options, precision):
    dtype, model = getattr(torch, precision.split()[0]), small(**options)
    model = model.to(dtype) if "weights" in precision else model
    for ids in torch.randint(50, (1, 1)), torch.randint(50, (2, 9)):
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=precision in ("bfloat16", "float16")):
            total = loss_of(model, ids, ids)[0]
        total.backward()
        assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize(
    "options",
    [
        {"kv_heads": 3},
        {"rope_dim": 3},
        {"rope_dim": 10},
        {"head_dim": 1},
        {"active_experts": 5},
        {"active_experts": 0},
        {"hash_layers": 3},
        {"streams": 0},
        {"experts": -1},
        {"mtp_heads": -1},
        {"engram_order": 0},
        {"dropout": 1.0},
    ],
)
def test_impossible_sizes_are_refused_by_name(options):
    with pytest.raises(UserError, match=next(iter(options))):
        small(**options)
