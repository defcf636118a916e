"""Generate a sample of text after each validation."""

import logging
from typing import Any

import lightning as L
from tqdm import tqdm

from lm_lightning.data import Corpus
from lm_lightning.errors import printable
from lm_lightning.inference.chat import Assistant
from lm_lightning.inference.generation import Sampling, generate
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization.chat import Conversation, message_text
from lm_lightning.training.callbacks.loop_state import corpus_of
from lm_lightning.training.console import labelled
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.replay import outside_a_step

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
        self, trainer: L.Trainer, model: LanguageModel, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        """Sample after the last batch, while a callback such as `WeightAveraging` still has its weights in place."""
        if trainer.sanity_checking or batch_idx + 1 != sum(trainer.num_val_batches):
            return
        if not (trainer.is_global_zero or model.is_sharded):  # a sharded model needs every rank
            return
        try:
            with outside_a_step(model):
                self._sample(model, corpus_of(trainer))
        except Exception as error:  # a model that cannot generate can still be trained
            log.warning(f"No sample was generated: {type(error).__name__}: {error}")

    def _sample(self, model: LanguageModel, corpus: Corpus | None) -> None:
        examples = corpus.text.held_out_prompts() if corpus else []
        if examples:
            self.transcript = self._answer(model, examples)
            return
        if self.prompt is None:
            self.prompt = _first_words(corpus) if corpus else ""
        pieces = generate(model, self.prompt, max_new_tokens=self.max_new_tokens, top_k=40, seed=0)
        self.latest = self.prompt, "".join(pieces)

    def _answer(self, model: LanguageModel, examples: list[tuple[Conversation, Any]]) -> str:
        if self.prompt:
            examples = [(Conversation([{"role": "user", "content": self.prompt}]), None), *examples]
        conversations = [conversation for conversation, _ in examples]
        answers = Assistant(model).answers(conversations, Sampling(self.max_new_tokens, temperature=0))
        blocks = []
        for (conversation, reference), answer in zip(examples, answers, strict=True):
            rows = {"Prompt": _shortened(conversation.messages[-1]), "Answer": answer}
            if reference:
                rows["Reference"] = _shortened(reference)
            blocks.append(labelled(rows))
        return "\n\n".join(blocks)

    def on_validation_epoch_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        sample = ("", self.transcript) if self.transcript else self.latest
        if sample and trainer.state.fn == "fit" and not trainer.sanity_checking:
            for logger in run_loggers(trainer):
                logger.log_sample(*sample, trainer.global_step, int(model.totals.tokens))

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self.latest = self.transcript = None

    def on_validation_end(self, trainer: L.Trainer, model: LanguageModel) -> None:
        if self.transcript and trainer.is_global_zero:
            tqdm.write(printable(f"\n{self.transcript}\n"))


def _shortened(message: dict[str, Any]) -> str:
    text = message_text(message)
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}..."


def _first_words(corpus: Corpus) -> str:
    start = next(iter(corpus.held_out_text(whole=False)), "")[:200].lstrip()[:40]
    return start.rpartition(" ")[0] or start
