"""Generate a sample of text after each validation."""

import logging
from typing import Any

import lightning as L

from lm_lightning.inference.generation import generate
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.sharded import outer_weights

log = logging.getLogger(__name__)


class Samples(L.Callback):
    """Continues a prompt after each validation, hands the text to our loggers, and keeps it in `latest`.

    Args:
        prompt: What the sample starts from. By default, the first words of the corpus's held-out text.
        max_new_tokens: The length of the sample.
    """

    def __init__(self, prompt: str | None = None, max_new_tokens: int = 64) -> None:
        self.prompt = prompt
        self.max_new_tokens = max_new_tokens
        self.latest: tuple[str, str] | None = None  # the prompt, and the text that follows it

    def on_validation_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int) -> None:  # type: ignore[override]
        """Sample after the last batch, while a callback such as `WeightAveraging` still has its weights in place."""
        if trainer.sanity_checking or batch_idx + 1 != sum(trainer.num_val_batches):
            return
        if not (trainer.is_global_zero or hasattr(model, "unshard")):  # a sharded model needs every rank
            return
        if self.prompt is None:
            self.prompt = _first_words(trainer.datamodule)
        with outer_weights(model), trainer.precision_plugin.forward_context():
            try:
                text = "".join(generate(model, self.prompt, max_new_tokens=self.max_new_tokens, top_k=40, seed=0))
            except Exception as error:  # a model that cannot generate can still be trained
                log.warning(f"No sample was generated: {type(error).__name__}: {error}")
                return
        self.latest = self.prompt, text

    def on_validation_epoch_end(self, trainer: L.Trainer, model: Any) -> None:
        if self.latest and trainer.state.fn == "fit" and not trainer.sanity_checking:
            for logger in run_loggers(trainer):
                logger.log_sample(*self.latest, trainer.global_step, int(model.totals.tokens))

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self.latest = None


def _first_words(corpus: Any) -> str:
    texts = corpus.held_out_text(whole=False) if hasattr(corpus, "held_out_text") else ()
    start = next(iter(texts), "")[:200].lstrip()[:40]
    return start.rpartition(" ")[0] or start
