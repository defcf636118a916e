"""What a model is trained to do. `--objective` chooses one of these, or a subclass of `Objective` of your own."""

from lm_lightning.batch import IGNORE, Batch
from lm_lightning.metrics import Loss
from lm_lightning.models.base import Objective
from lm_lightning.objectives.distillation import Distillation
from lm_lightning.objectives.dpo import DPO
from lm_lightning.objectives.next_token import NextToken

__all__ = ["DPO", "IGNORE", "Batch", "Distillation", "Loss", "NextToken", "Objective"]
