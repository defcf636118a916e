"""The base class of every architecture: first what a subclass supplies, then the hooks that Lightning calls."""

import inspect
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, cast

import lightning as L
import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lm_lightning import migrate, storage
from lm_lightning.batch import (
    ENDLESS_BATCHES,
    IGNORE,
    Batch,
    CorpusLayout,
    Features,
    as_batch,
    corpus_of,
    is_one_epoch,
    packed,
)
from lm_lightning.errors import require, require_positive
from lm_lightning.metrics import Loss, Sums, TextMetrics, TrainTotals, count_step, sum_device, training_sums
from lm_lightning.models.cache import Cache
from lm_lightning.ops.loss import RowLoss, Score, chunked_cross_entropy, chunked_loss
from lm_lightning.ops.modes import has_bfloat16
from lm_lightning.optim.build import build_optimizer
from lm_lightning.optim.gradients import scale_and_clip, skip_if
from lm_lightning.optim.muon import Muon, muon_update
from lm_lightning.optim.schedule import Schedule
from lm_lightning.optim.settings import OptimSettings
from lm_lightning.step import accounting, packing, scoring
from lm_lightning.step.acceleration import Acceleration
from lm_lightning.step.lora import TRAINED_TOKENS, Adapters, LoraSettings, Parts
from lm_lightning.step.weights import check_ties, class_path, read_any_checkpoint, require_fit, require_trusted
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state

log = logging.getLogger(__name__)

PRECISION_WARNINGS = {
    "16-true": "At precision 16-true, Adam's squared gradients underflow and training diverges: use 16-mixed.",
    "bf16-true": "At precision bf16-true, updates under 0.4% of a weight are rounded away: bf16-mixed keeps them.",
}


class Objective:
    """What a model is trained to do. This base class predicts the next token; a subclass overrides `__call__`.

    An objective is not a module. So a frozen model that it holds is not saved, optimised or counted.
    """

    monitor: str | None = None  # the metric that chooses best.ckpt; by default val/bpb, or val/loss without bytes
    higher_is_better = False
    state: Mapping[str, Tensor] = {}  # stored in checkpoints. A resume restores it, and then calls `setup` again

    def setup(self, model: "LanguageModel", device: torch.device) -> None:
        """Load what the objective needs, such as a frozen model. Every rank calls this before it trains or scores."""

    def __call__(self, model: "LanguageModel", batch: Batch, hidden: Tensor) -> Loss:
        """Return a micro-batch's loss, in training and in validation. `hidden` is `model.states(batch)`."""
        return model.next_token_loss(hidden, batch["targets"], model.z_loss)

    def check(self, model: "LanguageModel") -> None:
        """Refuse a model that this objective cannot train. `fit` calls this before any long work."""
        require(
            not model.corpus_layout.has_pairs,
            "this corpus holds preference pairs, which this objective would not compare: "
            "add --objective DPO, as configs/dpo.yaml does",
        )

    def flops_per_token(self, model: "LanguageModel", seq_len: int) -> float:
        """The FLOPs that the objective adds to the model's own, such as a frozen model's `forward_flops`."""
        return 0.0

    def bundled_tokenizer(self) -> tuple[Tokenizer, int | None] | None:
        """A tokenizer and a context length, which a model takes unless it has its own. Its ids must mean the same."""
        return None

    def origins(self) -> list[dict[str, Any]]:
        """The checkpoints that the model learns from, or {} for other weights. Their text counts as trained on."""
        return []

    def fingerprint(self) -> str | None:
        """A digest of the files that the objective reads. A run resumes only if it is unchanged."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a model, such as weight averaging makes, share one objective and so one frozen model."""
        return self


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
        self.class_path = class_path(type(self))  # kept now, because sharding swaps the class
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
        return self._scaled_and_capped(self.head(hidden))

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
    def named_classes(cls, settings: dict[str, Any]) -> list[str]:
        """The user's classes that the constructor imports by path. To load a checkpoint, the user must name them."""
        return []

    @classmethod
    def imported_classes(cls, settings: dict[str, Any]) -> list[str]:
        """All classes that the constructor imports by path, ours too. A run records a digest of their source."""
        return cls.named_classes(settings)

    @classmethod
    def bundled_tokenizer(cls, settings: dict[str, Any]) -> tuple[Tokenizer, int | None] | None:
        """For a constructor that loads trained weights: their tokenizer and their context length."""
        return None

    def transformers_model(self) -> Any:
        """The `transformers` module that this model wraps, if any. Decoding and export then follow that library."""
        return None

    def published_name(self) -> str | None:
        """The Hub id or folder that the weights, the tokenizer and the generation config came from, if any."""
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
        else:  # the ranks of a sharded model must make equally many calls
            output = packing.run_unpacked(self.features, ids, documents, "together" if self.is_sharded else "by length")
        if cache:
            cache.position = length
        return output if isinstance(output, Features) else Features(output)

    def states(self, batch: Batch) -> Tensor:
        """The (batch, time, width) hidden states of a batch, whose packed documents are kept apart.

        The package calls this and `costs` through the class, because a subclass may have attributes of these names.
        """
        return self.features(batch["inputs"], **packed(batch.get("documents"))).hidden

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's log-probability, with its gradient, and 0 where it is IGNORE."""
        return -self.score(hidden, targets).nats

    def score(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0, *, only_sum: bool = False) -> Score:
        """The cross-entropy of the targets, computed without holding all the logits at once.

        With `only_sum`, only `objective` has a gradient. That allows the fused loss, which computes no logit twice.
        """
        is_fused = (only_sum or not torch.is_grad_enabled()) and self.has_linear_head()

        def score(hidden: Tensor, targets: Tensor) -> Score:
            if not is_fused:
                return scoring.score_in_chunks(self.logits, self.vocab_size, hidden, targets, z_weight)
            head = cast(nn.Linear, self.head)
            scale, softcap = self.logit_scale, self.logit_softcap
            return chunked_cross_entropy(
                hidden, head.weight, head.bias, targets, z_weight=z_weight, scale=scale, softcap=softcap
            )

        if self.corpus_layout.has_prompts and not torch.compiler.is_compiling():
            return scoring.sparse_score(score, hidden, targets)
        return score(hidden, targets)

    def next_token_loss(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> Loss:
        """The fused loss. An objective that adds a term to next-token prediction can start from it."""
        total, nats, z = self.score(hidden, targets, z_weight, only_sum=True)
        tokens = (targets != IGNORE).sum()
        return Loss(total, tokens, nats, {"z_loss": z / tokens} if z_weight and self.training else {})

    @torch.compiler.disable
    def logit_loss(self, loss: RowLoss, hidden: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        """Sum any loss of the logits, a few positions at a time, in memory that does not grow with the vocabulary.

        `hidden` is (positions, width). `loss` gets a chunk's float32 logits, and the same positions of `others`. It
        returns the chunk's summed loss, and values to keep for each position. Only the sum has a gradient.
        """
        if not self.has_linear_head():
            return scoring.loss_in_chunks(loss, self.logits, self.vocab_size, hidden, others)
        head = cast(nn.Linear, self.head)
        return chunked_loss(
            lambda logits, *rest: loss(self._scaled_and_capped(logits), *rest), hidden, head.weight, head.bias, others
        )

    def _scaled_and_capped(self, logits: Tensor) -> Tensor:
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return self.logit_softcap * torch.tanh(logits / self.logit_softcap) if self.logit_softcap else logits

    def training_loss(self, batch: Batch) -> Loss:
        """The objective's loss, with the architecture's auxiliary losses added."""
        features = self.features(batch["inputs"], **packed(batch.get("documents")))
        total, count, nats, means = self._objective_loss(batch, features.hidden)
        means = {**means, **features.stats}
        for name, (weight, mean) in (features.losses | self.extra_losses(features.hidden, batch["targets"])).items():
            total = total + weight * count * mean
            means[name] = mean
        return Loss(total, count, nats, means)

    def _objective_loss(self, batch: Batch, hidden: Tensor) -> Loss:
        loss = self.objective(self, batch, hidden)
        require(isinstance(loss, Loss), "an objective must return a Loss(total, count, nats): see docs/objectives.md")
        return loss.checked(batch)

    def has_linear_head(self) -> bool:
        """Whether `logits` is only the matmul, scale and cap that the fused loss computes."""
        return type(self).logits is LanguageModel.logits and scoring.is_plain_linear(self.head)

    def check_window(self, length: int) -> None:
        require(
            length <= (self.max_len or length),
            f"a window of {length} tokens is longer than this model's {self.max_len} positions: "
            f"pass --data.seq_len {self.max_len} or less",
        )

    # Sizes and costs

    def parameter_groups(self) -> accounting.Groups:
        groups: accounting.Groups = {}
        for name, parameter in self.named_parameters():
            groups.setdefault(self.parameter_group(name, parameter), []).append(parameter)
        return groups

    def parameter_counts(self) -> dict[str, int]:
        """`total`; `active`, which one token uses; and `non_embedding`, without the embeddings and the head."""
        return accounting.parameter_counts(self.parameter_groups(), self.idle_parameters())

    def flops_per_token(self, seq_len: int | None = None) -> float:
        """Training FLOPs: the forward and backward passes, and whatever the objective adds."""
        seq_len = seq_len or self.seq_len
        trained = accounting.matmul_weights(self.parameter_groups(), self.head, only_trained=True)
        weight_gradients = 2 * (trained - (0 if self.adapters else self.idle_parameters()))
        input_gradients = self.forward_flops(seq_len) + self.mixing_flops(seq_len)  # mixing has two inputs
        backward = weight_gradients + input_gradients
        return self.forward_flops(seq_len) + backward + self.objective.flops_per_token(self, seq_len)

    def forward_flops(self, seq_len: int) -> float:
        """FLOPs per token of a forward pass alone."""
        weights = accounting.matmul_weights(self.parameter_groups(), self.head) - self.idle_parameters()
        return 2 * weights + self.mixing_flops(seq_len)

    def costs(self) -> accounting.Costs:
        return accounting.Costs.of(self.parameter_groups(), self.flops_per_token())

    # Setting up

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP has split the weights over the ranks. Every rank must then make the same calls."""
        return isinstance(self, FSDPModule)

    @property
    def lr(self) -> float:
        """`optim.lr`, under the name that `Tuner.lr_find` sets."""
        return self.optim.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optim = replace(self.optim, lr=lr)
        self.hparams["optim"]["lr"] = lr

    def setup(self, stage: str) -> None:
        corpus = corpus_of(self.trainer)
        self.corpus_layout = corpus.layout() if corpus else CorpusLayout()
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
        if self.corpus_layout.is_packed and not self.separates_documents:
            notice = f"This {type(self).__name__} cannot keep packed conversations apart, so each one is padded."
            if self.acceleration.compile not in (False, "auto"):
                notice += " It runs uncompiled, unless you pass --data.pack false."
            self._warn(notice)
            self.acceleration.compile = False  # padded rows have too many shapes
        self.adapt()
        if stage == "fit":
            self.objective.check(self)
            self.accelerate()
            if self.trainer.precision in PRECISION_WARNINGS:
                self._warn(PRECISION_WARNINGS[self.trainer.precision])
        self.objective.setup(self, self.trainer.strategy.root_device)

    def _warn(self, message: str) -> None:
        if self.trainer.is_global_zero:
            log.warning(message)

    def accelerate(self) -> None:
        """Apply the options `compile` and `activation_checkpointing`."""
        self.acceleration.apply(self.blocks, LanguageModel.costs(self))

    def adapt(self, stored: dict[str, Tensor] | None = None) -> None:
        """Add the adapters that `lora` asks for, once. With `stored` weights, give the adapters their shapes."""
        stored = stored if stored and TRAINED_TOKENS in stored else None
        if self.adapters and stored and not self.adapters.fits(stored):
            self.adapters.remove(merge=False)
            self.adapters = None
        if self.lora and not self.adapters:
            new_tokens = [] if stored else self.new_token_ids()
            parts = Parts(
                self.adapted_module(),
                list(self.blocks),
                self.vocab_size,
                self.tokenizer,
                new_tokens,
            )
            self.adapters = Adapters(self, self.lora, parts, stored)

    def merge_adapters(self, *, keep_updates: bool = True) -> None:
        """Fold any adapters into the weights, or drop them. Either leaves a plain model."""
        if self.adapters:
            self.adapters.remove(merge=keep_updates)
            self.adapters = self.lora = self.hparams["lora"] = None

    def teardown(self, stage: str) -> None:
        self.acceleration.release()

    def build_optimizer(self) -> torch.optim.Optimizer:
        """The optimiser that `optim` describes, without its schedule."""
        groups = {name: [p for p in group if p.requires_grad] for name, group in self.parameter_groups().items()}
        # Under a loss scaler, a fused optimiser would leave the gradients scaled while they are clipped.
        fused = not self._scales_loss
        optimizer = build_optimizer(groups, self.optim, fused=fused, transposed=self.transposed_weights())
        if isinstance(optimizer, Muon):
            device = self.trainer.strategy.root_device.type
            # On a CPU, Muon's iteration runs in bfloat16 only if the model does. On a GPU it does at any precision.
            if has_bfloat16(device) and (device == "cuda" or self.trainer.precision.startswith("bf16")):
                optimizer.dtype = torch.bfloat16
            optimizer.in_shares = self.trainer.world_size > 1
        # On resume, the optimiser's options come from `optim`, so that a branch can change them.
        kept = ("params", "lr", "transposed")
        for saved, group in zip(self._saved_groups, optimizer.param_groups, strict=False):
            saved.update((name, value) for name, value in group.items() if name not in kept)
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
        trainer, step = self.trainer, self.global_step + 1
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (interval and step % interval == 0) or step == trainer.max_steps:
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
        loss = self._objective_loss(batch, LanguageModel.states(self, batch))
        self._scores[dataloader_idx].update(loss.nats, batch, loss.means, loss.count)

    def on_validation_epoch_end(self) -> None:
        trainer = self.trainer
        scores: dict[str, float] = {}
        for index, metric in self._scores.items():
            suffix = f"/dataloader_idx_{index}" if index else ""  # the first loader's names are the plain ones
            scores |= {name + suffix: value for name, value in metric.compute().items()}
        self._scores = {}
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps == math.inf:  # a check of the whole split is the score before training
                self.results |= {f"before/val/{name}": value for name, value in scores.items()}
            return
        if corpus := corpus_of(trainer):
            scores["partial"] = int(corpus.is_partial("test" if trainer.testing else "validation"))
        prefix = "test" if trainer.testing else "val"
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
            return self.score(LanguageModel.states(self, batch), batch["targets"]).nats
        return self(batch["inputs"], **packed(batch.get("documents")))

    # Checkpoints

    def description(self) -> dict[str, Any]:
        """Everything besides the weights that is needed to rebuild the model, in plain types."""
        described = {
            "format": migrate.FORMAT,
            "class_path": self.class_path,
            "settings": self.settings(),
            "tokenizer": self.tokenizer.stored() if self.tokenizer else None,
        }
        if self.adapters:  # `storage` writes these tensors once, beside the checkpoints
            parameters = self.named_parameters(remove_duplicate=False)
            described["frozen"] = [name for name, parameter in parameters if not parameter.requires_grad]
        return described

    @classmethod
    def from_stored(cls, settings: dict[str, Any], trusted: Iterable[str] = ()) -> Self:
        """Rebuild the layers from a file's settings. `trusted` are the class paths that the user has named."""
        require_trusted(cls.named_classes(settings), trusted)
        return cls.from_settings(settings)

    def load_weights(self, weights: dict[str, Tensor], origin: object) -> None:
        """Like `load_state_dict`, but the error names `origin` and the first tensor that does not fit."""
        if TRAINED_TOKENS in weights:
            require(self.lora, f"{origin} has LoRA adapters, and this model has none: give it the same lora settings")
            self.adapt(weights)
        require_fit(self, weights, origin)
        check_ties(self, weights, origin)
        self.load_state_dict(weights)
        self.has_weights = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        progress = {"totals": self.totals.state_dict(), "results": self.results, "compiles": self.acceleration.choice}
        checkpoint[storage.KEY] = self.description() | progress | {"objective": self.objective.fingerprint()}
        if self.objective.state:
            checkpoint["objective_state"] = dict(self.objective.state)

    def require_same_objective(self, saved: dict[str, Any]) -> None:
        """Refuse to resume if what the objective reads has changed. `saved` is the checkpoint's `storage.KEY` entry."""
        require(
            saved.get("objective") in (None, self.objective.fingerprint()),
            "cannot resume: the objective's teacher or other file has changed since the run started.\n"
            "Restore it, or start from these weights with --model.init_from CKPT and another --run_dir",
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(migrate.checkpoint(checkpoint))  # a plain Trainer reads the file by itself
        saved = checkpoint[storage.KEY]
        self.adapt(checkpoint["state_dict"])
        check_ties(self, checkpoint["state_dict"], "the checkpoint")
        if self.tokenizer is None and saved["tokenizer"]:
            self.tokenizer = tokenizer_from_state(saved["tokenizer"])
        if self._trainer and "objective_state" in checkpoint:
            self.objective.state = checkpoint["objective_state"]
            self.objective.setup(self, self.trainer.strategy.root_device)
        if self._trainer and self.trainer.state.fn == "fit" and "optimizer_states" in checkpoint:
            self.require_same_objective(saved)
            self.totals = TrainTotals.from_state(saved["totals"], self.trainer.strategy.root_device)
            self.results = dict(saved["results"])
            self.acceleration.choice = saved["compiles"]
            self._saved_groups = checkpoint["optimizer_states"][0]["param_groups"]

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **changes: Any,
    ) -> Self:
        """Like Lightning's, but through `from_stored`, which runs no code and downloads nothing. It is on the CPU."""
        if hparams_file:
            load_hparams = load_hparams_from_tags_csv if str(hparams_file).endswith(".csv") else load_hparams_from_yaml
            changes = load_hparams(hparams_file) | changes
        checkpoint = read_any_checkpoint(checkpoint_path)
        model = cls.from_stored(checkpoint[storage.KEY]["settings"] | changes, trusted=cls.named_classes(changes))
        if strict is False:
            model.load_state_dict(checkpoint["state_dict"], strict=False)
        else:
            model.load_weights(checkpoint["state_dict"], checkpoint_path)
        model.on_load_checkpoint(checkpoint)
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model
