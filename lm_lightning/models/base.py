"""The base class of every architecture."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lm_lightning import storage
from lm_lightning.batch import IGNORE, Batch
from lm_lightning.errors import require, require_positive
from lm_lightning.metrics import TextMetrics, TrainTotals, sum_device
from lm_lightning.models.acceleration import COMPILE_MODES, GRAPH_MODES, accelerate, begin_replay, missing_compiler
from lm_lightning.models.cache import Cache
from lm_lightning.ops.loss import Score, chunk_rows, chunked_cross_entropy
from lm_lightning.ops.row_linear import row_linear
from lm_lightning.optim.build import build_optimizer
from lm_lightning.optim.gradients import scale_and_clip, skip_unless
from lm_lightning.optim.schedule import lr_factor
from lm_lightning.optim.settings import OptimSettings
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state

log = logging.getLogger(__name__)

# A micro-batch's summed loss is divided by this, to stay in float16's range. The step's real token count is known
# only after its last micro-batch on every rank, and replaces it then.
NOMINAL_TOKENS = 4096


@dataclass
class Features:
    """Hidden states with what else a forward pass found. Both dicts hold scalars, logged as `train/NAME`."""

    hidden: Tensor
    losses: dict[str, tuple[float, Tensor]] = field(default_factory=dict)  # name: (weight, mean over tokens)
    stats: dict[str, Tensor] = field(default_factory=dict)


class LanguageModel(L.LightningModule):
    """A causal language model. A subclass sets `blocks` and `head`, and writes `hidden`.

    Args:
        vocab_size: Number of token ids. The command line takes it from the corpus.
        seq_len: Length of the training windows. The command line takes it from the corpus.
        optim: The optimiser and its schedule.
        compile: Compile each block for training: true, or a `torch.compile` mode.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: A checkpoint whose weights and tokenizer a new run starts from.
    """

    blocks: Iterable[nn.Module]
    """The units that are compiled, recomputed and sharded."""
    head: nn.Module
    uses_cache = False
    """Whether `hidden` goes on from a `Cache`. Without it, generation recomputes the prefix."""
    unlimited_context = False
    """Whether decoding may run past `seq_len` without sliding, as a recurrence can."""
    max_len: int | None = None
    """The longest window that the model accepts."""
    has_weights = False
    """Whether the constructor gives trained weights, so that validating needs no checkpoint."""
    z_loss = 0.0
    logit_scale = 1.0
    logit_softcap: float | None = None

    def __init__(
        self,
        vocab_size: int,
        seq_len: int = 512,
        optim: OptimSettings | None = None,
        compile: bool | str = False,
        activation_checkpointing: bool = False,
        init_from: str | None = None,
    ) -> None:
        super().__init__()
        require_positive(vocab_size=vocab_size, seq_len=seq_len)
        require(compile in (True, False, *COMPILE_MODES), f"compile is true, false or one of {COMPILE_MODES}")
        self.save_hyperparameters(logger=False)
        self.optim = OptimSettings(**optim) if isinstance(optim, dict) else optim or OptimSettings()
        self.hparams["optim"] = asdict(self.optim)  # a dataclass would not load with weights_only
        self.vocab_size, self.seq_len, self.init_from = vocab_size, seq_len, init_from
        self._compile, self._recompute = compile, activation_checkpointing
        self.tokenizer: Tokenizer | None = None
        self.results: dict[str, float] = {}  # the latest value of every metric
        self.totals = TrainTotals()
        self.total_steps: int | None = None  # the schedule's length, if not the trainer's max_steps
        self.class_path = class_path(type(self))  # sharding swaps the class
        self._scores: dict[str, TextMetrics] = {}  # in a plain dict, out of reach of `.to(dtype)` and of sharding

    # What an architecture supplies

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Tensor | Features:
        """(batch, time) ids to the (batch, time, width) states that the head reads."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        head: Any = self.head
        decoding = hidden.is_cpu and hidden.shape[:-1].numel() == 1 and type(head) is nn.Linear
        logits = row_linear(hidden, head.weight, head.bias) if decoding else head(hidden)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return self.logit_softcap * torch.tanh(logits / self.logit_softcap) if self.logit_softcap else logits

    def extra_losses(self, hidden: Tensor, targets: Tensor) -> dict[str, tuple[float, Tensor]]:
        """Training losses that need the targets, in the form of `Features.losses`."""
        return {}

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        """The optimiser group of a parameter. Muon takes the group `matrix`."""
        if isinstance(self.get_submodule(name.rpartition(".")[0]), nn.Embedding):
            return "embedding"
        if sum(size > 1 for size in parameter.shape) < 2:
            return "vector"
        return "head" if any(parameter is own for own in self.head.parameters()) else "matrix"

    def idle_parameters(self) -> int:
        """Matrix parameters that a given token does not use, such as the experts it is not sent to."""
        return 0

    def mixing_flops(self, seq_len: int) -> float:
        """Forward FLOPs per token beyond the products with weight matrices: attention scores, scans, FFTs."""
        return 0.0

    @classmethod
    def bundled_tokenizer(cls, settings: dict[str, Any]) -> tuple[Tokenizer, int | None] | None:
        """The tokenizer and context length that come with the weights that these constructor arguments name."""
        return None

    def settings(self) -> dict[str, Any]:
        """Plain values from which `from_settings` rebuilds the layers."""
        return dict(self.hparams) | {"init_from": None}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Rebuild the layers with no network. The settings come from a file, so they must not make code run."""
        return cls(**settings)

    # What every architecture gets

    def features(self, ids: Tensor, cache: Cache | None = None) -> Features:
        length = ids.shape[1] + (cache.position if cache else 0)
        self.check_window(length)
        output = self.hidden(ids, cache)
        if cache:
            cache.position = length
        return output if isinstance(output, Features) else Features(output)

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """(batch, time) ids to (batch, time, vocab) logits."""
        return self.logits(self.features(ids, cache).hidden)

    def check_window(self, length: int) -> None:
        require(
            length <= (self.max_len or length),
            f"a window of {length} tokens is longer than this model's {self.max_len} positions: "
            f"pass --data.seq_len {self.max_len} or less",
        )

    def has_linear_head(self) -> bool:
        """Whether `logits` is the product, scale and cap that the fused loss computes."""
        return type(self).logits is LanguageModel.logits and type(self.head).forward is nn.Linear.forward

    def score(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> Score:
        """The cross-entropy of the targets, without ever holding all the logits."""
        if self.has_linear_head():
            head: Any = self.head
            return chunked_cross_entropy(
                hidden,
                head.weight,
                head.bias,
                targets,
                z_weight=z_weight,
                scale=self.logit_scale,
                softcap=self.logit_softcap,
            )

        def chunk(states: Tensor, wanted: Tensor) -> Tensor:
            logits = self.logits(states).float()
            nats = nn.functional.cross_entropy(logits.mT, wanted, reduction="none")
            return torch.stack([nats, logits.logsumexp(-1).square() * (wanted != IGNORE)])

        steps = max(1, chunk_rows(self.vocab_size, hidden.device) // len(hidden))
        pairs = zip(hidden.split(steps, 1), targets.split(steps, 1), strict=True)
        nats, z = torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs], 2)
        return Score(nats.sum() + z_weight * z.sum(), nats.detach(), z.sum().detach())

    def objective(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The training loss summed over scored tokens, each token's nats, and the other terms and statistics."""
        if self._compile in GRAPH_MODES and inputs.is_cuda:
            begin_replay(self)
        features = self.features(inputs)
        total, nats, z = self.score(features.hidden, targets, self.z_loss)
        tokens = (targets != IGNORE).sum()
        means = features.stats | ({"z_loss": z / tokens.clamp(min=1)} if self.z_loss else {})
        for name, (weight, mean) in (features.losses | self.extra_losses(features.hidden, targets)).items():
            total = total + weight * tokens * mean
            means[name] = mean
        return total, nats, means

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = defaultdict(list)
        for name, parameter in self.named_parameters():
            groups[self.parameter_group(name, parameter)].append(parameter)
        return dict(groups)

    def parameter_counts(self) -> dict[str, int]:
        """`total`; `active`, which one token uses; and `non_embedding`, without tables and head."""
        sizes = {name: sum(p.numel() for p in group) for name, group in self.parameter_groups().items()}
        total = sum(sizes.values())
        inner = total - sizes.get("embedding", 0) - sizes.get("head", 0)
        return {"total": total, "active": total - self.idle_parameters(), "non_embedding": inner}

    def flops_per_token(self, seq_len: int | None = None) -> float:
        """Training FLOPs, forward and backward: 6 for each matrix weight that a token meets, plus the mixing."""
        groups = self.parameter_groups()
        tables = {id(p) for name in ("embedding", "head", "vector") for p in groups.get(name, ())}
        weights = sum(p.numel() for p in self.parameters() if p.ndim > 1 and id(p) not in tables)
        weights += sum(p.numel() for p in self.head.parameters() if p.ndim > 1)  # a tied head still multiplies
        return 6 * (weights - self.idle_parameters()) + 3 * self.mixing_flops(seq_len or self.seq_len)

    def description(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights, in plain types."""
        return {
            "format": storage.FORMAT,
            "class_path": self.class_path,
            "settings": self.settings(),
            "tokenizer": self.tokenizer.state() if self.tokenizer else None,
        }

    def load_weights(self, weights: dict[str, Tensor], origin: object) -> None:
        """`load_state_dict`, with the first mismatch named."""
        own = self.state_dict()
        for name in sorted(own.keys() | weights.keys()):
            here, there = (tuple(side[name].shape) if name in side else "absent" for side in (own, weights))
            require(here == there, f"{origin} does not fit this model: {name} is {there} there and {here} here")
        self.load_state_dict(weights)
        self.has_weights = True

    def accelerate(self, device: torch.device) -> None:
        """Apply `compile` and `activation_checkpointing`. The trainer calls this."""
        if self._compile and (missing := missing_compiler(device)):
            log.warning(f"Compiling needs {missing}, which was not found. The run goes on uncompiled.")
            self._compile = False
        if self._recompute and device.type == "cuda" and self._compile in GRAPH_MODES:
            self._compile = GRAPH_MODES[self._compile]  # torch fails to replay a graph that a recomputation feeds
            log.warning(f"CUDA graphs cannot go with activation checkpointing. The run compiles as {self._compile}.")
        for block in self.blocks:
            accelerate(block, compile=self._compile, recompute=self._recompute)

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.init_from:
            self.load_weights(storage.read_checkpoint(self.init_from)["state_dict"], self.init_from)
            self.init_from = None
        theirs = getattr(self.trainer.datamodule, "tokenizer", None)  # type: ignore[attr-defined]
        self.tokenizer = self.tokenizer or theirs
        if self.tokenizer and theirs:
            require(
                self.tokenizer.fingerprint == theirs.fingerprint and theirs.vocab_size <= self.vocab_size,
                f"the corpus's tokenizer ({theirs.name}, {theirs.vocab_size} ids) does not fit the model "
                f"({self.tokenizer.name}, {self.vocab_size} ids)",
            )

    def configure_model(self) -> None:
        if self._trainer:  # `load_from_checkpoint` calls this too
            self.accelerate(self.trainer.strategy.root_device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = {name: [p for p in group if p.requires_grad] for name, group in self.parameter_groups().items()}
        # Under a loss scaler, a fused optimiser would leave the gradients scaled while they are clipped.
        return build_optimizer(groups, self.optim, fused=not self._scales_loss())

    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_train_start(self) -> None:
        self.train()  # `load` gives eval mode, and Lightning keeps whatever mode it finds
        require(self.trainer.max_steps > 0, "the corpus's loader is endless: set the trainer's max_steps")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        total, nats, means = self.objective(batch["inputs"], batch["targets"])
        self.totals.add(nats, batch, means)
        return total / NOMINAL_TOKENS

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        trainer = self.trainer
        tokens = self.totals.gather(lambda sums: trainer.strategy.reduce(sums, reduce_op="sum"))
        divided_by = NOMINAL_TOKENS * trainer.accumulate_grad_batches * trainer.world_size
        by_norm = trainer.gradient_clip_val is not None and trainer.gradient_clip_algorithm != "value"
        clip = trainer.gradient_clip_val if by_norm else self.optim.clip
        self._grad_norm = scale_and_clip(optimizer, divided_by / tokens.clamp(min=1), clip)
        finite = self._grad_norm.isfinite()  # the same on all ranks, since the gradients are
        if not self._scales_loss():  # a scaler skips by itself
            skip_unless(finite, optimizer)
        self.totals.finish_step(finite)
        self._lr_factor = lr_factor(self.optim, trainer.global_step, self.total_steps or trainer.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self._lr_factor
        step, every = trainer.global_step + 1, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (every and step % every == 0) or step == trainer.max_steps:
            self.report_training(step)  # now, so that a checkpoint of this step comes after its row

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Clipping by norm is done above. Lightning's own refuses a fused optimiser under mixed precision.
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)

    def report_training(self, step: int) -> None:
        if self.totals.recent:
            rates = {"lr": self.optim.lr * self._lr_factor, "grad_norm": float(self._grad_norm)}
            self.report(self.totals.report() | rates, step)

    def report(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Hand metrics to the loggers and to callbacks. `self.log` would round counts to float32, and is slow."""
        metrics = metrics | {"train/tokens": int(self.totals.tokens)}
        self.results |= metrics
        self.trainer.callback_metrics.update({k: torch.tensor(v, dtype=torch.float64) for k, v in metrics.items()})
        for logger in self.loggers:
            logger.log_metrics(metrics, step=step or self.global_step)

    def _start_scoring(self) -> None:
        sources = getattr(self.trainer.datamodule, "source_names", ["text"])  # type: ignore[attr-defined]
        self._scores["current"] = TextMetrics(sources).to(sum_device(self.device))

    def _score_batch(self, batch: Batch, batch_idx: int) -> None:
        nats = self.score(self.features(batch["inputs"]).hidden, batch["targets"]).nats
        self._scores["current"].update(nats, batch)

    def _finish_scoring(self) -> None:
        prefix = "test" if self.trainer.testing else "val"
        metrics = {f"{prefix}/{key}": value for key, value in self._scores.pop("current").compute().items()}
        if self.trainer.state.fn != "fit":  # `Trainer.validate` returns what goes through `self.log`
            self.results |= metrics
            dtype = torch.float64 if sum_device(self.device) == self.device else torch.float32
            self.log_dict({key: torch.tensor(value, dtype=dtype) for key, value in metrics.items()})
        elif not self.trainer.sanity_checking:
            self.report(metrics)

    on_validation_epoch_start = on_test_epoch_start = _start_scoring
    validation_step = test_step = _score_batch
    on_validation_epoch_end = on_test_epoch_end = _finish_scoring

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[storage.KEY] = self.description() | {"totals": self.totals.state_dict(), "results": self.results}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint[storage.KEY]
        if self.tokenizer is None and saved["tokenizer"]:
            self.tokenizer = tokenizer_from_state(saved["tokenizer"])
        if self._trainer and self.trainer.state.fn == "fit" and "totals" in saved:
            self.totals.load_state_dict(saved["totals"], self.trainer.strategy.root_device)
            self.results = dict(saved["results"])
            for group in checkpoint["optimizer_states"][0]["param_groups"]:  # this device may use another precision
                if "fused" in group:
                    group["fused"] = not self._scales_loss()


def class_path(cls: type) -> str:
    """The importable name of a class. Ours go by their public name, which outlives a move between files."""
    module = "lm_lightning.models" if cls.__module__.startswith("lm_lightning.models.") else cls.__module__
    return f"{module}.{cls.__name__}"
