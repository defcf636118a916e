"""The hooks through which Lightning trains, scores and restores a `LanguageModel`, in the order of a run."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor

from lm_lightning import storage
from lm_lightning.batch import ENDLESS_BATCHES, Batch, as_batch, is_one_epoch, packed
from lm_lightning.errors import require
from lm_lightning.metrics import Sums, TextMetrics, TrainTotals, count_step, sum_device, training_sums
from lm_lightning.models.acceleration import Acceleration
from lm_lightning.models.serialization import check_ties
from lm_lightning.optim.build import build_optimizer
from lm_lightning.optim.gradients import scale_and_clip, skip_if
from lm_lightning.optim.muon import Muon, muon_update
from lm_lightning.optim.schedule import Schedule
from lm_lightning.optim.settings import OptimSettings
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state

log = logging.getLogger(__name__)

PRECISION_WARNINGS = {
    "16-true": "At precision 16-true, Adam's squared gradients underflow and training diverges: use 16-mixed.",
    "bf16-true": "At precision bf16-true, updates under 0.4% of a weight are rounded away: bf16-mixed keeps them.",
}


class LightningHooks(L.LightningModule):
    """The half of `LanguageModel` that is the same for every architecture."""

    # `LanguageModel` defines these.
    vocab_size: int
    init_from: str | None
    optim: OptimSettings
    acceleration: Acceleration
    adapt: Callable[..., None]
    accelerate: Callable[..., None]
    objective: Callable[..., tuple[Tensor, Tensor, dict[str, Tensor]]]
    features: Callable[..., Any]
    score: Callable[..., Any]
    description: Callable[..., dict[str, Any]]
    load_weights: Callable[..., None]
    parameter_groups: Callable[..., dict[str, list[torch.nn.Parameter]]]
    transposed_weights: Callable[..., list[torch.nn.Parameter]]

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer: Tokenizer | None = None
        self.totals = TrainTotals()
        self.results: dict[str, float] = {}  # the latest value of every metric
        self.total_steps: int | None = None  # the schedule's length, when it is not the trainer's number of steps
        self._scores: dict[str, TextMetrics] = {}  # a plain dict hides the float64 sums from `.to` and from sharding
        self._saved_groups: list[dict[str, Any]] = []
        self._has_unsaved_row = False

    @property
    def lr(self) -> float:
        """`optim.lr`, under the name that `Tuner.lr_find` sets."""
        return self.optim.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optim = replace(self.optim, lr=lr)
        self.hparams["optim"]["lr"] = lr

    # Setting up

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        if stage == "fit" and self.init_from:
            self.load_weights(storage.read_checkpoint(self.init_from)["state_dict"], self.init_from)
            self.init_from = None
        if theirs := getattr(trainer.datamodule, "tokenizer", None):
            self.tokenizer = ours = self.tokenizer or theirs
            require(
                ours.fingerprint == theirs.fingerprint and theirs.vocab_size <= self.vocab_size,
                f"the corpus's tokenizer ({theirs.name}, {theirs.vocab_size} ids) does not fit the model "
                f"({ours.name}, {self.vocab_size} ids)",
            )
        if stage == "fit":
            self.accelerate(trainer.strategy.root_device)
            if trainer.precision in PRECISION_WARNINGS and trainer.is_global_zero:
                log.warning(PRECISION_WARNINGS[trainer.precision])

    def teardown(self, stage: str) -> None:
        self.acceleration.release()

    def build_optimizer(self) -> torch.optim.Optimizer:
        """The optimiser that `optim` describes, without its schedule."""
        groups = {name: [p for p in group if p.requires_grad] for name, group in self.parameter_groups().items()}
        # Under a loss scaler, a fused optimiser would leave the gradients scaled while they are clipped.
        fused = not self._scales_loss
        optimizer = build_optimizer(groups, self.optim, fused=fused, transposed=self.transposed_weights())
        # On resume, the optimiser's options come from `optim`, so that a branch can change them.
        for saved, group in zip(self._saved_groups, optimizer.param_groups, strict=False):
            saved.update((name, value) for name, value in group.items() if name not in ("params", "lr"))
        return optimizer

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()
        steps = self.trainer.estimated_stepping_batches
        require(
            0 <= steps < ENDLESS_BATCHES // self.trainer.accumulate_grad_batches,
            "the training batches never end, and the schedule needs a length: set the trainer's max_steps",
        )
        schedule = Schedule(optimizer, self.optim, lambda: self.total_steps or steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @property
    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_train_start(self) -> None:
        self.train()  # `load` returns a model in eval mode, and Lightning keeps the mode that it finds
        self.totals.divisor = 0
        for config in self.trainer.lr_scheduler_configs:
            require(
                config.interval == "step" or not is_one_epoch(self.trainer),
                f"{type(config.scheduler).__name__} steps once an epoch, and a corpus is read as one long epoch: "
                'return it from configure_optimizers with "interval": "step"',
            )

    # A training step

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the mean loss of the micro-batch's scored tokens."""
        batch = as_batch(batch)
        # Every scored token must weigh the same, but their number is known only after the step's last micro-batch.
        # So the gradient is divided by a constant here, and `configure_gradient_clipping` corrects it.
        self.totals.divisor = self.totals.divisor or self.trainer.strategy.broadcast(batch["targets"].numel())
        loss, sums = self.acceleration.loss(type(self)._micro_batch, self, batch, self.totals.divisor)
        self.totals.add(sums)
        return loss

    def _micro_batch(self, batch: Batch, divisor: int) -> tuple[Tensor, Sums]:
        """The part of `training_step` that is compiled."""
        total, nats, means = self.objective(batch["inputs"], batch["targets"], **packed(batch.get("documents")))
        sums = training_sums(nats, batch, means)
        loss = total / divisor
        return loss + (total / sums[""][1].to(nats).clamp(min=1) - loss).detach(), sums

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.acceleration.accumulating(self):
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Make the gradient the mean over the step's scored tokens, clip it, and skip the step if it is not finite."""
        require(
            not (self._scales_loss and optimizer.defaults.get("fused")),
            "a fused optimiser cannot be clipped at precision 16-mixed: pass fused=False",
        )
        trainer, fast = self.trainer, self.acceleration.update
        tokens = self.totals.close_step(trainer.world_size)
        weight = self.totals.divisor * trainer.accumulate_grad_batches * trainer.world_size
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        by_value = gradient_clip_algorithm == "value"
        max_norm = self.optim.clip if gradient_clip_val is None or by_value else gradient_clip_val
        norm = fast(scale_and_clip, "Clipping")(grads, tokens, weight, max_norm)
        if by_value and gradient_clip_val:
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        failed = self.totals.finish_step(norm, self.current_lr(optimizer), fast(count_step, "Counting"))
        if not self._scales_loss:  # a loss scaler skips the step by itself
            skip_if(failed, optimizer)  # the ranks agree, because their gradients are equal
        if isinstance(optimizer, Muon):
            optimizer.allows_bfloat16 = self.device.type == "cuda" or trainer.precision.startswith("bf16")
            optimizer.in_shares = trainer.world_size > 1
            optimizer.update = fast(muon_update, "Muon", tolerance=0.5)  # its iteration magnifies bfloat16 rounding

    def current_lr(self, optimizer: Any) -> float:
        """The rate of the coming update, as it is logged under `lr`."""
        schedules = [each.scheduler for each in self.trainer.lr_scheduler_configs]
        if schedules and isinstance(schedules[0], Schedule):
            return self.optim.lr * schedules[0].factor
        return float(optimizer.param_groups[0]["lr"])

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Log right after the update, so that a step's row is written before any callback saves that step."""
        super().optimizer_step(*args, **kwargs)
        trainer: Any = self.trainer
        step = trainer.global_step + 1
        if (trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0) or step == trainer.max_steps:
            self._report_training(step)
        elif self.totals.recent:  # a callback may monitor any step, and this does not wait for the device
            trainer.callback_metrics["train/loss"] = self.totals.recent_loss

    def on_train_epoch_end(self) -> None:
        self._report_training(self.global_step)

    def _report_training(self, step: int) -> None:
        if self.totals.recent:
            self.report(self.totals.report(), step)

    def on_train_batch_end(self, *_: Any) -> None:
        self._save_loggers()

    def report(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Hand metrics to the loggers, the callbacks and the progress bar.

        `self.log` would round counts to float32, and would write a step's row only after the step's checkpoint.
        """
        metrics = metrics | {"train/tokens": int(self.totals.tokens)}
        self.results |= metrics
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
        self.trainer.callback_metrics.update(tensors)
        self.trainer.logged_metrics.update(tensors)
        self.trainer.progress_bar_metrics.update({k: metrics[k] for k in ("train/loss", "val/bpb") if k in metrics})
        for logger in self.loggers:
            logger.log_metrics(metrics, step=step or self.global_step)
        self._has_unsaved_row = True

    def _save_loggers(self) -> None:
        """Flush the loggers after a row, as Lightning does. By now the callbacks have added their values to it."""
        if self._has_unsaved_row:
            self._has_unsaved_row = False
            for logger in self.loggers:
                logger.save()

    on_validation_end = on_train_end = _save_loggers

    # Validation, test and prediction

    def on_validation_epoch_start(self) -> None:
        trainer: Any = self.trainer
        if trainer.should_stop:
            self._report_training(self.global_step)
        sources = getattr(trainer.datamodule, "source_names", ["text"])
        self._scores["current"] = TextMetrics(sources).to(sum_device(self.device))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        batch = as_batch(batch)
        self._scores["current"].update(self._nats(batch), batch)

    def _nats(self, batch: Batch) -> Tensor:
        hidden = self.features(batch["inputs"], **packed(batch.get("documents"))).hidden
        return self.score(hidden, batch["targets"]).nats

    def on_validation_epoch_end(self) -> None:
        trainer: Any = self.trainer
        scores = self._scores.pop("current").compute()
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps == math.inf:  # a check of the whole split is the score before training
                self.results |= {f"before/val/{name}": value for name, value in scores.items()}
            return
        prefix, split = ("test", "test") if trainer.testing else ("val", "validation")
        if hasattr(trainer.datamodule, "is_partial"):
            scores["partial"] = int(trainer.datamodule.is_partial(split))
        metrics = {f"{prefix}/{name}": value for name, value in scores.items()}
        if trainer.state.fn == "fit":
            self.report(metrics)
        else:  # `Trainer.validate` returns what went through `self.log`
            self.results |= metrics
            dtype = torch.float32 if self.device.type == "mps" else torch.float64
            self.log_dict({name: torch.tensor(value, dtype=dtype) for name, value in metrics.items()})

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """For ids alone, return the logits. For a batch with targets, return each target's nats (0 if not scored)."""
        batch = as_batch(batch, needs_targets=False)
        return self._nats(batch) if "targets" in batch else self(batch["inputs"], **packed(batch.get("documents")))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = {"totals": self.totals.state_dict(), "results": self.results, "compiles": self.acceleration.choice}
        checkpoint[storage.KEY] = self.description() | progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[storage.KEY]
        self.adapt(checkpoint["state_dict"])
        check_ties(self, checkpoint["state_dict"], "the checkpoint")
        if self.tokenizer is None and saved["tokenizer"]:
            self.tokenizer = tokenizer_from_state(saved["tokenizer"])
        if self._trainer and self.trainer.state.fn == "fit" and "optimizer_states" in checkpoint:
            self.totals = TrainTotals.from_state(saved["totals"], self.trainer.strategy.root_device)
            self.results = dict(saved["results"])
            self.acceleration.choice = saved.get("compiles", False)  # format 1 compiled only when told to
            self._saved_groups = checkpoint["optimizer_states"][0]["param_groups"]
            if saved["format"] == 1:  # this format has no scheduler state
                checkpoint["lr_schedulers"] = checkpoint["lr_schedulers"] or [{"last_epoch": checkpoint["global_step"]}]

    @classmethod
    def load_from_checkpoint(
        cls: Any, checkpoint_path: Any, map_location: Any = None, *args: Any, **changes: Any
    ) -> Any:
        """Like Lightning's, but through `from_settings`, which needs no download. The default device is the CPU."""
        is_local = isinstance(checkpoint_path, str | Path) and "://" not in str(checkpoint_path)
        if args or "hparams_file" in changes or not is_local:
            return super().load_from_checkpoint(checkpoint_path, map_location, *args, **changes)
        changes.pop("weights_only", None)
        strict = changes.pop("strict", None)
        checkpoint = storage.read_checkpoint(checkpoint_path)
        model = cls.from_settings(checkpoint[storage.KEY]["settings"] | changes)
        if strict is False:
            model.load_state_dict(checkpoint["state_dict"], strict=False)
        else:
            model.load_weights(checkpoint["state_dict"], checkpoint_path)
        model.on_load_checkpoint(checkpoint)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model
