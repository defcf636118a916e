"""Stock Lightning parts do in `fit` what Lightning's docs say."""

import csv
import json
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging

from lm_lightning import UserError, load
from lm_lightning.models import GCLM
from tests.runs import assert_same_run, column, result, rows, run, saved, tiny
from tests.training.faults import plant

HARD = ["--model.dropout", 0.1, "--trainer.accumulate_grad_batches", 2]


def stock(name, /, **arguments):
    return ["--trainer.callbacks+", json.dumps({"class_path": name, "init_args": arguments})]


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("reference") / "run"
    run(*tiny(run_dir, story, *HARD, *stock("ModelCheckpoint", every_n_train_steps=2, save_top_k=-1)))
    return run_dir


@pytest.mark.parametrize("step", [4, 6, 12], ids=["between validations", "before a validation", "before the last"])
def test_a_model_checkpoint_lands_in_the_run_folder_and_resumes_exactly(tmp_path, story, reference, step):
    path = reference / f"checkpoints/lightning/epoch=0-step={step}.ckpt"
    run(*tiny(tmp_path, story, *HARD, "--ckpt_path", path))
    assert_same_weights(saved(tmp_path)["state_dict"], saved(reference)["state_dict"])
    assert column(tmp_path, "train/loss") == column(reference, "train/loss")[step:]
    assert column(tmp_path, "val/bpb") == column(reference, "val/bpb")[step > 6 :]


def test_a_model_checkpoint_can_monitor_our_metrics(tmp_path, story):
    best = stock("ModelCheckpoint", monitor="val/bpb", filename="best-{step}")
    every = stock("ModelCheckpoint", monitor="train/loss", every_n_train_steps=1, filename="lowest")
    run(*tiny(tmp_path, story, *best, *every, "--trainer.log_every_n_steps", 5))
    assert sorted(path.name for path in (tmp_path / "checkpoints/lightning").iterdir()) == [
        f"best-step={result(tmp_path)['best/step']}.ckpt",
        "lowest.ckpt",
    ]


class OwnSchedule(GCLM):
    interval = "step"

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": self.interval}}


class EpochSchedule(OwnSchedule):
    interval = "epoch"


STEP_LR = ["--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 2, "--lr_scheduler.gamma", 0.5]


@pytest.mark.parametrize(
    "extra",
    [["--model", f"{__name__}.OwnSchedule"], ["--optimizer", "torch.optim.SGD", "--optimizer.lr", 0.5, *STEP_LR]],
    ids=["configure_optimizers", "flags"],
)
def test_a_users_optimiser_and_scheduler_are_used_and_resume(tmp_path, story, extra):
    run(*tiny(tmp_path / "whole", story, *extra, steps=6))
    assert column(tmp_path / "whole", "lr") == [0.5, 0.5, 0.25, 0.25, 0.125, 0.125]
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path / "run", story, *extra, *plant("Signal", step=2), steps=6))
    run(*tiny(tmp_path / "run", story, *extra, steps=6))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_another_optimiser_flag_is_refused_on_resume(tmp_path, story):
    run(*tiny(tmp_path, story, "--optimizer", "torch.optim.SGD", steps=1))
    for extra in ([], ["--optimizer", "torch.optim.Adam"], ["--optimizer", "torch.optim.SGD", "--optimizer.lr", 7]):
        with pytest.raises(UserError, match=r"optimizer\.(class_path|lr) was"):
            run(*tiny(tmp_path, story, *extra, steps=2))


def test_a_plateau_scheduler_steps_at_each_validation(tmp_path, story):
    plateau = ["--lr_scheduler", "lightning.pytorch.cli.ReduceLROnPlateau", "--lr_scheduler.monitor", "val/bpb"]
    plateau += ["--lr_scheduler.patience", 0, "--lr_scheduler.threshold", 0.99, "--optimizer", "torch.optim.SGD"]
    run(*tiny(tmp_path, story, *plateau, "--optimizer.lr", 1, "--val_every", 2, steps=6))
    assert column(tmp_path, "lr") == [1, 1, 1, 1, 0.1, 0.1]


def test_a_scheduler_that_would_never_step_is_refused_by_name(tmp_path, story):
    with pytest.raises(UserError, match="StepLR steps once an epoch"):
        run(*tiny(tmp_path, story, "--model", f"{__name__}.EpochSchedule"))


class Average(WeightAveraging):
    def __init__(self):
        super().__init__(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


def test_weight_averaging_survives_a_signal_during_validation(tmp_path, story, reference):
    averaging = [*HARD, *stock(f"{__name__}.Average")]
    run(*tiny(tmp_path / "whole", story, *averaging))
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path / "run", story, *averaging, *plant("Signal", step=6, validating=True)))
    run(*tiny(tmp_path / "run", story, *averaging))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert_same_weights(dict(saved(tmp_path / "run")["current_model_state"]), dict(saved(reference)["state_dict"]))
    own = ["--trainer.precision", saved(reference)["lm_lightning_run"]["precision"]]
    run("validate", "--ckpt_path", tmp_path / "run", *own, "--output", tmp_path / "scores.json")
    score = json.loads((tmp_path / "scores.json").read_text())["val/bpb"]
    assert score == pytest.approx(result(tmp_path / "run")["val/bpb"]) != result(reference)["val/bpb"]


def test_the_learning_rate_monitor_logs_the_rate_of_the_coming_step(tmp_path, story):
    run(*tiny(tmp_path, story, "--model.optim.name", "adamw", *stock("LearningRateMonitor")))
    assert column(tmp_path, "lr-AdamW/matrix") == column(tmp_path, "lr")


class CountRows(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            with open(trainer.loggers[-1].experiment.metrics_file_path) as file:  # noqa: PTH123
                CountRows.steps = [row["step"] for row in csv.DictReader(file) if row["train/loss"]]


def test_a_csv_logger_is_flushed_while_training(tmp_path, story):
    logger = json.dumps({"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path / "logs")}})
    run(*tiny(tmp_path / "run", story, "--trainer.logger", logger, *stock(f"{__name__}.CountRows"), steps=6))
    assert CountRows.steps == ["1", "2", "3", "4", "5"]


def test_early_stopping_says_why_and_the_run_stays_stopped(tmp_path, story, capsys):
    stopping = ["--val_every", 2, *stock("EarlyStopping", monitor="val/bpb", min_delta=10, patience=1)]
    for _ in range(2):
        run(*tiny(tmp_path, story, *stopping))
        assert "by EarlyStopping: Monitored metric val/bpb did not improve" in capsys.readouterr().out
        assert result(tmp_path)["step"] == saved(tmp_path)["global_step"] == len(rows(tmp_path)) == 4
    run(*tiny(tmp_path, story))
    assert result(tmp_path)["step"] == 12


@pytest.mark.parametrize(
    "floor", [["--trainer.min_steps", 9], ["--trainer.min_epochs", 3, "--trainer.limit_train_batches", 3]]
)
def test_a_minimum_holds_early_stopping_back(tmp_path, story, floor):
    stopping = ["--val_every", 2, *stock("EarlyStopping", monitor="val/bpb", min_delta=10, patience=1)]
    run(*tiny(tmp_path, story, *stopping, *floor))
    assert result(tmp_path)["step"] == saved(tmp_path)["global_step"] == 9 and "val/bpb" in rows(tmp_path)[-1]


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_a_stock_progress_bar_replaces_ours_also_on_resume(tmp_path, story, capsys, bar):
    for steps in (6, 12):
        run(*tiny(tmp_path, story, *HARD, *stock(bar), steps=steps))
        output = "".join(capsys.readouterr())
        assert f"{2 * steps}/{2 * steps}" in output and "val/bpb" in output and ": validation loss" not in output


def test_the_loggers_and_the_checkpoints_can_be_turned_off(tmp_path, story):
    run(*tiny(tmp_path, story, "--trainer.logger", "false", "--trainer.enable_checkpointing", "false", steps=2))
    files = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert files == {"config.yaml", "result.json", "run.json"} and math.isfinite(result(tmp_path)["val/bpb"])


def test_another_checkpoint_plugin_writes_our_checkpoints_unless_it_is_asynchronous(tmp_path, story):
    run(*tiny(tmp_path, story, "--trainer.plugins", "lightning.pytorch.plugins.TorchCheckpointIO", steps=2))
    assert load(tmp_path).seq_len == 32
    with pytest.raises(UserError, match="AsyncCheckpointIO is not supported"):
        run(*tiny(tmp_path, story, "--trainer.plugins", "lightning.pytorch.plugins.AsyncCheckpointIO"))


def test_the_learning_rate_finder_runs_before_fit_and_leaves_the_data_where_it_was(tmp_path, story):
    finder = stock("LearningRateFinder", num_training_steps=15, update_attr=False)
    run(*tiny(tmp_path / "whole", story, steps=3))
    run(*tiny(tmp_path / "run", story, *finder, steps=3))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
