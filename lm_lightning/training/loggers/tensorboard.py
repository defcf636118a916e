"""TensorBoard events, with training tokens as the x axis."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from lm_lightning.training.loggers.base import X_AXIS, RunLogger
from lm_lightning.training.run.folder import RunFolder

# TensorBoard opens the first two groups in alphabetical order, capitals first. These copies put the losses there.
FIRST_PAGE = {"train/bpb": "BPB/train", "val/bpb": "BPB/val", "train/loss": "Loss/train", "val/loss": "Loss/val"}


class TensorBoardLogger(RunLogger):
    """Writes event files to `save_dir`. After a resume, TensorBoard hides the steps that are trained again."""

    def __init__(self, save_dir: str | Path = ".") -> None:
        super().__init__()
        self._folder = Path(save_dir)
        self._writer: SummaryWriter | None = None
        self._opened = False
        self._step = 0
        self._tokens: int | None = None  # at `_step`. For a model that counts no tokens, the x axis is the step.
        self._waiting: dict[str, float] = {}  # values whose place on the x axis is not known yet

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @property
    def writer(self) -> SummaryWriter:
        self._writer = self._writer or SummaryWriter(self.save_dir)
        return self._writer

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        self._folder, self._step, self._tokens = folder.path, step, tokens
        self._hide_from(tokens + 1)

    def _hide_from(self, tokens: int) -> None:
        self.close(None)
        self._writer = SummaryWriter(self.save_dir, purge_step=tokens)
        self._opened = True

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        config = json.loads(json.dumps(params if isinstance(params, Mapping) else vars(params), default=str))
        self._add_text("config", yaml.safe_dump(config, sort_keys=False), self._tokens or 0)
        # `add_hparams` would fix the columns to this run's. With the values alone, the tab lists those of every run.
        _, values, _ = hparams(dict(_flags(config)), {})
        self.writer.file_writer.add_summary(values)  # type: ignore[attr-defined]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = self._step if step is None else step
        if X_AXIS in metrics and metrics[X_AXIS] != self._tokens:
            self._step, self._tokens = step, int(metrics[X_AXIS])
            self._waiting |= {X_AXIS: self._tokens, "step": step}
        elif self._tokens is None and step != self._step:
            self._write(self._step)
            self._step = step
        self._waiting |= {name: float(value) for name, value in metrics.items() if name not in (X_AXIS, "epoch")}
        if self._tokens is not None and step <= self._step:
            self._write(self._tokens)

    def _write(self, position: int) -> None:
        values, self._waiting = self._waiting, {}
        if not self._opened and "train/loss" in values:  # in a plain Trainer, this is where training resumed
            self._hide_from(position)
        values |= {copy: values[name] for name, copy in FIRST_PAGE.items() if name in values}
        for name, value in values.items():
            self.writer.add_scalar(name, value, position)

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        self._add_text("sample", prompt + text, tokens)

    def save(self) -> None:
        if self._tokens is None:
            self._write(self._step)
        if self._writer:
            self._writer.flush()

    def close(self, results: dict[str, Any] | None) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _add_text(self, tag: str, text: str, tokens: int) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # a code block, or TensorBoard would render Markdown
        self.writer.add_text(tag, block, tokens)


def _flags(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float | str]]:
    """The config's values, named like their flags: `model.optim.lr`."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flags(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if type(value) in (int, float) else str(value)
