"""Knowledge distillation (arXiv:1503.02531): the model learns a frozen teacher's whole distribution over each token."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning import checkpoint, storage
from lm_lightning.batch import IGNORE, Batch
from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.metrics import Loss
from lm_lightning.models.base import LanguageModel, Objective
from lm_lightning.step.weights import import_class, require_same_tokens
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state

log = logging.getLogger(__name__)


class Distillation(Objective):
    """alpha T² KL(teacher || student) + (1 - alpha) cross-entropy, at each scored token.

    Args:
        teacher: A checkpoint, a run folder, a Hub id or a `transformers` folder.
        alpha: The teacher's share of the loss. The rest is the cross-entropy of the text.
        temperature: T. Both models' logits are divided by it inside the KL term.
        teacher_dtype: The type of the teacher's weights. bfloat16 halves their memory.
        teacher_class: The teacher's class path, if it is an architecture of your own.
    """

    def __init__(
        self,
        teacher: str | None = None,
        alpha: float = 0.9,
        temperature: float = 1.0,
        teacher_dtype: Literal["float32", "bfloat16"] = "float32",
        teacher_class: str | None = None,
    ) -> None:
        require(teacher, "Distillation needs a teacher: pass --objective.teacher a checkpoint, a run or a Hub id")
        require(0 <= alpha <= 1, f"--objective.alpha must be from 0 to 1, not {alpha}")
        require_positive(**{"--objective.temperature": temperature})
        self.name, self.alpha, self.temperature = str(teacher), alpha, temperature
        self.teacher_dtype, self.teacher_class = teacher_dtype, teacher_class

    def __call__(self, model: LanguageModel, batch: Batch, hidden: Tensor) -> Loss:
        with torch.no_grad():
            teacher_hidden = LanguageModel.states(self.teacher, batch)
        return self._loss(model, hidden, teacher_hidden, batch["targets"])

    @torch.compiler.disable  # the number of scored positions varies
    def _loss(self, model: LanguageModel, hidden: Tensor, teacher_hidden: Tensor, targets: Tensor) -> Loss:
        scored = targets != IGNORE
        total, values = model.logit_loss(self._chunk, hidden[scored], teacher_hidden[scored], targets[scored])
        nats, kl = values.unbind(1)
        return Loss(total, scored.sum(), nats.new_zeros(targets.shape).masked_scatter(scored, nats), {"kl": kl.mean()})

    def _chunk(self, logits: Tensor, teacher_hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of a few positions, and each one's nats and KL. p is the teacher, and q the student."""
        with torch.no_grad():  # either head may end in padding rows that the other lacks
            teacher_logits = self.teacher.logits(teacher_hidden[None])[0, :, : logits.shape[1]].float()
            log_p = (teacher_logits / self.temperature).log_softmax(1).clamp_(min=-1e4)  # 0 x -inf would be NaN
        log_q = logits.log_softmax(1)
        nats = F.nll_loss(log_q, targets, reduction="none")
        if self.temperature != 1:
            log_q = (logits / self.temperature).log_softmax(1)
        kl = (log_p.exp() * (log_p - log_q[:, : log_p.shape[1]])).sum(1)
        losses = self.alpha * self.temperature**2 * kl + (1 - self.alpha) * nats
        return losses.sum(), torch.stack([nats, kl], 1)

    def check(self, model: LanguageModel) -> None:
        super().check(model)
        self._require_fit(model)

    def setup(self, model: LanguageModel, device: torch.device) -> None:
        self._require_fit(model)
        if model.seq_len > self.teacher.seq_len and not self.teacher.unlimited_context:
            log.warning(
                f"The teacher was trained on windows of {self.teacher.seq_len} tokens, and may teach badly past them: "
                f"pass --data.seq_len {self.teacher.seq_len}."
            )
        self.teacher.to(device)

    def _require_fit(self, model: LanguageModel) -> None:
        if model.tokenizer and self.teacher.tokenizer:  # a model that is built in Python may have none
            require_same_tokens(model.tokenizer, self.teacher.tokenizer)
        with self._naming_our_options():
            self.teacher.check_window(model.seq_len)

    def flops_per_token(self, model: LanguageModel, seq_len: int) -> float:
        return self.teacher.forward_flops(seq_len)

    def bundled_tokenizer(self) -> tuple[Tokenizer, int | None] | None:
        with self._naming_our_options():
            if not self._saved:
                return import_class("Pretrained").bundled_tokenizer({"name": self.name})
            described = self._saved[storage.KEY]
            require(described["tokenizer"], "it has no tokenizer, so its ids cannot be matched with any text")
            return tokenizer_from_state(described["tokenizer"]), described["settings"].get("seq_len")

    def origins(self) -> list[dict[str, Any]]:
        return [self._saved]

    def fingerprint(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return storage.digest_of_weights(self.teacher.state_dict())

    @cached_property
    def teacher(self) -> LanguageModel:
        """It is loaded on first use. Building its layers leaves the student's random numbers as they were."""
        with self._naming_our_options(), torch.random.fork_rng(devices=[]):
            if self._saved:
                teacher = checkpoint.load(self.name, self.teacher_class)
            else:
                teacher = import_class("Pretrained")(name=self.name, dtype=self.teacher_dtype)
        return teacher.to(getattr(torch, self.teacher_dtype)).requires_grad_(False).eval()

    @cached_property
    def _saved(self) -> dict[str, Any]:
        """The teacher's checkpoint without its weights, or {} for a `transformers` model."""
        path = Path(self.name).expanduser()
        is_in_a_folder = len(path.parts) > 1 and path.parent.is_dir()  # a mistyped runs/big is no Hub id
        if (path / "config.json").is_file() or not (path.exists() or path.suffix == ".ckpt" or is_in_a_folder):
            return {}
        return storage.without_tensors(storage.read_checkpoint(path))

    @contextmanager
    def _naming_our_options(self) -> Iterator[None]:
        """The loaders' errors name the student's options, so reword them."""
        try:
            yield
        except UserError as error:
            cause = str(error).replace("--model.name", "--objective.teacher")
            cause = cause.replace("a Hub id or a local folder", "a checkpoint, a run folder or a Hub id")
            cause = cause.replace("--model (model= in Python)", "--objective.teacher_class")
            raise UserError(f"The teacher {self.name} cannot be used: {cause}") from error
