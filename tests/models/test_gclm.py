import pytest
import torch
from safetensors.torch import load_file

from benchmarks.plain_gclm import PlainGCLM
from lm_lightning import UserError
from lm_lightning.convert import convert
from lm_lightning.models import GCLM, Cache
from tests.models.losses import loss_of


def test_logits_loss_and_gradients_match_the_original_script(shared, tmp_path):
    folder = shared / "reference/gclm_script"
    expected = load_file(folder / "expected.safetensors")
    model = convert(folder / "model.pt", folder / "vocab_map.pt")
    torch.testing.assert_close(model(expected["inputs"]), expected["logits"], rtol=0, atol=1e-4)
    loss = loss_of(model, expected["inputs"], expected["targets"])[0] / expected["targets"].numel()
    assert loss.item() == pytest.approx(expected["loss"].item(), abs=1e-4)

    loss.backward()
    torch.save({key[5:]: value for key, value in expected.items() if key.startswith("grad.")}, tmp_path / "grads.pt")
    gradients = convert(tmp_path / "grads.pt", folder / "vocab_map.pt").state_dict()  # under our names
    torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, gradients, rtol=0, atol=1e-5)


def test_the_benchmarks_plain_implementation_is_the_same_model():
    torch.manual_seed(0)
    ours, plain = GCLM(30, 70, width=8, layers=3, global_kernel=12), PlainGCLM(30, 70, 8, 3, 12, 32)
    names = {"ln1": "local_conv.norm", "depthwise.weight": "local_conv.kernel", "depthwise": "local_conv"}
    names |= {
        "pointwise": "local_conv.pointwise",
        "ln2": "global_conv.norm",
        "ln3": "norm",
        "ff.0": "up",
        "ff.2": "down",
    }
    weights = {}
    for name, value in plain.state_dict().items():
        old, new = next(((old, new) for old, new in names.items() if old in name), ("kernel", "global_conv.kernel"))
        weights[name.replace(old, new)] = value.squeeze()
    ours.load_state_dict(weights)
    ids = torch.randint(30, (2, 70))
    torch.testing.assert_close(ours(ids), plain(ids))


def test_the_default_size():
    with torch.device("meta"):
        assert GCLM(11_709).parameter_counts()["total"] == 10_612_157


def test_a_position_sees_exactly_its_receptive_field():
    torch.manual_seed(0)
    model, cache = GCLM(30, 64, width=16, global_kernel=10, positions=0), Cache()
    ids = torch.randint(29, (8, 64))
    ids = torch.cat([ids, ids.index_fill(1, torch.tensor(0), 29)])  # the same rows, but for their first token
    for parameter in model.double().parameters():
        parameter.data.normal_(0, 0.7)
    logits = torch.cat([model(token, cache) for token in ids.split(1, 1)], 1)  # no FFT, so no rounding noise
    reached = (logits[:8] - logits[8:]).abs().amax((0, 2)) > 1e-12
    assert reached.tolist() == [t < 1 + 2 * 9 + 4 * 4 for t in range(64)]


@pytest.mark.parametrize("positions", [None, 0])
def test_cached_decoding_equals_the_full_pass(positions):
    torch.manual_seed(0)
    model, cache = GCLM(30, 40, width=8, global_kernel=12, positions=positions), Cache()
    ids = torch.randint(30, (2, 40))
    pieces = [model(piece, cache) for piece in ids.split([3, 1, 1, 17, *[1] * 18], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids))


def test_a_window_past_the_position_table_is_refused():
    with pytest.raises(UserError, match="longer than this model's 16 positions"):
        GCLM(30, 16, width=8)(torch.zeros(1, 17, dtype=torch.long))


@pytest.mark.parametrize("size", [{"width": 0}, {"layers": -1}, {"fft_size": 256}, {"fft_size": 1000}, {"dropout": 1}])
def test_impossible_sizes_are_refused_by_name(size):
    with pytest.raises(UserError, match=next(iter(size))):
        GCLM(30, 16, **size)
