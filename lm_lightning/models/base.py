"""The base class of every architecture: what a subclass supplies, and how the parts fit together."""

import inspect
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from lm_lightning.batch import IGNORE, packed
from lm_lightning.errors import require, require_positive
from lm_lightning.models import acceleration, accounting, packing, scoring, serialization
from lm_lightning.models.cache import Cache
from lm_lightning.models.lightning_hooks import LightningHooks
from lm_lightning.models.lora import Adapters, LoraSettings, adapt
from lm_lightning.ops.loss import Score
from lm_lightning.optim.settings import OptimSettings
from lm_lightning.tokenization import Tokenizer


@dataclass
class Features:
    """Hidden states, with auxiliary losses and statistics. Both dicts hold scalars, logged as `train/NAME`."""

    hidden: Tensor
    losses: dict[str, tuple[float, Tensor]] = field(default_factory=dict)  # name: (weight, mean over tokens)
    stats: dict[str, Tensor] = field(default_factory=dict)


class LanguageModel(LightningHooks):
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
        self.acceleration = acceleration.Acceleration(compile, activation_checkpointing)
        self.class_path = serialization.class_path(type(self))  # kept now, because sharding swaps the class
        self.separates_documents = "documents" in inspect.signature(self.hidden).parameters
        self.skips_unscored = False  # whether the head reads only the positions that are scored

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

    # How the parts fit together

    def setup(self, stage: str) -> None:
        corpus = getattr(self.trainer, "datamodule", None)
        packing.announce(self, corpus)
        super().setup(stage)
        self.adapt()
        self.skips_unscored = getattr(corpus, "has_prompts", False)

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

    def score(self, hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> Score:
        """The cross-entropy of the targets, computed without holding all the logits at once."""
        score = scoring.fused_score if self.has_linear_head() else scoring.module_score
        if self.skips_unscored and not torch.compiler.is_compiling():
            return scoring.sparse_score(score, self, hidden, targets, z_weight)
        return score(self, hidden, targets, z_weight)

    def has_linear_head(self) -> bool:
        """Whether `logits` is only the matmul, scale and cap that the fused loss computes."""
        return type(self).logits is LanguageModel.logits and scoring.is_plain_linear(self.head)

    def objective(
        self, inputs: Tensor, targets: Tensor, documents: Tensor | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the training loss summed over scored tokens, each token's nats, and the means to log."""
        features = self.features(inputs, **packed(documents))
        total, nats, z = self.score(features.hidden, targets, self.z_loss)
        tokens = (targets != IGNORE).sum()
        means = features.stats | ({"z_loss": z / tokens.clamp(min=1)} if self.z_loss else {})
        for name, (weight, mean) in (features.losses | self.extra_losses(features.hidden, targets)).items():
            total = total + weight * tokens * mean
            means[name] = mean
        return total, nats, means

    def check_window(self, length: int) -> None:
        require(
            length <= (self.max_len or length),
            f"a window of {length} tokens is longer than this model's {self.max_len} positions: "
            f"pass --data.seq_len {self.max_len} or less",
        )

    def accelerate(self, device: torch.device) -> None:
        self.acceleration.apply(self, device)

    adapt = adapt
    parameter_groups = accounting.parameter_groups
    parameter_counts = accounting.parameter_counts
    flops_per_token = accounting.flops_per_token
    description = serialization.description
    load_weights = serialization.load_weights
