"""The base class of every architecture: first what a subclass supplies, then the hooks that Lightning calls."""

import inspect
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lm_lightning import migrate, storage
from lm_lightning.batch import ENDLESS_BATCHES, IGNORE, Batch, BatchSource, CorpusLayout, as_batch, is_one_epoch, packed
from lm_lightning.errors import require, require_positive
from lm_lightning.metrics import Loss, Sums, TextMetrics, TrainTotals, count_step, sum_device, training_sums
from lm_lightning.models import packing
from lm_lightning.models.cache import Cache
from lm_lightning.ops.loss import Score
from lm_lightning.ops.modes import has_bfloat16
from lm_lightning.optim.build import build_optimizer
from lm_lightning.optim.gradients import scale_and_clip, skip_if
from lm_lightning.optim.muon import Muon, muon_update
from lm_lightning.optim.schedule import Schedule
from lm_lightning.optim.settings import OptimSettings
from lm_lightning.step import accounting, scoring, weights
from lm_lightning.step.acceleration import Acceleration
from lm_lightning.step.lora import Adapters, LoraSettings, adapt
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state

log = logging.getLogger(__name__)

PRECISION_WARNINGS = {
    "16-true": "At precision 16-true, Adam's squared gradients underflow and training diverges: use 16-mixed.",
    "bf16-true": "At precision bf16-true, updates under 0.4% of a weight are rounded away: bf16-mixed keeps them.",
}


@dataclass
class Features:
    """Hidden states, with auxiliary losses and statistics. Both dicts hold scalars, logged as `train/NAME`."""

    hidden: Tensor
    losses: dict[str, tuple[float, Tensor]] = field(default_factory=dict)  # name: (weight, mean over tokens)
    stats: dict[str, Tensor] = field(default_factory=dict)


class Objective:
    """What a model is trained to do. This base class predicts the next token; a subclass overrides `__call__`.

    An objective is not a module. So a frozen model that it holds is not saved, optimised or counted.
    """

    monitor: str | None = None  # the metric that chooses best.ckpt; by default val/bpb, or val/loss without bytes
    higher_is_better = False

    def setup(self, model: "LanguageModel", device: torch.device) -> None:
        """Load what the objective needs, such as a frozen model. Every rank calls this before it trains or scores."""

    def __call__(self, model: "LanguageModel", batch: Batch, hidden: Tensor) -> Loss:
        """Return a micro-batch's loss, in training and in validation. `hidden` is `model.states(batch)`."""
        return model.next_token_loss(hidden, batch["targets"], model.z_loss)


class LanguageModel(L.LightningModule):
    """A causal language model. A subclass sets `blocks` and `head`, and writes `hidden`.

    Args:
        vocab_size: Number of token ids. The command line takes it from the corpus.
        seq_len: Length of the training windows. The command line takes it from the corpus.
        optim: The optimiser and its schedule.
        compile: Compile the training step: true, false or a `torch.compile` mode. `auto` compiles with CUDA graphs on
            a GPU, if the run is long enough to repay it.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: A checkpoint whose weights and tokenizer a new run starts from.
        lora: Train low-rank adapters, and freeze the model's own weights.
    """

    blocks: Iterable[nn.Module]  # the modules that are recomputed and sharded, and that LoRA adapts
    head: nn.Module  # from hidden states to logits
    uses_cache = False  # whether `hidden` continues from a `Cache`; if not, generation recomputes the prefix
    unlimited_context = False  # whether decoding may run past `seq_len` without sliding, as a recurrence can
    max_len: int | None = None  # the longest window that the model accepts
    has_weights = False  # whether the constructor loads trained weights, so that `validate` needs no checkpoint
    z_loss = 0.0
    logit_scale = 1.0
    logit_softcap: float | None = None

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        optim: OptimSettings | None = None,
        compile: bool | str = "auto",
        activation_checkpointing: bool = False,
        init_from: str | None = None,
        lora: LoraSettings | None = None,
    ) -> None:
        super().__init__()
        require(
            not any("objective" in vars(cls) for cls in type(self).__mro__),
            f"{type(self).__name__} defines `objective`, which would never be called: see docs/objectives.md",
        )
        require_positive(vocab_size=vocab_size, seq_len=seq_len)
        self.save_hyperparameters(logger=False)
        self.vocab_size = vocab_size
        self.seq_len = seq_len
        self.init_from = init_from
        self.optim = OptimSettings(**optim) if isinstance(optim, dict) else optim or OptimSettings()
        self.hparams["optim"] = asdict(self.optim)  # a dataclass would not load with weights_only
        self.lora = LoraSettings(**lora) if isinstance(lora, dict) else lora
        self.adapters: Adapters | None = None  # until `adapt`, which waits for the layers and their weights
        self.hparams["lora"] = self.lora and asdict(self.lora)
        self.acceleration = Acceleration(compile, activation_checkpointing)
        self.objective = Objective()
        self.class_path = weights.class_path(type(self))  # kept now, because sharding swaps the class
        self.separates_documents = "documents" in inspect.signature(self.hidden).parameters
        self.corpus_layout = CorpusLayout()
        self.tokenizer: Tokenizer | None = None
        self.totals = TrainTotals()
        self.results: dict[str, float] = {}  # the latest value of every metric
        self.total_steps: int | None = None  # the schedule's length, when it is not the trainer's number of steps
        self._scores: dict[int, TextMetrics] = {}  # by loader. A dict hides the float64 sums from `.to` and sharding
        self._saved_groups: list[dict[str, Any]] = []
        self._has_unsaved_row = False

    # What an architecture supplies. Only `hidden` is required.

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor | Features:
        """Map (batch, time) ids to the (batch, time, width) states that the head reads.

        A model that can keep the documents of a packed window apart takes a third argument, `documents=None`.
        """
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return self.logit_softcap * torch.tanh(logits / self.logit_softcap) if self.logit_softcap else logits

    def extra_losses(self, hidden: Tensor, targets: Tensor) -> dict[str, tuple[float, Tensor]]:
        """Training losses that need the targets, in the form of `Features.losses`."""
        return {}

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        """Name a parameter's optimiser group. Muon takes the group `matrix`."""
        if isinstance(self.get_submodule(name.rpartition(".")[0]), nn.Embedding):
            return "embedding"
        if sum(size > 1 for size in parameter.shape) < 2:
            return "vector"
        return "head" if any(parameter is own for own in self.head.parameters()) else "matrix"

    def transposed_weights(self) -> list[nn.Parameter]:
        """The matrices that are stored as (in, out), which Muon must know. `nn.Linear` stores (out, in)."""
        return []

    def idle_parameters(self) -> int:
        """Count the matrix parameters that one token does not use, such as the experts that it is not sent to."""
        return 0

    def mixing_flops(self, seq_len: int) -> float:
        """Forward FLOPs per token besides the matmuls with weights: attention scores, scans, FFTs."""
        return 0.0

    def adapted_module(self) -> nn.Module:
        """The module that LoRA adapts. An exported adapter names its layers from there."""
        return self

    def new_token_ids(self) -> list[int]:
        """The ids that trained weights have never seen. LoRA trains their rows of the embedding and the head."""
        return []

    @classmethod
    def shape_at(cls, settings: dict[str, Any], width: int, layers: int) -> dict[str, Any]:
        """For `--size`: the constructor's arguments at this width and depth, where they depart from the usual ones."""
        return {}

    @classmethod
    def rates_at(cls, settings: dict[str, Any], size: int, rates: dict[str, float]) -> dict[str, float]:
        """For `--size`: the learning rates that depart from the usual `rates`."""
        return {}

    @classmethod
    def trust(cls, settings: dict[str, Any]) -> None:
        """Take note of the classes that the user's own settings name, so that `from_settings` may import them."""

    @classmethod
    def bundled_tokenizer(cls, settings: dict[str, Any]) -> tuple[Tokenizer, int | None] | None:
        """For a constructor that loads trained weights: their tokenizer and their context length."""
        return None

    def settings(self) -> dict[str, Any]:
        """The plain values that a checkpoint stores, and from which `from_settings` rebuilds the layers."""
        return dict(self.hparams) | {"init_from": None}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Rebuild the layers with no network. The settings come from a file, so they must not make code run."""
        return cls(**settings)

    # From ids to a loss

    def forward(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Tensor:
        """Map (batch, time) ids to (batch, time, vocab) logits."""
        return self.logits(self.features(ids, cache, **packed(documents)).hidden)

    def features(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Features:
        """Call `hidden`, and advance the cache. With `documents`, each gets the states that it would get alone."""
        length = ids.shape[1] + (cache.position if cache else 0)
        self.check_window(length)
        require(cache is None or documents is None, "a cache cannot continue packed documents: pass only one of them")
        if documents is None:
            output = self.hidden(ids, cache)
        elif self.separates_documents:
            output = self.hidden(ids, None, documents=documents)  # type: ignore[call-arg]
        else:
            output = Features(*packing.run_unpacked(self, ids, documents))
        if cache:
            cache.position = length
        return output if isinstance(output, Features) else Features(output)

    def states(self, batch: Batch) -> Tensor:
        """The (batch, time, width) hidden states of a batch, whose packed documents are kept apart."""
        return self.features(batch["inputs"], **packed(batch.get("documents"))).hidden

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability, with its gradient, and 0 where it is IGNORE."""
        return -self.score(hidden, targets).nats

    def score(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0, *, only_sum: bool = False) -> Score:
        """The cross-entropy of the targets, computed without holding all the logits at once.

        With `only_sum`, only `objective` has a gradient. That allows the fused loss, which computes no logit twice.
        """
        is_fused = (only_sum or not torch.is_grad_enabled()) and self.has_linear_head()
        score = scoring.fused_score if is_fused else scoring.module_score
        if self.corpus_layout.has_prompts and not torch.compiler.is_compiling():
            return scoring.sparse_score(score, self, hidden, targets, z_weight)
        return score(self, hidden, targets, z_weight)

    def next_token_loss(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> Loss:
        """The fused loss. An objective that adds a term to next-token prediction can start from it."""
        total, nats, z = self.score(hidden, targets, z_weight, only_sum=True)
        tokens = (targets != IGNORE).sum()
        return Loss(total, tokens, nats, {"z_loss": z / tokens} if z_weight and self.training else {})

    def training_loss(self, batch: Batch) -> Loss:
        """The objective's loss, with the architecture's auxiliary losses added."""
        features = self.features(batch["inputs"], **packed(batch.get("documents")))
        total, count, nats, means = self.objective(self, batch, features.hidden).checked(batch)
        means = {**means, **features.stats}
        for name, (weight, mean) in (features.losses | self.extra_losses(features.hidden, batch["targets"])).items():
            total = total + weight * count * mean
            means[name] = mean
        return Loss(total, count, nats, means)

    def has_linear_head(self) -> bool:
        """Whether `logits` is only the matmul, scale and cap that the fused loss computes."""
        return type(self).logits is LanguageModel.logits and scoring.is_plain_linear(self.head)

    def check_window(self, length: int) -> None:
        require(
            length <= (self.max_len or length),
            f"a window of {length} tokens is longer than this model's {self.max_len} positions: "
            f"pass --data.seq_len {self.max_len} or less",
        )

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP has split the weights over the ranks. Every rank must then make the same calls."""
        return isinstance(self, FSDPModule)

    def accelerate(self, device: torch.device) -> None:
        self.acceleration.apply(self, device)

    adapt = adapt
    parameter_groups = accounting.parameter_groups
    parameter_counts = accounting.parameter_counts
    flops_per_token = accounting.flops_per_token
    description = weights.description
    load_weights = weights.load_weights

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
        corpus = trainer.datamodule
        self.corpus_layout = corpus.layout() if isinstance(corpus, BatchSource) else CorpusLayout()
        packing.announce(self)
        if stage == "fit" and self.init_from:
            self.load_weights(storage.read_checkpoint(self.init_from)["state_dict"], self.init_from)
            self.init_from = None
        if theirs := self.corpus_layout.tokenizer:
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
        self.adapt()
        self.objective.setup(self, trainer.strategy.root_device)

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

    def start_training(self) -> None:
        """Leave eval mode, in which `load` returns a model. A frozen part, such as a teacher, keeps its mode."""
        if not self.training:
            self.training = True
            for child in self.children():
                trains = [parameter.requires_grad for parameter in child.parameters()]
                if any(trains) or not trains:
                    child.train()

    def on_train_start(self) -> None:
        self.start_training()
        self.totals.divisor = 0
        for config in self.trainer.lr_scheduler_configs:
            require(
                config.interval == "step" or not is_one_epoch(self.trainer),
                f"{type(config.scheduler).__name__} steps once an epoch, and a corpus is read as one long epoch: "
                'return it from configure_optimizers with "interval": "step"',
            )

    # A training step

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.totals.start_micro_batch(batch.get("targets") if isinstance(batch, Mapping) else None)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the micro-batch's mean loss. A subclass may add terms to it."""
        batch = as_batch(batch)
        self.totals.divisor = self.totals.divisor or self.trainer.strategy.broadcast(batch["targets"].numel())
        loss, sums = self.acceleration.loss(type(self)._micro_batch, self, batch, self.totals.divisor)
        self.totals.add(sums)
        return loss

    def _micro_batch(self, batch: Batch, divisor: int) -> tuple[Tensor, Sums]:
        """The part of `training_step` that is compiled."""
        loss = self.training_loss(batch)
        return loss.total / torch.where(loss.count > 0, loss.count, 1), training_sums(loss, batch, divisor)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Weigh the micro-batch's mean loss by its count, so that every token or pair of a step counts the same.

        The step's whole count is known only after its last micro-batch. So the weight is divided by a constant here,
        and `configure_gradient_clipping` corrects that.
        """
        weight = self.totals.end_micro_batch()
        if weight is not None and self.automatic_optimization:
            kwargs["gradient"] = weight.view_as(loss)
        with self.acceleration.accumulating(self):
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Make the gradient that of the step's mean loss, clip it, and skip the step if it is not finite."""
        require(
            not (self._scales_loss and optimizer.defaults.get("fused")),
            "a fused optimiser cannot be clipped at precision 16-mixed: pass fused=False",
        )
        trainer, fast = self.trainer, self.acceleration.update
        count = self.totals.close_step(trainer.world_size)
        weight = self.totals.divisor * trainer.accumulate_grad_batches * trainer.world_size
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        by_value = gradient_clip_algorithm == "value"
        max_norm = self.optim.clip if gradient_clip_val is None or by_value else gradient_clip_val
        norm = fast(scale_and_clip, "Clipping")(grads, count, weight, max_norm)
        if by_value and gradient_clip_val:
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        failed = self.totals.finish_step(norm, self.current_lr(optimizer), fast(count_step, "Counting"))
        if not self._scales_loss:  # a loss scaler skips the step by itself
            skip_if(failed, optimizer)  # the ranks agree, because their gradients are equal
        if isinstance(optimizer, Muon):
            may_round = self.device.type == "cuda" or trainer.precision.startswith("bf16")
            optimizer.dtype = torch.bfloat16 if may_round and has_bfloat16(self.device.type) else torch.float32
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
        elif self.totals.has_loss:  # a callback may monitor any step, and this does not wait for the device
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
        if self.trainer.should_stop:
            self._report_training(self.global_step)
        self._scores = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx not in self._scores:
            sources = self.corpus_layout.source_names
            self._scores[dataloader_idx] = TextMetrics(sources).to(sum_device(self.device))
        batch = as_batch(batch)
        loss = self.objective(self, batch, self.states(batch)).checked(batch)
        self._scores[dataloader_idx].update(loss.nats, batch, loss.means, loss.count)

    def on_validation_epoch_end(self) -> None:
        trainer: Any = self.trainer
        scores: dict[str, float] = {}
        for index, metric in self._scores.items():
            suffix = f"/dataloader_idx_{index}" if index else ""  # the first loader's names are the plain ones
            scores |= {name + suffix: value for name, value in metric.compute().items()}
        self._scores = {}
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps == math.inf:  # a check of the whole split is the score before training
                self.results |= {f"before/val/{name}": value for name, value in scores.items()}
            return
        prefix, split = ("test", "test") if trainer.testing else ("val", "validation")
        if isinstance(trainer.datamodule, BatchSource):
            scores["partial"] = int(trainer.datamodule.is_partial(split))
        metrics = {f"{prefix}/{name}": value for name, value in scores.items()}
        if trainer.state.fn == "fit":
            self.report(metrics)
        else:  # `Trainer.validate` returns what went through `self.log`
            self.results |= metrics
            dtype = torch.float32 if self.device.type == "mps" else torch.float64
            tensors = {name: torch.tensor(value, dtype=dtype) for name, value in metrics.items()}
            self.log_dict(tensors, add_dataloader_idx=False)

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """For ids alone, return the logits. For a batch with targets, return each target's nats (0 if not scored)."""
        batch = as_batch(batch, needs_targets=False)
        if "targets" in batch:
            return self.score(self.states(batch), batch["targets"]).nats
        return self(batch["inputs"], **packed(batch.get("documents")))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = {"totals": self.totals.state_dict(), "results": self.results, "compiles": self.acceleration.choice}
        checkpoint[storage.KEY] = self.description() | progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(migrate.checkpoint(checkpoint))  # a plain Trainer reads the file by itself
        saved = checkpoint[storage.KEY]
        self.adapt(checkpoint["state_dict"])
        weights.check_ties(self, checkpoint["state_dict"], "the checkpoint")
        if self.tokenizer is None and saved["tokenizer"]:
            self.tokenizer = tokenizer_from_state(saved["tokenizer"])
        if self._trainer and self.trainer.state.fn == "fit" and "optimizer_states" in checkpoint:
            self.totals = TrainTotals.from_state(saved["totals"], self.trainer.strategy.root_device)
            self.results = dict(saved["results"])
            self.acceleration.choice = saved["compiles"]
            self._saved_groups = checkpoint["optimizer_states"][0]["param_groups"]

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
