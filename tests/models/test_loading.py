"""What a model takes from a checkpoint that Lightning hands it."""

import io

import lightning as L
import pytest
import torch

from lm_lightning import UserError, checkpoint, storage
from lm_lightning.models import Hybrid, Pretrained
from tests.models.tiny import tiny


def test_a_path_a_url_and_an_open_file_all_load_and_import_no_class_that_they_name(tmp_path):
    model, path = tiny("Hybrid"), tmp_path / "model.ckpt"
    checkpoint.save(model, path)
    (tmp_path / "hparams.yaml").write_text("seq_len: 7")
    assert Hybrid.load_from_checkpoint(path, None, tmp_path / "hparams.yaml").seq_len == 7
    for source in (path, path.as_uri(), io.BytesIO(path.read_bytes())):
        torch.testing.assert_close(Hybrid.load_from_checkpoint(source).state_dict(), model.state_dict())

    saved = torch.load(path)
    saved["hyper_parameters"]["mixers"] = saved[storage.KEY]["settings"]["mixers"] = ["absent_module.Mixer"]
    torch.save(saved, path)
    for source in (path, path.as_uri(), io.BytesIO(path.read_bytes())):
        with pytest.raises(UserError, match="If you trust that code"):
            Hybrid.load_from_checkpoint(source)


def test_a_resumed_run_keeps_the_matrix_layouts_that_muon_had(tmp_path):
    def fit(steps, path=None):
        config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2}
        model = Pretrained(16, 4, name=None, config=config, optim={"name": "muon"})
        trainer = L.Trainer(accelerator="cpu", max_steps=steps, barebones=True)
        ids = torch.ones(1, 4, dtype=torch.long)
        trainer.fit(model, torch.utils.data.DataLoader([(ids, ids)], None), ckpt_path=path)
        return trainer

    def layouts(groups):
        return next(group["transposed"] for group in groups if "transposed" in group)

    fit(1).save_checkpoint(tmp_path / "run.ckpt")
    saved = torch.load(tmp_path / "run.ckpt")
    stored = layouts(saved["optimizer_states"][0]["param_groups"])
    assert stored == [True] * 4
    stored[:] = [False] * 4
    torch.save(saved, tmp_path / "run.ckpt")
    assert layouts(fit(2, tmp_path / "run.ckpt").optimizers[0].param_groups) == [False] * 4
