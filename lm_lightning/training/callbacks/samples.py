"""Generate a sample of text after each validation."""

import logging
import textwrap
from typing import Any

import lightning as L
from tqdm import tqdm

from lm_lightning.errors import printable
from lm_lightning.inference.chat import Assistant
from lm_lightning.inference.generation import Sampling, generate
from lm_lightning.tokenization.chat import Conversation, message_text
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.sharded import outer_weights

log = logging.getLogger(__name__)

SHOWN_CHARS = 400  # of a prompt or a reference


class Samples(L.Callback):
    """Continues a prompt after each validation, hands the text to our loggers, and keeps it in `latest`.

    With a corpus of conversations, it answers a few held-out prompts instead, and prints them beside the references.

    Args:
        prompt: What the sample starts from. By default, the first words of the corpus's held-out text.
        max_new_tokens: The length of the sample.
    """

    def __init__(self, prompt: str | None = None, max_new_tokens: int = 64) -> None:
        self.prompt = prompt
        self.max_new_tokens = max_new_tokens
        self.latest: tuple[str, str] | None = None  # the prompt, and the text that follows it
        self.transcript: str | None = None  # for conversations, in place of `latest`

    def on_validation_batch_end(
        self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Sample after the last batch, while a callback such as `WeightAveraging` still has its weights in place."""
        if trainer.sanity_checking or batch_idx + 1 != sum(trainer.num_val_batches):
            return
        if not (trainer.is_global_zero or hasattr(model, "unshard")):  # a sharded model needs every rank
            return
        with outer_weights(model), trainer.precision_plugin.forward_context():
            try:
                if hasattr(trainer.datamodule, "held_out_prompts"):
                    self.transcript = self._answer(model, trainer.datamodule)
                else:
                    self.latest = self._continue(model, trainer.datamodule)
            except Exception as error:  # a model that cannot generate can still be trained
                log.warning(f"No sample was generated: {type(error).__name__}: {error}")

    def _continue(self, model: Any, corpus: Any) -> tuple[str, str]:
        if self.prompt is None:
            self.prompt = _first_words(corpus)
        return self.prompt, "".join(generate(model, self.prompt, max_new_tokens=self.max_new_tokens, top_k=40, seed=0))

    def _answer(self, model: Any, corpus: Any) -> str:
        asked = [(Conversation([{"role": "user", "content": self.prompt}]), None)] if self.prompt else []
        conversations, references = zip(*asked, *corpus.held_out_prompts(), strict=True)
        answers = Assistant(model).answers(conversations, Sampling(self.max_new_tokens, temperature=0))
        blocks = []
        for conversation, answer, reference in zip(conversations, answers, references, strict=True):
            rows = {"Prompt": _shortened(conversation.messages[-1]), "Answer": answer}
            rows |= {"Reference": _shortened(reference)} if reference else {}
            blocks.append(
                "\n".join(f"{name:<10}{textwrap.indent(text, ' ' * 10).strip()}" for name, text in rows.items())
            )
        return "\n\n".join(blocks)

    def on_validation_epoch_end(self, trainer: L.Trainer, model: Any) -> None:
        sample = ("", self.transcript) if self.transcript else self.latest
        if sample and trainer.state.fn == "fit" and not trainer.sanity_checking:
            for logger in run_loggers(trainer):
                logger.log_sample(*sample, trainer.global_step, int(model.totals.tokens))

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self.latest = self.transcript = None

    def on_validation_end(self, trainer: L.Trainer, model: Any) -> None:
        if self.transcript and trainer.is_global_zero:
            tqdm.write(printable(f"\n{self.transcript}\n"))


def _shortened(message: dict[str, Any]) -> str:
    text = message_text(message)
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}..."


def _first_words(corpus: Any) -> str:
    texts = corpus.held_out_text(whole=False) if hasattr(corpus, "held_out_text") else ()
    start = next(iter(texts), "")[:200].lstrip()[:40]
    return start.rpartition(" ")[0] or start
