"""The default objective."""

from torch import Tensor

from lm_lightning.batch import Batch
from lm_lightning.errors import require
from lm_lightning.metrics import Loss
from lm_lightning.models.base import LanguageModel, Objective


class NextToken(Objective):
    """Cross-entropy of the next token.

    Args:
        z_loss: Weight of the mean of logsumexp(logits)², which keeps the logits from drifting. By default the
            architecture's own, which is 0 for all but SpikeWhale.
    """

    def __init__(self, z_loss: float | None = None) -> None:
        require((z_loss or 0) >= 0, f"--objective.z_loss must be 0 or more, not {z_loss}")
        self.z_loss = z_loss

    def __call__(self, model: LanguageModel, batch: Batch, hidden: Tensor) -> Loss:
        return model.next_token_loss(hidden, batch["targets"], model.z_loss if self.z_loss is None else self.z_loss)
