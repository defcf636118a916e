import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lm_lightning.models import Cache
from lm_lightning.models.layers import causal_attention, rms_norm, rotary_table, rotate, with_past_keys

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("head_dim", "size"), [(8, 8), (8, 4), (7, 4)])
def test_rotation_turns_each_pair_by_its_angle(head_dim, size):
    x = torch.randn(2, 5, 3, head_dim)
    expected = x.clone()
    for t in range(5):
        for j in range(size // 2):
            a, b = (head_dim - size + i for i in (2 * j, 2 * j + 1))
            angle = (t + 11) * 100 ** (-2 * j / size)
            expected[:, t, :, a] = x[:, t, :, a] * math.cos(angle) - x[:, t, :, b] * math.sin(angle)
            expected[:, t, :, b] = x[:, t, :, b] * math.cos(angle) + x[:, t, :, a] * math.sin(angle)
    assert_close(rotate(x, rotary_table(11, 5, size, 100, CPU)), expected)


def test_far_positions_keep_their_angles_in_bfloat16():
    x = torch.randn(1, 4, 1, 8).bfloat16()
    expected = rotate(x.float(), rotary_table(3001, 4, 8, 1e4, CPU)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(rotate(x, rotary_table(3001, 4, 8, 1e4, CPU)), expected)


@pytest.mark.parametrize("pieces", [[90], [1] * 90, [4, 3, 1, 50, 1, 31]])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_attention_in_cached_pieces_equals_the_formula(pieces, kv_heads):
    q, (k, v) = torch.randn(2, 90, 4, 8), torch.randn(2, 2, 90, kv_heads, 8)
    shared = torch.arange(4) // (4 // kv_heads)
    scores = torch.einsum("bthd,bshd->bhts", q, k[:, :, shared]) / 8**0.5 + torch.full((90, 90), -torch.inf).triu(1)
    expected = torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v[:, :, shared])
    cache, owner = Cache(), nn.Identity()
    parts = zip(*(x.split(pieces, 1) for x in (q, k, v)), strict=True)
    found = [causal_attention(new, *with_past_keys(cache, owner, *rest)) for new, *rest in parts]
    assert_close(torch.cat(found, 1), expected)


@pytest.mark.parametrize("time", [1, 70, 128, 600])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_attention_in_bfloat16_has_the_values_and_gradients_of_torchs_in_float32(time, kv_heads):
    inputs = [torch.randn(2, time, heads, 8).bfloat16().requires_grad_() for heads in (4, kv_heads, kv_heads)]
    upstream = torch.randn(2, time, 4, 8)
    results = []
    for y in (causal_attention(*inputs).float(), causal_attention(*(x.float() for x in inputs))):
        results.append([y, *torch.autograd.grad(y, inputs, upstream)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).float().norm() <= 0.015 * wanted.float().norm() + 1e-6


@pytest.mark.parametrize("shared", [6, 10, 60])
def test_attention_in_bfloat16_is_not_spoilt_by_large_scores(shared):
    q, k, v = torch.randn(3, 1, 256, 2, 64).bfloat16()
    q[..., 0], k[..., 0] = 2 * shared, 2 * shared  # adds 18, 50 or 1,800 to every score
    wanted = causal_attention(q.float(), k.float(), v.float())
    assert (causal_attention(q, k, v) - wanted).norm() < 0.02 * wanted.norm()


def test_attention_in_bfloat16_saves_memory_that_is_linear_in_time():
    def saved(time):
        sizes, x = [], torch.randn(1, time, 2, 8).bfloat16().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            causal_attention(x, x, x)
        return sum(sizes)

    assert saved(4096) <= 4 * saved(1024)


@pytest.mark.parametrize(
    ("capability", "dtype", "masked", "kv_heads"),
    [
        ((9, 0), "bfloat16", False, 2),
        ((9, 0), "bfloat16", True, 4),
        ((7, 5), "float16", False, 4),
        ((9, 0), "float32", False, 4),
    ],
)
def test_cuda_shares_heads_only_where_flash_attention_can(monkeypatch, capability, dtype, masked, kv_heads):
    seen = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: seen.append(k) or q)
    q, k = (torch.randn(1, 6, heads, 8, dtype=getattr(torch, dtype)) for heads in (4, 2))
    causal_attention(q, k, k, mask=torch.ones(6, 6, dtype=torch.bool) if masked else None)
    assert_close(seen[0].transpose(1, 2), k.repeat_interleave(kv_heads // 2, 2))


@pytest.mark.parametrize("gain", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_rms_norm_and_its_gradients_equal_the_formula(gain, autocast):
    source, weight = (torch.randn(3, 5, 40) + 1).requires_grad_(), torch.randn(20, requires_grad=True)
    x, upstream = source[..., 20:].transpose(0, 1), torch.randn(5, 3, 20) + 1
    inputs = (source, weight) if gain else (source,)
    expected = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (weight if gain else 1)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = rms_norm(x, weight if gain else None)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, inputs, upstream))
