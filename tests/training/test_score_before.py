"""A run that starts from trained weights scores them before its first step."""

import json
import signal

import lightning as L
import pytest
import torch

from tests.runs import assert_same_run, result, run, saved, tiny
from tests.training.faults import plant


@pytest.fixture(scope="module")
def parent(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("parent") / "run"
    run(*tiny(run_dir, story, steps=6))
    return run_dir


@pytest.fixture
def child(tmp_path, story, parent):
    """The arguments of a run that starts from the parent's weights."""
    start = ["--model.init_from", parent / "checkpoints/last.ckpt", "--model.dropout", 0.1]
    return lambda name, *extra: tiny(tmp_path / name, story, *start, *extra, steps=4)


class DuringSanityCheck(L.Callback):
    """Signals this process, or runs out of memory on more than two windows."""

    def __init__(self, signum: int = 0):
        self.signum = signum

    def on_validation_batch_start(self, trainer, model, batch, *_):
        if trainer.sanity_checking and self.signum:
            signal.raise_signal(self.signum)
        elif trainer.sanity_checking and len(batch["inputs"]) > 2:
            torch.empty(2**58, dtype=torch.uint8)


def during_sanity_check(**arguments):
    return ["--trainer.callbacks+", json.dumps({"class_path": f"{__name__}.DuringSanityCheck", "init_args": arguments})]


def test_the_score_is_that_of_the_weights_and_survives_each_stop(tmp_path, parent, child, capsys):
    run(*child("whole"))
    with pytest.raises(SystemExit) as stop:
        run(*child("run", *during_sanity_check(signum=int(signal.SIGTERM))))
    assert stop.value.code == 143 and not list(tmp_path.glob("run/checkpoints/*"))
    with pytest.raises(SystemExit):
        run(*child("run", *plant("Signal", step=1)))
    capsys.readouterr()
    run(*child("run"))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert result(tmp_path / "run")["before/val/bpb"] == result(parent)["val/bpb"]
    assert f"\nBefore    validation loss {result(parent)['val/loss']:.4f}" in capsys.readouterr().out
    assert "before/val/bpb" not in result(parent)

    run(*child("unscored", "--trainer.num_sanity_val_steps", 1))
    assert_same_run(tmp_path / "unscored", tmp_path / "whole")
    assert "before/val/bpb" not in result(tmp_path / "unscored")


def test_the_score_is_taken_again_when_memory_runs_out(tmp_path, parent, child):
    run(*child("run", *during_sanity_check()))
    assert result(tmp_path / "run")["before/val/bpb"] == pytest.approx(result(parent)["val/bpb"], rel=1e-3)
    assert saved(tmp_path / "run")["global_step"] == 4


def test_a_run_that_does_harm_says_so(tmp_path, child, capsys):
    run(*child("run", "--optimizer", "torch.optim.SGD", "--optimizer.lr", 0.1, "--optimizer.maximize", "true"))
    assert result(tmp_path / "run")["val/bpb"] > result(tmp_path / "run")["before/val/bpb"]
    assert "Training did not improve the score" in capsys.readouterr().out
