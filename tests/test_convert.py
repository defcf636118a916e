from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lm_lightning
from lm_lightning import checkpoint, storage
from lm_lightning.convert import convert, with_byte_tokens
from lm_lightning.errors import UserError
from tests.runs import run

USED = [11, 995, 31373]  # ",", " world" and "hello" to GPT-2


def script_weights(layers=4, every=3):
    shapes = {"emb.weight": (6, 8), "pos.weight": (16, 8), "head.weight": (6, 8), "head.bias": (6,)}
    norms = ["ln"]
    for layer in range(layers):
        own = {"local.dw.weight": (8, 1, 3), "local.dw.bias": (8,), "local.pw.weight": (8, 8, 1), "local.pw.bias": (8,)}
        own |= {"ff.0.weight": (12, 8), "ff.0.bias": (12,), "ff.2.weight": (8, 12), "ff.2.bias": (8,)}
        norms += [f"layers.{layer}.ln1", f"layers.{layer}.ln3"]
        if layer % every == 0:
            own["global_conv.kernel"] = (8, 5)
            norms.append(f"layers.{layer}.ln2")
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes |= {f"{norm}.{part}": (8,) for norm in norms for part in ("weight", "bias")}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(script_weights(), "model.pt")
    torch.save({"used_tokens": USED, "id2new": {11: 3, 995: 4, 31373: 5}, "PAD_ID": 0, "EOS_ID": 2}, "vocab_map.pt")
    return ["model.pt", "vocab_map.pt"]


def test_the_converted_checkpoint_gives_the_logits_and_ids_of_the_script(shared, tmp_path):
    folder = shared / "reference/gclm_script"
    run("convert", folder / "model.pt", folder / "vocab_map.pt", "--output", tmp_path / "gclm.ckpt")
    model, expected = lm_lightning.load(tmp_path / "gclm.ckpt"), load_file(folder / "expected.safetensors")
    torch.testing.assert_close(model(expected["inputs"]), expected["logits"], atol=1e-4, rtol=0)
    text, new_ids = (folder / "data.txt").read_text(), torch.load(folder / "vocab_map.pt")["id2new"]
    assert model.tokenizer.encode(text) == [new_ids[token] for token in model.tokenizer.base.encode(text)]


def test_a_converted_checkpoint_generates_in_its_own_words(files):
    run("convert", *files, "--output", "gclm.ckpt")
    model = lm_lightning.load("gclm.ckpt")
    model.head.bias.data[2] = -100  # no early end
    pieces = list(lm_lightning.generate(model, "hello, world", max_new_tokens=20, seed=0))
    assert len(pieces) == 20
    assert set(pieces) <= {",", " world", "hello"}
    with pytest.raises(UserError, match="cannot spell 'bye'"):
        model.tokenizer.encode("bye")


def test_added_bytes_spell_any_text_and_leave_the_predictions_alone(files):
    exact, grown, ids = convert(*files), convert(*files, add_bytes=True), torch.tensor([[5, 3, 4]])
    assert grown.tokenizer.encode("hello, world") == [5, 3, 4]
    assert grown.tokenizer.decode(grown.tokenizer.encode("bye 🌍")) == "bye 🌍"
    torch.testing.assert_close(grown(ids)[..., :6], exact(ids))
    assert grown(ids).softmax(2)[..., 6:].sum(2).max() <= 0.01


@pytest.mark.parametrize(
    ("flags", "text"), [([], "hello, world"), ([], "Something new. "), (["--add_bytes"], "Something new. ")]
)
def test_a_converted_checkpoint_fine_tunes(files, flags, text):
    run("convert", *files, "--output", "gclm.ckpt", *flags)
    Path("text.txt").write_text(text * 100)
    start = [
        "--config",
        str(Path(__file__).parents[1] / "configs/gclm.yaml"),
        "--model.init_from",
        "gclm.ckpt",
        "--run_dir",
        "run",
    ]
    run("fit", *start, "--data.path", "text.txt", "--data.seq_len", 16, "--trainer.max_steps", 4)
    before, after = convert(*files, add_bytes=True), lm_lightning.load("run/checkpoints/last.ckpt")
    assert after.tokenizer.fingerprint == before.tokenizer.fingerprint
    assert 0 < (after.head.weight - before.head.weight).abs().max() < 0.1


@pytest.mark.parametrize(("layers", "every"), [(1, 1), (4, 3), (3, 3), (2, 1)])
def test_sizes_come_from_the_shapes_even_of_a_compiled_model(files, layers, every):
    torch.save({f"_orig_mod.{name}": value for name, value in script_weights(layers, every).items()}, "model.pt")
    model = convert(*files)
    assert [block.global_conv is not None for block in model.blocks] == [i % every == 0 for i in range(layers)]
    assert model.max_len == 16


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.pt", {"used_tokens": USED}, "give model.pt first"),
        ("model.pt", {"weight": torch.ones(2)}, "not the state dict"),
        ("model.pt", script_weights() | {"extra.weight": torch.ones(2)}, "extra.weight"),
        ("model.pt", {"emb.weight": Path()}, "could run code"),
        ("model.pt", 3, "damaged or not a file of the GCLM script"),
        ("vocab_map.pt", {}, "no list of used_tokens"),
        ("vocab_map.pt", {"used_tokens": USED[:2]}, "has 5 ids and model.pt has 6"),
        ("vocab_map.pt", {"used_tokens": USED[::-1]}, "does not number its tokens"),
        ("vocab_map.pt", {"used_tokens": USED, "EOS_ID": 1}, "does not number its tokens"),
    ],
)
def test_a_wrong_file_is_refused_and_nothing_is_written(files, name, content, message):
    torch.save(content, name)
    with pytest.raises(UserError, match=message):
        run("convert", *files, "--output", "gclm.ckpt")
    assert not Path("gclm.ckpt").exists()


def test_a_checkpoint_gains_byte_tokens_only_if_it_lacks_them(files):
    run("convert", *files, "--output", "exact.ckpt")
    grown = with_byte_tokens(storage.read_checkpoint("exact.ckpt"))
    model, expected = checkpoint.restore(grown, "exact.ckpt", None), convert(*files, add_bytes=True)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert model.tokenizer.fingerprint == expected.tokenizer.fingerprint
    assert with_byte_tokens(grown) is grown


def test_an_existing_output_is_kept(files):
    before = Path("model.pt").read_bytes()
    with pytest.raises(UserError, match="already exists"):
        run("convert", *files, "--output", "model.pt")
    assert Path("model.pt").read_bytes() == before
