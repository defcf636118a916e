"""A sample of generated text after each validation."""

from typing import Any

import lightning as L

from lm_lightning.data import Corpus
from lm_lightning.errors import UserError
from lm_lightning.inference.generation import generate
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.settings import RunSettings
from lm_lightning.training.sharded import outer_weights


class Samples(L.Callback):
    def __init__(self, corpus: Corpus, settings: RunSettings) -> None:
        self.corpus, self.prompt, self.length = corpus, settings.sample_prompt, settings.sample_tokens
        self.latest: tuple[str, str] | None = None

    def on_validation_epoch_end(self, trainer: L.Trainer, model: Any) -> None:
        # A sharded model needs every rank, and the seed keeps them in step.
        if not self.length or trainer.sanity_checking or not (trainer.is_global_zero or hasattr(model, "unshard")):
            return
        if self.prompt is None:
            start = next(iter(self.corpus.held_out_text()), "")[:200].lstrip()[:40]
            self.prompt = start.rpartition(" ")[0] or start
        with outer_weights(model), trainer.precision_plugin.forward_context():
            try:
                text = "".join(generate(model, self.prompt, max_new_tokens=self.length, top_k=40, seed=0))
            except UserError as error:  # no reason to end the run
                text = f" [no sample: {error}]"
        self.latest = self.prompt, text
        for logger in run_loggers(trainer):
            logger.log_sample(self.prompt, text, trainer.global_step, int(model.totals.tokens))
