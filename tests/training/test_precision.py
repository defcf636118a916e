"""A run keeps the precision that it started with, whatever the default of the machine that resumes it."""

import shutil

import pytest
import torch

from lm_lightning import UserError
from tests.runs import ROOT, assert_same_run, rows, run, saved, tiny
from tests.training.faults import plant

STEADY = ["--model.optim.schedule", "constant", "--val_every", 2]


@pytest.fixture
def default(monkeypatch):
    """Sets the machine's default precision."""
    return lambda name: monkeypatch.setattr("lm_lightning.training.hardware.training_precision", lambda _: name)


@pytest.mark.parametrize(("first", "later"), [("32-true", "bf16-mixed"), ("bf16-mixed", "32-true")])
def test_a_run_and_its_branch_keep_their_precision(tmp_path, story, default, caplog, capsys, first, later):
    caplog.set_level("INFO", "lm_lightning")
    default(first)
    run(*tiny(tmp_path / "whole", story, *STEADY, steps=6))
    run(*tiny(tmp_path / "run", story, *STEADY, steps=2))
    default(later)
    run(*tiny(tmp_path / "branch", story, *STEADY, "--ckpt_path", tmp_path / "run", steps=6))
    assert rows(tmp_path / "branch") == rows(tmp_path / "whole")[2:]
    run(*tiny(tmp_path / "run", story, *STEADY, steps=4))
    run("fit", "--config", tmp_path / "run/config.yaml", "--trainer.max_steps", 6)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert f"keeps its precision, {first}" in caplog.text and f"precision {later}" not in capsys.readouterr().out

    with pytest.raises(UserError, match=f"precision was {first} and is now {later}"):
        run(*tiny(tmp_path / "run", story, *STEADY, "--trainer.precision", later, steps=6))
    run(*tiny(tmp_path / "run", story, *STEADY, "--trainer.precision", first, steps=6))


@pytest.mark.parametrize("name", ["run-1", "run-2", "run-2-lora"])
def test_a_checkpoint_that_names_no_precision_resumes_in_float32_on_a_cpu(tmp_path, monkeypatch, default, name):
    steps = saved(ROOT / "tests/formats" / name)["global_step"] + 1
    for precision in ("32-true", "bf16-mixed"):
        default(precision)
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats" / name, tmp_path / precision))
        run("fit", "--config", "config.yaml", "--trainer.max_steps", steps, "--trainer.accelerator", "cpu")
    assert_same_run(tmp_path / "bf16-mixed", tmp_path / "32-true")


def test_float16_gives_way_to_the_default_on_a_cpu_and_says_so(tmp_path, story, default, caplog, capsys):
    default("32-true")
    scaled = ["--trainer.plugins", "tests.training.faults.ScaledHalf"]
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path, story, *scaled, *plant("Signal", step=1), steps=3))
    run(*tiny(tmp_path, story, steps=3))
    assert "started in precision 16-mixed, which cannot run here, so it continues in 32-true" in caplog.text
    assert "precision 32-true" in capsys.readouterr().out
    assert all(map(torch.all, map(torch.isfinite, saved(tmp_path)["state_dict"].values())))
