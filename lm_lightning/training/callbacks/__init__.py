"""What `fit` adds to Lightning. Each callback has one job, and also works alone in a plain `Trainer`."""

from lm_lightning.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints
from lm_lightning.training.callbacks.divergence import StopOnDivergence
from lm_lightning.training.callbacks.exact_resume import ExactResume
from lm_lightning.training.callbacks.layer_stats import LayerStats
from lm_lightning.training.callbacks.out_of_memory import OutOfMemoryRetry
from lm_lightning.training.callbacks.samples import Samples
from lm_lightning.training.callbacks.signals import SafeSignals
from lm_lightning.training.callbacks.speed import Speed, TimeBudget
from lm_lightning.training.callbacks.stock import ClosingValidation, KeepFrozenWeights

__all__ = [
    "AtomicCheckpointIO",
    "Checkpoints",
    "ClosingValidation",
    "ExactResume",
    "KeepFrozenWeights",
    "LayerStats",
    "OutOfMemoryRetry",
    "SafeSignals",
    "Samples",
    "Speed",
    "StopOnDivergence",
    "TimeBudget",
]
