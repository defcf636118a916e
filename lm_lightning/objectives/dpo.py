"""Direct preference optimisation (arXiv:2305.18290)."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_lightning.batch import IGNORE, Batch
from lm_lightning.errors import require, require_positive
from lm_lightning.metrics import Loss
from lm_lightning.models.base import LanguageModel, Objective


class DPO(Objective):
    """Make each chosen answer likelier than its rejected one, relative to the model that the run started from.

    An answer's reward is beta times the sum, over its tokens, of log p(token) - log p_reference(token). A pair's loss
    is -log sigmoid(chosen reward - rejected reward).

    Args:
        beta: A larger value keeps the model closer to the reference.
    """

    monitor = "val/dpo_loss"

    def __init__(self, beta: float = 0.1) -> None:
        require_positive(**{"--objective.beta": beta})
        self.beta = beta

    def check(self, model: LanguageModel) -> None:
        require(model.corpus_layout.has_pairs, "DPO needs preference pairs: use --data Pairs, as configs/dpo.yaml does")

    def flops_per_token(self, model: LanguageModel, seq_len: int) -> float:
        return model.forward_flops(seq_len)  # the reference's

    def setup(self, model: LanguageModel, device: torch.device) -> None:
        """Make the reference: a copy of the model that shares its frozen weights, and has the rest in `state`.

        Checkpoints keep `state`. So a resumed run has the original reference, and needs no other file for it.
        """
        self.check(model)
        require(
            self.state or model.trainer.state.fn == "fit",
            "these weights were not trained with DPO, so they have no reference: leave out --objective",
        )
        _switch_off_dropout(model)
        frozen = {name: p for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
        shared = {id(each): each for each in (*frozen.values(), model.tokenizer, model.corpus_layout)}
        self.reference = copy.deepcopy(model, shared)
        self.reference.load_state_dict(self.state, strict=False)
        model.trainer.precision_plugin.convert_module(self.reference.requires_grad_(False).eval().to(device))
        self.state = {name: tensor for name, tensor in self.reference.state_dict().items() if name not in frozen}
        self._validation_scores: dict[bytes, Tensor] = {}

    def __call__(self, model: LanguageModel, batch: Batch, hidden: Tensor) -> Loss:
        is_chosen = batch["targets"] != IGNORE
        answers = torch.where(is_chosen, batch["targets"], batch["rejected"])
        reference = self._score(batch, answers) if model.training else self._score_once(batch, answers)
        log_probs = model.log_probs(hidden, answers)
        rewards = self.beta * (log_probs - reference)  # (batch, time)

        # Documents 2n and 2n + 1 are pair n. A row has a slot for each pair that it could hold, so shapes are fixed.
        slots = batch["documents"].clamp(min=0) // 2
        margins = torch.zeros_like(rewards).scatter_add(1, slots, torch.where(is_chosen, rewards, -rewards))
        is_pair = torch.zeros_like(slots).scatter_add(1, slots, is_chosen.long()) > 0

        total, pairs = -(F.logsigmoid(margins) * is_pair).sum(), is_pair.sum()
        wins = ((margins.sign() + 1) / 2 * is_pair).sum()  # a tie counts as half
        return Loss(total, pairs, -log_probs, {"dpo_loss": total / pairs, "preference_accuracy": wins / pairs})

    @torch.no_grad()
    def _score(self, batch: Batch, answers: Tensor) -> Tensor:
        return self.reference.log_probs(LanguageModel.states(self.reference, batch), answers)

    def _score_once(self, batch: Batch, answers: Tensor) -> Tensor:
        """Every validation has the same batches, and the reference never changes."""
        key = torch.stack([batch["inputs"], batch["documents"], answers]).int().cpu().numpy().tobytes()
        if key not in self._validation_scores:
            self._validation_scores[key] = self._score(batch, answers)
        return self._validation_scores[key]


def _switch_off_dropout(model: LanguageModel) -> None:
    """Dropout would add noise to the model's log-probabilities and not to the reference's."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):  # attention layers keep their rate as a number
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)
