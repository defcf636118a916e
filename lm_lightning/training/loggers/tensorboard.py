"""TensorBoard events, with tokens as the step."""

import textwrap
import time
from collections.abc import Mapping
from typing import Any

import yaml
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import text as text_summary

from lm_lightning.training.folder import RunFolder
from lm_lightning.training.loggers.base import RunLogger


class TensorBoardLogger(RunLogger):
    """Writes at once, where `SummaryWriter` queues for a thread, so that a kill loses nothing."""

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        earlier = len(list(folder.path.glob("events.out.tfevents.*")))  # files are read in order of name
        self.writer = RecordWriter((folder.path / f"events.out.tfevents.{earlier:06d}").open("ab", buffering=0))
        self.tokens = tokens
        self._write(file_version="brain.Event:2")
        self._write(step=tokens + 1, session_log=SessionLog(status=SessionLog.START))  # hides what came after

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._write_text("config", yaml.safe_dump(params, sort_keys=False), self.tokens)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        tokens = int(metrics.get("train/tokens", self.tokens))
        scalars = {key: value for key, value in metrics.items() if key not in ("train/tokens", "epoch")}
        if tokens != self.tokens:
            scalars |= {"train/tokens": tokens, "step": step or 0}
        self.tokens = tokens
        values = [Summary.Value(tag=key, simple_value=float(value)) for key, value in scalars.items()]
        self._write(step=tokens, summary=Summary(value=values))

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        self._write_text("sample", prompt + text, tokens)

    def close(self, results: dict[str, Any] | None) -> None:
        self.writer.close()

    def _write_text(self, tag: str, text: str, tokens: int) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # a Markdown code block, so that it stays text
        self._write(step=tokens, summary=text_summary(tag, block))

    def _write(self, **fields: Any) -> None:
        self.writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
