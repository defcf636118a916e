"""Our loggers in a plain Trainer, with a model that knows nothing of this project."""

from pathlib import Path

import lightning as L
import torch
import wandb
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor, ModelCheckpoint

from lm_lightning.training.loggers import CsvLogger, TensorBoardLogger, WandbLogger
from lm_lightning.training.loggers.csv import read_metrics
from tests.training.loggers.test_tensorboard import curve


class Line(L.LightningModule):
    def __init__(self, lr=0.5, notes=Path("notes")):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("train/loss", self.weight)
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fit(loggers, steps, resume=None):
    checkpoints = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=2, save_top_k=-1)
    callbacks = [LearningRateMonitor("step"), DeviceStatsMonitor(), checkpoints]
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, log_every_n_steps=1, logger=loggers, callbacks=callbacks)
    trainer.fit(Line(), torch.utils.data.DataLoader(range(10)), ckpt_path=resume, weights_only=False)


def test_each_logger_records_stock_callbacks_and_a_resume_with_each_step_once(server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    for steps, resume in [(3, None), (4, "checkpoints/step=2.ckpt")]:
        fit([CsvLogger("logs"), TensorBoardLogger("logs"), WandbLogger()], steps, resume)
        wandb.teardown()  # as at the end of the process

    expected = [(0, 1.0), (1, 0.5), (2, 0.0), (3, -0.5)]
    rows, logged = read_metrics(Path("logs/metrics.csv")), server.runs["mine"]
    assert [(step, row["train/loss"]) for step, row in rows.items()] == expected
    assert curve("logs", "train/loss") == logged.series("train/loss") == expected
    for name in ("lr-SGD", "DeviceStatsMonitor.on_train_batch_start/cpu_vm_percent"):
        assert [step for step, row in rows.items() if name in row] == [0, 1, 2, 3]
        assert [step for step, _ in curve("logs", name)] == [step for step, _ in logged.series(name)] == [0, 1, 2, 3]
    assert logged.config["lr"] == 0.5
