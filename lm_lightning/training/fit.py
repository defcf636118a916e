"""One attempt at a run: from a model, a corpus and a starting point to a finished run folder."""

import logging
import math
import secrets
import signal
from dataclasses import replace
from typing import Any

import lightning as L
import torch
import yaml
from lightning.pytorch.plugins import Precision

from lm_lightning import storage
from lm_lightning.data import Corpus
from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel
from lm_lightning.training import console, hardware, internals
from lm_lightning.training.conductor import Conductor, RunState
from lm_lightning.training.folder import RunFolder, copy, write_results
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.loggers.csv import CsvLogger
from lm_lightning.training.loggers.tensorboard import TensorBoardLogger
from lm_lightning.training.plan import ENDLESS, PLANNED, Plan, largest_divisor, make_plan
from lm_lightning.training.ranks import Followed, started_by_rank_zero
from lm_lightning.training.resume import Start
from lm_lightning.training.samples import Samples
from lm_lightning.training.settings import RunSettings
from lm_lightning.training.sharded import Sharded
from lm_lightning.training.signals import Stopped
from lm_lightning.training.trainer import as_list, build_trainer

log = logging.getLogger(__name__)

IN_MICRO_BATCHES = ("limit_train_batches", "limit_val_batches", "val_check_interval")  # when they are integers


class SmallerBatch(Exception):
    """Out of memory. The same run fits, perhaps, with these options changed."""

    def __init__(self, message: str, changes: dict[str, int]) -> None:
        super().__init__(message)
        self.changes = changes


def training_trainer(options: dict[str, Any]) -> L.Trainer:
    chosen = {name: value for name, value in options.items() if name not in PLANNED}
    if not any(isinstance(plugin, Precision) for plugin in as_list(options["plugins"])):
        chosen["precision"] = options["precision"] or hardware.training_precision(options["accelerator"])
    chosen |= {"max_steps": ENDLESS, "max_epochs": -1, "check_val_every_n_epoch": None, "val_check_interval": ENDLESS}
    trainer = build_trainer(chosen, [CsvLogger(), TensorBoardLogger()])
    internals.take_over_boundaries(trainer)
    if trainer.strategy.root_device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    return trainer


class Fit:
    """`options` are the trainer's, as given, and `config` is the whole config in plain values."""

    def __init__(
        self,
        trainer: L.Trainer,
        model: LanguageModel,
        corpus: Corpus,
        folder: RunFolder,
        start: Start | None,
        settings: RunSettings,
        options: dict[str, Any],
        config: dict[str, Any],
    ) -> None:
        self.trainer, self.model, self.corpus, self.folder, self.start = trainer, model, corpus, folder, start
        require(
            not (isinstance(trainer.strategy, Sharded) and model.optim.name == "adamw8bit"),
            "8-bit AdamW cannot be sharded: use configs/trainer/ddp.yaml, or another --model.optim.name",
        )
        self.options = options
        self.step, self.tokens = (start.step, start.tokens) if start else (0, 0)
        self.plan = plan = make_plan(settings, options, corpus, trainer.world_size, self.step, self.tokens)
        corpus.batch_size, trainer.accumulate_grad_batches = plan.batch_size, plan.accumulation
        internals.set_max_steps(trainer, max(plan.steps, self.step + 1))  # a finished run may still owe a validation
        if start:
            model.init_from = None
        self.conductor = Conductor(model, corpus, folder, settings, plan, self._state(config, plan))
        self.samples = Samples(corpus, settings)
        progress = console.Progress(options["enable_progress_bar"] is not False)
        trainer.callbacks += [self.conductor, self.samples, progress]  # type: ignore[attr-defined]

    def _state(self, config: dict[str, Any], plan: Plan) -> RunState:
        if not self.start:
            return RunState(config, secrets.token_hex(8), global_batch=plan.global_batch)
        state = RunState(**self.start.run)
        if state.global_batch != plan.global_batch:
            log.warning(
                f"The global batch was {state.global_batch} windows and is now {plan.global_batch}, so the steps from "
                f"here differ from the original run's. --global_batch_size {state.global_batch} keeps it."
            )
        return replace(state, config=config, named=self.start.named, global_batch=plan.global_batch)

    def run(self) -> None:
        trainer, results = self.trainer, None
        if trainer.is_global_zero:
            self._open_folder()
        try:
            self._train()
            results = self.conductor.results()
            if trainer.is_global_zero:
                write_results(self.folder.result, results)
        except (Stopped, Followed, UserError) as stop:
            self._leave(stop)
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise self._out_of_memory() from None
        finally:
            for logger in run_loggers(trainer):
                logger.close(results)
        if trainer.is_global_zero and results:
            name = self.model.class_path
            flag = "" if name.startswith("lm_lightning.") else f" --model {name}"
            console.show_summary(results, self.folder, self.samples.latest, flag)

    def _open_folder(self) -> None:
        folder, start, state = self.folder, self.start, self.conductor.run
        folder.lock()
        goes_on = bool(start and folder.last.exists() and start.path.samefile(folder.last))
        if start is None:
            folder.require_unused()
        elif not goes_on and (folder.last.exists() or folder.result.exists()):
            log.info(f"What this run had after step {start.step} is now in {folder.set_aside_after(start.step)}.")
        text = yaml.safe_dump(state.config, sort_keys=False, allow_unicode=True)
        retried = start is None and folder.config.exists() and folder.config.read_text("utf-8") == text
        if not (folder.run_id and (goes_on or retried)):
            folder.new_id()
        if start and not goes_on and not folder.last.exists():
            copy(start.path, folder.last)
        if not folder.best.exists():
            state.best_bpb, state.best_step = float("inf"), None
        storage.write_text(folder.config, text)
        for logger in run_loggers(self.trainer):
            logger.open(folder, self.step, self.tokens)
        for any_logger in self.trainer.loggers:
            any_logger.log_hyperparams(state.config)

        status = f"resumed from {start.path.name} at step {start.step:,}" if start else "fresh"
        status += ", which is the whole budget: raise it to train on" if self.step >= self.plan.steps else ""
        console.show_header(self.trainer, self.model, self.corpus, self.plan, f"{folder.path}, {status}")

    def _train(self) -> None:
        path = None
        if self.start:  # hand the checkpoint over, so that it is read once and freed after loading
            path, io = str(self.start.path), self.trainer.strategy.checkpoint_io
            io.already_read[path], self.start.checkpoint = self.start.checkpoint, {}  # type: ignore[attr-defined]
        try:
            self.trainer.fit(self.model, datamodule=self.corpus, ckpt_path=path)
        except SystemExit as error:  # Lightning turns a Ctrl-C before the first step into exit code 1
            raise error.__context__ if isinstance(error.__context__, KeyboardInterrupt) else error from None

    def _leave(self, stop: Exception) -> None:
        step = self.conductor.saved_step
        saved = f"Step {step:,} is saved in {self.folder.last}. " if step else ""
        if isinstance(stop, UserError):
            if self.conductor.saved_on_fault:
                raise UserError(f"{stop}\n{saved}Run the same command to go on.") from stop
            raise stop
        if started_by_rank_zero(self.trainer):
            raise SystemExit(0)  # on any other code, Lightning kills rank 0 before it has closed its loggers
        if isinstance(stop, Stopped):
            log.info(f"Stopped by {signal.Signals(stop.signum).name}. {saved}Run the same command to go on.")
        raise SystemExit(128 + stop.signum if isinstance(stop, Stopped) else 1)

    def _out_of_memory(self) -> Exception:
        plan = self.plan
        if plan.batch_size == 1:
            return UserError(
                "out of memory with one window at a time: try --model.activation_checkpointing true, "
                "a shorter --data.seq_len, or --config configs/trainer/fsdp.yaml on several devices"
            )
        counts = {"accumulate_grad_batches": plan.accumulation}
        counts |= {name: self.options[name] for name in IN_MICRO_BATCHES if isinstance(self.options[name], int)}
        size = largest_divisor(plan.batch_size * math.gcd(*counts.values()), plan.batch_size // 2)
        changes = {"data.batch_size": size} | {
            f"trainer.{name}": n * plan.batch_size // size for name, n in counts.items()
        }
        if plan.world_size == 1:
            accumulation = changes["trainer.accumulate_grad_batches"]
            return SmallerBatch(
                f"Out of memory: going on with micro-batches of {size}, {accumulation} to a step.", changes
            )
        flags = " ".join(f"--{name} {value}" for name, value in changes.items())
        return UserError(f"out of memory. The same run takes less with {flags}")
