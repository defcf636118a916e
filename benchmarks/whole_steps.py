"""Our side of the `steps` and `configs` benchmarks: the real `fit` command, with its default loggers."""

import json
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import lightning as L
import numpy as np
import torch

from benchmarks.contenders import Work
from lm_lightning.__main__ import run
from lm_lightning.data import Probe
from lm_lightning.training.callbacks.loop_state import step_has_ended


class RandomTokens(Probe):
    def __init__(self, symbols: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.symbols, self.chance = symbols, 1 / symbols

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Any, Any]:
        ids = rng.integers(self.symbols, size=length + 1)
        return ids[:-1], ids[1:]


class TakeSteps(L.Callback):
    """Lets the run take one step for each item of `steps`."""

    steps: ClassVar[Iterator[object]]
    model: ClassVar[Any]
    is_compiled: ClassVar[bool]

    def on_train_start(self, trainer: L.Trainer, model: Any) -> None:
        next(self.steps)

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if step_has_ended(trainer, batch_idx) and next(self.steps, "done") == "done":
            trainer.should_stop = True
            TakeSteps.model, TakeSteps.is_compiled = model, model.acceleration.is_compiled


def take_steps(flags: list[str], steps: Iterator[object]) -> Any:
    """Run `fit` with these flags on one device, one step for each item of `steps`. Return the model."""
    endless = ["--trainer.max_steps=100000", "--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false"]
    TakeSteps.steps = steps
    with TemporaryDirectory() as folder:
        ours = [f"--run_dir={folder}", f"--trainer.callbacks+={__name__}.TakeSteps", "--trainer.devices=1"]
        run(["fit", *flags, *endless, *ours])
    return TakeSteps.model


def fit(work: Work, compiled: str | None, precision: str, device: torch.device, steps: Iterator[object]) -> Any:
    """Return the model. Without a config of its own, the work trains with AdamW, as the peers do."""
    model = {"class_path": f"lm_lightning.models.{work.model}", "init_args": work.sizes}
    data = {"symbols": work.vocab_size, "seq_len": work.time, "batch_size": work.batch, "tokenizer": None}
    options = {
        "model": model,
        "model.compile": compiled or False,
        "data": {"class_path": f"{__name__}.RandomTokens", "init_args": data},
        "global_batch_size": work.batch * work.accumulation,
        "trainer.accelerator": device.type,
        "trainer.precision": "bf16-mixed" if precision == "bfloat16" else "32-true",
    }
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in options.items()]
    take_steps([*([f"--config={work.config}"] if work.config else []), *flags], steps)
    if compiled and not TakeSteps.is_compiled and (compiled != "auto" or device.type == "cuda"):
        raise RuntimeError("the run fell back to uncompiled steps, and its output says why")
    return TakeSteps.model
