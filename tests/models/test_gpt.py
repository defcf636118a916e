import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lm_lightning import UserError
from lm_lightning.checks.suite import randomised, run_checks
from lm_lightning.models.layers import FeedForward
from tests.models.losses import loss_of
from tests.models.tiny import tiny

IDS = torch.randint(257, (2, 21), generator=torch.Generator().manual_seed(0))


def renamed(ours, head_dim):
    """Our tensors under the library's names. Its rotary pairs are the halves of a head, so those entries move."""

    def halves(x):
        return x.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    theirs = {"model.embed_tokens": ours["embedding.weight"], "model.norm": ours["norm.weight"]}
    theirs["lm_head"] = ours.get("head.weight", ours["embedding.weight"])
    for layer in range(2):
        block = {key.split(".", 2)[2][: -len(".weight")]: x for key, x in ours.items() if f"blocks.{layer}." in key}
        q, k, v = block["attention.qkv"].split([4 * head_dim, 2 * head_dim, 2 * head_dim])
        gate, up = block["feed_forward.up"].chunk(2)
        parts = {
            "input_layernorm": block["attention_norm"],
            "post_attention_layernorm": block["feed_forward_norm"],
            "self_attn.q_proj": halves(q),
            "self_attn.k_proj": halves(k),
            "self_attn.v_proj": v,
            "self_attn.o_proj": block["attention.out"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block["feed_forward.down"],
        }
        if "attention.qk_norm" in block:
            parts["self_attn.q_norm"] = parts["self_attn.k_norm"] = halves(block["attention.qk_norm"])
        theirs |= {f"model.layers.{layer}.{name}": x for name, x in parts.items()}
    return {f"{name}.weight": x for name, x in theirs.items()}


@pytest.mark.parametrize(("kind", "head_dim", "tied"), [("llama", 8, False), ("llama", 12, True), ("qwen3", 8, False)])
def test_logits_loss_and_gradients_equal_llamas_or_with_qk_norm_qwen3s(kind, head_dim, tied):
    settings = {"head_dim": head_dim, "tie_head": tied, "qk_norm": kind == "qwen3", "bigram_rows": 0}
    model = randomised(tiny("GPT", activation="swiglu", rope_theta=500.0, **settings))
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=257, num_hidden_layers=2, head_dim=head_dim, rope_theta=500.0, **sizes
    )
    oracle, weights = transformers.AutoModelForCausalLM.from_config(config), dict(model.named_parameters())
    expected = torch.func.functional_call(oracle, renamed(weights, head_dim), IDS, {"labels": IDS}, strict=False)

    loss = loss_of(model, IDS[:, :-1], IDS[:, 1:])[0] / IDS[:, 1:].numel()
    assert_close(model(IDS), expected.logits)
    assert_close(loss, expected.loss)
    assert_close(*(torch.autograd.grad(x, list(weights.values())) for x in (loss, expected.loss)))


@pytest.mark.parametrize("gated", [False, True])
def test_the_feed_forward_equals_the_formula(gated):
    torch.manual_seed(0)
    layer, x, upstream = FeedForward(8, 12, gated), torch.randn(2, 5, 8, requires_grad=True), torch.randn(2, 5, 8)
    inner = x @ layer.up.weight.T
    active = inner[..., :12] * inner[..., :12].sigmoid() * inner[..., 12:] if gated else inner.clamp(min=0) ** 2
    expected, inputs = active @ layer.down.weight.T, (x, *layer.parameters())
    assert_close(torch.autograd.grad(layer(x), inputs, upstream), torch.autograd.grad(expected, inputs, upstream))
    for grad_enabled in (True, False):
        with torch.set_grad_enabled(grad_enabled):
            assert_close(layer(x), expected)


def test_the_bigram_hash_is_stable_and_spreads_the_pairs():
    bigram = tiny("GPT", bigram_rows=4096).bigram
    bigram.table.weight.data[:, 0] = torch.arange(4096)
    assert bigram(torch.tensor([[5, 7]]), None)[0, :, 0].tolist() == [1162, 3877]  # stored weights rely on these
    pairs = torch.cartesian_prod(torch.arange(64, 128), torch.arange(64, 128))
    assert len(bigram(pairs, None)[:, 1, 0].unique()) > 0.55 * 4096  # a random function fills 63%


def test_the_soft_cap_bounds_the_logits_and_is_in_the_loss():
    plain, capped = randomised(tiny("GPT")), randomised(tiny("GPT", logit_softcap=0.5))
    assert_close(capped(IDS), 0.5 * (plain(IDS) / 0.5).tanh())
    assert_close(loss_of(capped, IDS, IDS)[1], -capped(IDS).log_softmax(2).gather(2, IDS[..., None])[..., 0])


def test_the_flop_count_is_what_a_forward_pass_does():
    model = tiny("GPT").eval()
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(IDS)
    masked_half = model.mixing_flops(21)  # the counter sees whole score matrices
    assert counter.get_total_flops() == (model.flops_per_token(21) / 3 + masked_half) * IDS.numel()


@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 5},
        {"kv_heads": 3},
        {"head_dim": 7},
        {"layers": 0},
        {"activation": "gelu"},
        {"bigram_rows": -1},
        {"logit_softcap": 0},
        {"dropout": 1},
    ],
)
def test_impossible_sizes_are_refused_by_name(settings):
    with pytest.raises(UserError, match=f"^{next(iter(settings))}"):
        tiny("GPT", **settings)


def test_value_embeddings_follow_their_equation():
    model = randomised(tiny("GPT", layers=3, bigram_rows=0, value_embeddings=True))
    plain = tiny("GPT", layers=3, bigram_rows=0)
    plain.load_state_dict(model.state_dict(), strict=False)
    assert [block.attention.value_embedding is not None for block in model.blocks] == [True, False, True]

    def add_values(own):
        def hook(_, inputs, qkv):  # 4 query heads, 2 key heads and 2 value heads, each of 8
            gates = 3 * torch.sigmoid(inputs[0][..., :12] @ own.gate.weight.T)
            return qkv + torch.nn.functional.pad(gates.repeat_interleave(8, -1) * own.table.weight[IDS], (48, 0))

        return hook

    for block, own in zip(plain.blocks, model.blocks, strict=True):
        if own.attention.value_embedding is not None:
            block.attention.qkv.register_forward_hook(add_values(own.attention.value_embedding))
    assert_close(model(IDS), plain(IDS), atol=1e-4, rtol=1e-4)
    assert [name for name, status, _ in run_checks(tiny("GPT", value_embeddings=True)) if status != "pass"] == []
