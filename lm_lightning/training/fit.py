"""`fit`: give Lightning's trainer our callbacks, train, and write the results."""

import logging
import math
import shlex
import signal
from dataclasses import dataclass
from typing import Any, NoReturn

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from lm_lightning import storage
from lm_lightning.data import Corpus, leaks
from lm_lightning.errors import UserError, explained
from lm_lightning.models import LanguageModel
from lm_lightning.training import callbacks, console, hardware
from lm_lightning.training.callbacks.checkpoints import is_better, monitored
from lm_lightning.training.callbacks.divergence import Diverged
from lm_lightning.training.callbacks.loop_state import callbacks_of
from lm_lightning.training.callbacks.signals import Stopped
from lm_lightning.training.callbacks.stock import StayStopped, early_stop_reason
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.ranks import Followed, started_by_rank_zero
from lm_lightning.training.run.folder import RunFolder, collect_results, split_report, write_results
from lm_lightning.training.run.plan import ENDLESS, Plan, RunSettings
from lm_lightning.training.run.provenance import Provenance, input_digests
from lm_lightning.training.run.resume import RunRecord, Start, open_folder
from lm_lightning.training.trainer import REFUSED

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Everything that a config describes. `build_run`, in cli/commands/fit.py, makes it."""

    trainer: L.Trainer
    model: LanguageModel
    corpus: Corpus
    folder: RunFolder
    settings: RunSettings
    plan: Plan
    config: dict[str, Any]  # the whole config, in plain values
    start: Start | None  # the checkpoint to resume from
    precision: str  # the run's own, which is recorded even if this machine cannot use it
    trained_share: float | None  # the share of the validation text that was trained on, if known
    provenance: Provenance
    merged: int = 1  # how many of the config's micro-batches run as one

    def fit(self) -> None:
        trainer, results = self.trainer, None
        self.prepare()
        self._add_callbacks()
        try:
            if trainer.is_global_zero:
                self._open()
            self.train(self.retry)
            results = self._results()
            if trainer.is_global_zero:
                write_results(self.folder.result, results)
                self._show_summary(results)
        except (SystemExit, UserError) as stop:
            self._leave(stop)
        finally:
            for logger in run_loggers(trainer):
                logger.close(results)

    def train(self, retry: callbacks.OutOfMemoryRetry) -> None:
        with explained(REFUSED, MisconfigurationException):
            retry.fit(self.trainer, self.model, self.corpus, self.start.path if self.start else None)

    def prepare(self) -> None:
        """Fit the plan to the device, and hand it to Lightning. A resumed run keeps its micro-batches."""
        trainer, plan = self.trainer, self.plan
        memory = hardware.gpu_memory(trainer.strategy.root_device)
        if self.start:
            self.merged = self.start.run["merged"]
        if memory and self.settings.merge_micro_batches and trainer.world_size == 1:  # only then can it retry after OOM
            # Larger micro-batches would change the meaning of a count of validation batches.
            counts_batches = isinstance(trainer.limit_val_batches, int) and trainer.limit_val_batches
            if not (self.start or counts_batches):
                tokens = plan.batch_size * plan.seq_len
                self.merged = LanguageModel.costs(self.model).micro_batches_to_merge(tokens, plan.accumulation, memory)
            if self.merged > 1:
                plan.merge(self.merged)
                log.info(f"Using micro-batches of {plan.batch_size}: smaller ones would leave the GPU idle.")
        plan.apply(trainer, self.corpus)
        if self.model.has_weights and not trainer.num_sanity_val_steps:
            trainer.num_sanity_val_steps = math.inf  # the whole split, which gives the score before training
        hardware.return_freed_memory()
        if memory or self.model.acceleration.compile not in ("auto", False):
            hardware.keep_compiler_cache(self.corpus.cache.folder / "compiler")

    def _add_callbacks(self) -> None:
        """Put our callbacks around the user's. Lightning calls them in this order."""
        trainer, settings = self.trainer, self.settings
        self.checkpoints = callbacks.Checkpoints(
            self.folder.path, settings.save_every, settings.save_minutes, settings.keep_checkpoints
        )
        self.saves = self.config["trainer"]["enable_checkpointing"] is not False
        self.signals = callbacks.SafeSignals(self.checkpoints.save if self.saves else lambda trainer: None)
        self.speed = callbacks.Speed()
        self.samples = callbacks.Samples(settings.sample_prompt, settings.sample_tokens)
        self.retry = callbacks.OutOfMemoryRetry(self.checkpoints.save if self.saves else None)
        record = {"config": self.config, "global_batch": self.plan.global_batch, "merged": self.merged}
        self.record = RunRecord(record | {"precision": self.precision}, self.start)
        in_order = [
            self.signals,
            self.speed,
            callbacks.TimeBudget(settings.max_seconds, self.speed) if settings.max_seconds else None,
            *(callback for callback in callbacks_of(trainer) if not isinstance(callback, Checkpoint)),
            self.samples if settings.sample_tokens else None,
            callbacks.LayerStats(settings.layer_stats) if settings.layer_stats else None,
            StayStopped(),
            callbacks.KeepFrozenWeights(),
            callbacks.ClosingValidation(),
            callbacks.StopOnDivergence(settings.max_skipped_steps, settings.max_diverged_steps),
            callbacks.ExactResume(),
            self.record,
            self.provenance,
            self.retry,
            *trainer.checkpoint_callbacks,
            self.checkpoints if self.saves else None,
        ]
        callbacks_of(trainer)[:] = [callback for callback in in_order if callback is not None]

    def _open(self) -> None:
        """Prepare the folder and the loggers, and print the header."""
        trainer, start, plan = self.trainer, self.start, self.plan
        open_folder(self.folder, start, self.config)
        if start and start.step < plan.steps:
            self.folder.result.unlink(missing_ok=True)  # the run is unfinished again
        self.folder.diverged.unlink(missing_ok=True)
        step, tokens = (start.step, int(start.checkpoint[storage.KEY]["totals"]["tokens"])) if start else (0, 0)
        for logger in run_loggers(trainer):
            logger.open(self.folder, step, tokens)
        for any_logger in trainer.loggers:
            any_logger.log_hyperparams(self.config)
        status = f"resumed from {start.path.name} at step {step:,}" if start else "fresh"
        if step >= plan.steps:
            status += ", which is the whole budget: raise it to train further"
        if not self.saves:
            status += ", without checkpoints"
        self.show_header(f"{self.folder.path}, {status}")

    def show_header(self, status: str) -> None:
        plan = self.plan
        batch = f"{plan.global_batch} x {plan.seq_len} tokens"
        if plan.accumulation > 1:
            batch += f" ({plan.accumulation} micro-batches)"
        length = f"{plan.steps:,} steps of {batch}: {console.short(plan.steps * plan.step_tokens)} tokens"
        if plan.pass_windows:
            passes = f"{plan.steps * plan.global_batch / plan.pass_windows:.3g}"
            length += f", {passes} {'pass' if passes == '1' else 'passes'}"
        console.show(
            Model=console.describe_model(self.model),
            Corpus=self.corpus.summary(),
            Budget=length if plan.steps < ENDLESS else f"timed, in steps of {batch}",
            Device=console.describe_devices(self.trainer),
            Run=status,
        )

    def _results(self) -> dict[str, Any]:
        """The contents of result.json."""
        report = split_report(self.corpus, "validation") if "val/loss" in self.model.results else {}
        results = collect_results(self.model.results, "val", report, self.trained_share)
        results |= self.speed.metrics() | {"step": self.trainer.global_step, "hardware": self.record.record["hardware"]}
        if self.checkpoints.best_step is not None:
            results[f"best/{monitored(self.model)}"] = self.checkpoints.best_score
            results["best/step"] = self.checkpoints.best_step
        results |= {f"parameters/{name}": n for name, n in self.model.parameter_counts().items()}
        return results | self.provenance.results(self.trainer.global_step) | input_digests(self.model, self.corpus)

    def _show_summary(self, results: dict[str, Any]) -> None:
        if self.samples.latest:
            console.show(Prompt=self.samples.latest[0], Sample=self.samples.latest[1])
        if reason := early_stop_reason(self.trainer):
            console.show(Stopped=f"by EarlyStopping: {reason} To train further, leave that callback out.")
        elif results["step"] < (self.model.total_steps or self.plan.steps):
            console.show(Stopped="before the end of the budget, by --trainer.max_time or by a callback")
        took = tqdm.format_interval(results["perf/train_seconds"])
        scored = results.get("train/tokens", 0)  # on conversations and probes, far fewer than were read
        unit = "scored tokens" if scored < 0.9 * results["step"] * self.plan.step_tokens else "tokens"
        trained = f"{results['step']:,} steps, {console.short(scored)} {unit} in {took}"
        trained += f" ({console.short(results['perf/tokens_per_s'])} tokens/s)"
        if compiling := results.get("perf/compile_seconds"):
            trained += f", besides {tqdm.format_interval(compiling)} of compiling"
        if skipped := results.get("train/skipped_steps"):
            trained += f"; {skipped} steps were skipped, as their gradient was not finite"
        console.show(Trained=trained)

        best_step = results.get("best/step", results["step"])
        if "val/loss" in results:
            self._show_scores(results, best_step)
        if self.saves and "val/accuracy" not in results:  # a probe has no text to generate
            best = self.folder.last if best_step == results["step"] else self.folder.best
            flags = f"--ckpt_path {shlex.quote(str(best))}"
            if not self.model.class_path.startswith("lm_lightning."):
                flags += f" --model {self.model.class_path}"
            command = f"chat {flags}" if self.corpus.tokenizer.chat_template else f'generate {flags} --prompt "The"'
            console.show(Next=f"python -m lm_lightning {command}")

    def _show_scores(self, results: dict[str, Any], best_step: int) -> None:
        name = monitored(self.model)
        best = results.get(f"best/{name}", results[name])
        scores = f"validation {console.describe_scores(results, 'val')}"
        if name.removeprefix("val/") not in console.SCORES:
            scores += f"; {name} {console.score_text(results[name], 4)}"
        if best_step != results["step"]:
            scores += f"; the best was {console.score_text(best, 4)}, at step {best_step:,}"
        if f"before/{name}" in results:
            console.show(Before=f"validation {console.describe_scores(results, 'before/val')}")
            if not is_better(self.model, best, results[f"before/{name}"]):
                scores += "\nTraining did not improve the score: try more data, or a lower --model.optim.lr"
        for set_name in self.corpus.validation_sets:
            line = f"{set_name}: {console.describe_scores(results, f'val/{set_name}')}"
            if before := results.get(f"before/val/{set_name}/bpb"):
                line += f"; before training, BPB {console.score_text(before, 4)}"
            console.show(Set=line)
        console.show(Result=scores)
        if warning := leaks.mark(self.trained_share):
            log.warning(warning)

    def _leave(self, stop: BaseException) -> NoReturn:
        """Say why the run ended early, and what is saved."""
        step, last = self.checkpoints.saved_step, self.folder.last
        saved = f"Step {step:,} is saved in {last}. " if step else ""
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns a Ctrl-C during set-up into exit code 1
            raise stop.__context__
        if self.signals.data_failed and self.signals.signum:
            stop = Stopped(self.signals.signum)
        if isinstance(stop, Stopped | Followed) and started_by_rank_zero(self.trainer):
            raise SystemExit(0)  # on any other code, Lightning kills rank 0 before it has closed its loggers
        if isinstance(stop, Stopped):
            log.info(f"Stopped by {signal.Signals(stop.signum).name}. {saved}Run the same command to resume.")
        elif isinstance(stop, Diverged):
            if self.trainer.is_global_zero:
                storage.write_text(self.folder.diverged, f"{stop}\n")
            steps = {last: step, self.folder.best: self.checkpoints.best_step}
            kept = ", and ".join(f"{path} is from step {at:,}" for path, at in steps.items() if at)
            advice = "Try a lower --model.optim.lr or --trainer.precision 32-true in a new --run_dir"
            second_line = f"{stop.culprit} {advice}".strip()
            raise UserError(f"{stop.reason}. {kept or 'Nothing was saved'}.\n{second_line}") from stop
        elif self.signals.data_failed:
            raise UserError(f"{stop}\n{saved}Run the same command to resume.") from stop
        raise stop
