"""Answer conversations with a model's chat template."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby

from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.generation import Completion, Sampling, complete, draw_tokens
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Message, Unfit, message_text
from lm_lightning.tokenization.chat.answers import write_answer
from lm_lightning.tokenization.chat.writer import ANSWER, THINKER, USER

log = logging.getLogger(__name__)


class Assistant:
    """A model that answers. It gives its template to the tokenizer, so that decoding stops at the end of a turn."""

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
        row, window = Completion(self.prompt(conversation), sampling), context_window(self.model)
        if window and len(row.prompt) > window:
            log.warning(f"The conversation has {len(row.prompt):,} tokens. The model reads only the last {window:,}.")
        yield from self.pieces(draw_tokens(self.model, [row]), row.prompt)
        if not row.has_stopped:
            log.warning(f"\nThe answer was cut off at --max_new_tokens {sampling.max_new_tokens}.")

    def answers(self, conversations: Sequence[Conversation], sampling: Sampling) -> list[str]:
        """Each conversation's next turn, decoded together."""
        rows = [Completion(self.prompt(each), sampling) for each in conversations]
        complete(self.model, rows, len(rows), quiet=True)
        return ["".join(self.pieces(row.tokens, row.prompt)) for row in rows]

    def pieces(self, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """Decode an answer, without what the template puts around every plain one, such as an empty thinking block."""
        lead, tail = self._frame
        held, has_started = "", False  # text is held back while it may still turn out to be the lead or the tail
        for piece in self._decode(tokens, prompt):
            held += piece
            if not has_started and held != lead and lead.startswith(held):
                continue
            if not has_started:  # many tokenizers put a space before the first word
                held, has_started = held.removeprefix(lead).removeprefix(" "), True
            if not tail.startswith(held):
                yield held
                held = ""
        if held != tail:
            yield held

    def message(self, text: str) -> Message:
        """A generated text as a turn that can go into the next prompt."""
        thought, content = self._thought_and_content(text)
        message = {"role": "assistant", "content": self.template.without_reserved(content)}
        if thought:
            message["reasoning_content"] = self.template.without_reserved(thought)
        return message

    def is_match(self, text: str, asked: Conversation, reference: Message) -> bool:
        """Whether a generated text is the reference, as the model would be taught to write it. Reasoning is ignored."""
        try:
            wanted = self._written(reference, asked)
        except Unfit:
            wanted = message_text(reference)
        lead, tail = self._frame
        wanted = wanted.removeprefix(lead).removesuffix(tail)
        return self._thought_and_content(text)[1].strip() == self._thought_and_content(wanted)[1].strip()

    def _decode(self, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """Special tokens have no bytes, so they are shown by name."""
        for is_special, run in groupby(tokens, self.template.specials.__contains__):
            if is_special:
                yield from map(self.template.specials.__getitem__, run)
            else:
                yield from self.tokenizer.decode_stream(run, after=prompt)

    def _written(self, answer: Message, asked: Conversation | None = None) -> str:
        """The text that fine-tuning would teach for this answer."""
        asked = asked or Conversation([USER])
        writer = self.template.writer_for(asked)
        whole = writer.adapt(asked.followed_by(answer))[0]
        return write_answer(self.template, writer, whole.before(-1), whole.messages[-1]).answer

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template writes before and after the text of a plain answer."""
        lead, _, tail = self._written(ANSWER).partition("Xanswer")
        return lead, tail

    @cached_property
    def _thought_frame(self) -> tuple[str, str]:
        """What the template writes before and after an answer's reasoning."""
        opening, _, rest = self._written(THINKER).partition("Xthought")
        return opening.strip(), rest.partition("Xanswer")[0].strip()

    def _thought_and_content(self, text: str) -> tuple[str, str]:
        opening, closing = self._thought_frame
        if not closing or closing not in text:
            return "", text
        thought, _, content = text.partition(closing)
        return thought.strip().removeprefix(opening).strip(), content.lstrip()
