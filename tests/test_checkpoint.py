import os
import shutil
import sys

import pytest
import torch

from lm_lightning import UserError, load, migrate, storage
from tests.runs import ROOT, result, run

FORMATS = ROOT / "tests/formats"
GOOD = FORMATS / "run-1/checkpoints/last.ckpt"


def altered(tmp_path, **changes):
    checkpoint = torch.load(GOOD, weights_only=True)
    checkpoint[storage.KEY] |= changes
    torch.save(checkpoint, tmp_path / "altered.ckpt")
    return tmp_path / "altered.ckpt"


@pytest.mark.parametrize("name", ["run-1", "run-2", "run-2-lora"])
def test_a_stored_run_folder_scores_as_it_did_and_goes_on(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FORMATS / name, tmp_path / "run"))
    before = result(".")
    run("validate", "--ckpt_path", "checkpoints/last.ckpt", "--output", "again/result.json")
    assert result("again")["val/bpb"] == pytest.approx(before["val/bpb"], rel=1e-5)
    run("fit", "--config", "config.yaml", "--trainer.max_steps", before["step"] + 2)
    assert result(".")["step"] == before["step"] + 2 and result(".")["val/bpb"] < before["val/bpb"]


def test_load_gives_a_model_in_eval_mode_with_its_tokenizer():
    model = load(GOOD)
    ids = model.tokenizer.encode("the 世界")
    assert not model.training and model.tokenizer.decode(ids) == "the 世界"
    assert model(torch.tensor([ids])).shape == (1, len(ids), model.tokenizer.vocab_size)


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="pickled Python objects"):
        load(altered(tmp_path, settings=Trap()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["trap.Net", "lm_lightning.models.base.checkpoint", "lm_lightning.models.Cache"])
def test_a_class_that_is_not_one_of_our_models_is_not_imported(tmp_path, monkeypatch, name):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"--model|not a LanguageModel"):
        run("validate", "--ckpt_path", altered(tmp_path, class_path=name))
    assert "trap" not in sys.modules


def test_a_corpus_class_in_a_checkpoint_is_not_imported(tmp_path):
    checkpoint = torch.load(GOOD, weights_only=True)
    checkpoint["lm_lightning_run"]["config"]["data"]["class_path"] = "trap.LocalText"
    torch.save(checkpoint, tmp_path / "altered.ckpt")
    with pytest.raises(UserError, match="choose the corpus"):
        run("validate", "--ckpt_path", tmp_path / "altered.ckpt")


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(UserError, match=f"format {migrate.FORMAT + 1}"):
        load(altered(tmp_path, format=migrate.FORMAT + 1))


def test_a_flipped_bit_in_the_weights_is_noticed(tmp_path):
    content = bytearray(GOOD.read_bytes())
    content[content.index(load(GOOD).head.weight.detach().numpy().tobytes())] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        load(tmp_path / "flipped.ckpt")
