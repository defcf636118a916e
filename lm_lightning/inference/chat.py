"""Answer conversations with a model's chat template."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.generation import Sampling, batch_tokens, stream_tokens
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, message_text

__all__ = ["Assistant", "message_text"]

log = logging.getLogger(__name__)


class Assistant:
    """A model that answers. Its tokenizer keeps the template from here on, so decoding stops at the end of a turn."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.tokenizer = model, tokenizer_of(model)
        self.template = ChatTemplate(self.tokenizer)
        if not (self.tokenizer.chat_template or self.template.own):
            log.warning("This model has no chat template, so it gets a default one. Fine-tune it to make it answer.")
        self.tokenizer.chat_template = self.template.source

    def prompt(self, conversation: Conversation) -> list[int]:
        return self.template.prompt(conversation)

    def stream(self, conversation: Conversation, sampling: Sampling) -> Iterator[str]:
        """Yield the next turn's text, as it is decoded."""
        ids, count = self.prompt(conversation), 0
        if len(ids) > (window := context_window(self.model) or len(ids)):
            log.warning(f"The conversation has {len(ids):,} tokens, and the model reads only the last {window:,}.")

        def counted() -> Iterator[int]:
            nonlocal count
            for token in stream_tokens(self.model, ids, sampling):
                count += 1
                yield token

        yield from self.pieces(counted(), ids)
        if count == sampling.max_new_tokens:
            log.warning(f"\nThe answer was cut off at --max_new_tokens {count}.")

    def answers(self, conversations: Sequence[Conversation], sampling: Sampling) -> list[str]:
        """Each conversation's next turn, decoded together."""
        prompts = [self.prompt(each) for each in conversations]
        found = sorted(batch_tokens(self.model, prompts, sampling, len(prompts)))
        return ["".join(self.pieces(tokens, prompts[index])) for index, _, tokens in found]

    def pieces(self, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """Decode an answer, without the space that many templates and tokenizers put before its first word."""
        pieces = self.tokenizer.decode_stream(tokens, after=prompt)
        yield next(pieces, "").removeprefix(" ")
        yield from pieces
