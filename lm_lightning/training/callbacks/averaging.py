"""Keep frozen weights out of a weight average."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging

from lm_lightning.models import LanguageModel


class KeepFrozenWeights(L.Callback):
    """Before each validation, reset the frozen weights in the copy that `WeightAveraging` holds.

    That callback averages every parameter, and rounding makes the average of a constant drift. A checkpoint holds the
    frozen weights only once, so a drifted copy would score differently from the checkpoint.
    """

    def on_validation_start(self, trainer: Any, model: LanguageModel) -> None:  # type: ignore[override]
        for callback in trainer.callbacks:
            # Lightning has no public name for the averaged copy.
            if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                for averaged, own in zip(callback._average_model.parameters(), model.parameters(), strict=True):
                    if not own.requires_grad:
                        averaged.data.copy_(own.data)
