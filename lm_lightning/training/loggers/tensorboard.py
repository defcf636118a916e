"""Lightning's TensorBoard logger, with training tokens as the x axis."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard import SummaryWriter, summary

from lm_lightning import storage
from lm_lightning.training.loggers.base import X_AXIS, RunLogger, numbers
from lm_lightning.training.run.folder import RunFolder

# TensorBoard opens the first two groups in alphabetical order, capitals first. These copies put the losses there.
FIRST_PAGE = {"train/bpb": "BPB/train", "val/bpb": "BPB/val", "train/loss": "Loss/train", "val/loss": "Loss/val"}


class TensorBoardLogger(RunLogger, loggers.TensorBoardLogger):  # type: ignore[misc]
    """Writes event files to `save_dir`. After a resume, TensorBoard hides the steps that are trained again."""

    def __init__(self, save_dir: str | Path = ".") -> None:
        super().__init__(save_dir)
        self._opened = False
        self._step = 0
        self._tokens: int | None = None  # at `_step`. For a model that counts no tokens, the x axis is the step.
        self._waiting: dict[str, float] = {}  # values whose place on the x axis is not known yet

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        self._step, self._tokens = step, tokens
        self._hide_from(tokens + 1)

    def _hide_from(self, position: int) -> None:
        self.close(None)
        self._experiment = SummaryWriter(self.log_dir, purge_step=position)
        self._opened = True

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        config = json.loads(json.dumps(params if isinstance(params, Mapping) else vars(params), default=str))
        self._add_text("config", yaml.safe_dump(config, sort_keys=False), self._tokens or 0)
        options = {name: value for name, value in storage.flatten(config).items() if value is not None}
        cells = {name: value if type(value) in (int, float) else str(value) for name, value in options.items()}
        # Lightning would fix the tab's columns to this run's. With the values alone, it lists those of every run.
        _, values, _ = summary.hparams(cells, {})
        self.experiment.file_writer.add_summary(values)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values, step = numbers(metrics), self._step if step is None else step
        tokens = values.pop(X_AXIS, self._tokens)
        if tokens is None and step != self._step:
            self._write(self._step)
            self._step = step
        elif tokens is not None and tokens != self._tokens:
            self._step, self._tokens = step, int(tokens)
            values |= {X_AXIS: tokens, "step": step}
        self._waiting |= values
        if self._tokens is not None and step <= self._step:
            self._write(self._tokens)

    def _write(self, position: int) -> None:
        values, self._waiting = self._waiting, {}
        if not self._opened and "train/loss" in values:  # in a plain Trainer, this is where training resumed
            self._hide_from(position)
        copies = {copy: values[name] for name, copy in FIRST_PAGE.items() if name in values}
        super().log_metrics(values | copies, position)

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        self._add_text("sample", prompt + text, tokens)

    def _add_text(self, tag: str, text: str, tokens: int) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # a code block, or TensorBoard would render Markdown
        self.experiment.add_text(tag, block, tokens)

    @rank_zero_only
    def save(self) -> None:
        if self._tokens is None:
            self._write(self._step)
        self.experiment.flush()

    def close(self, results: dict[str, Any] | None) -> None:
        if self._experiment:
            self._experiment.close()
