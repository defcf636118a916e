"""The callback that scores a probe's answers."""

from typing import Any

import lightning as L
import torch

from lm_lightning.batch import IGNORE
from lm_lightning.data.rank import Rank
from lm_lightning.data.scoring.held_out import Split
from lm_lightning.data.scoring.loader import ScoringLoader


class Accuracy(L.Callback):
    """Reports `val/accuracy`, the share of answers for which the likeliest token is right, and `val/chance`.

    `val/accuracy_2x` is the same on sequences twice as long. It is left out if the model refuses that length.
    """

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Score before the validation batches, while a callback such as `WeightAveraging` has its weights in place."""
        model, probe, self.scores = pl_module, trainer.datamodule, {}
        if trainer.sanity_checking or not hasattr(probe, "chance"):  # the trainer may have moved on to another corpus
            return
        prefix = "test" if trainer.testing else "val"
        self.scores[f"{prefix}/chance"] = probe.chance
        for factor in (1, *probe.longer):
            if model.max_len is None or factor * probe.seq_len <= model.max_len:
                name = "accuracy" if factor == 1 else f"accuracy_{factor}x"
                self.scores[f"{prefix}/{name}"] = _accuracy(trainer, model, factor)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.scores and trainer.state.fn == "fit":
            pl_module.report(self.scores)
        elif self.scores:  # `Trainer.validate` returns what went through `log`
            pl_module.results |= self.scores
            pl_module.log_dict(self.scores)

    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end


def _accuracy(trainer: Any, model: Any, factor: int) -> float:
    probe = trainer.datamodule
    split: Split = "test" if trainer.testing else "validation"
    counts = torch.zeros(2, dtype=torch.long, device=model.device)  # right answers, and all answers
    for batch in ScoringLoader(
        probe.scoring_windows(split, factor), max(1, probe.batch_size // factor), Rank.of(trainer)
    ):
        inputs, targets = batch["inputs"].to(model.device), batch["targets"].to(model.device)
        with trainer.precision_plugin.forward_context():
            guesses = model(inputs).argmax(-1)
        counts += torch.stack([(guesses == targets).sum(), (targets != IGNORE).sum()])
    right, answers = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
    return right / answers
