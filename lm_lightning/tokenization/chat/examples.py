"""From a conversation to the sequences that teach its answers.

Each scored answer follows exactly the ids that ask for it, and ends in a token at which generation stops. Two answers
share a sequence if the earlier one and its prompt are a prefix of the later one's prompt.
"""

from dataclasses import dataclass
from itertools import pairwise

from lm_lightning.errors import UserError
from lm_lightning.tokenization.chat.answers import without_spaces, write_answer
from lm_lightning.tokenization.chat.messages import Conversation, Message, Pair, Unfit, as_json, thought_and_content
from lm_lightning.tokenization.chat.template import ChatTemplate
from lm_lightning.tokenization.chat.writer import ANSWER, USER
from lm_lightning.tokenization.huggingface import ANCHOR

LONG_DIALOGUE = 16
"""With more answers than this, rendering the whole prompt of each one would take too long."""
PIECE_CHARS = 50_000
"""A longer text is first measured in pieces of this size, in case it is far too long."""


class TooLong(Unfit):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"longer than {limit:,} tokens")
        self.tokens = tokens


@dataclass
class Example:
    text: str
    ids: list[int]
    spans: list[range]  # the positions of each scored answer


def encode(template: ChatTemplate, conversation: Conversation, limit: int) -> tuple[list[Example], set[str]]:
    """A conversation's sequences of at most `limit` tokens, and a note on each part that is not written as usual."""
    if isinstance(conversation, Pair):
        return _encode_pair(template, conversation, limit)
    if not conversation.scored_turns():
        raise Unfit("no answer to score")
    template.require_plain_text(conversation)
    encoder = _Encoder(template, conversation, limit)
    return encoder.examples(), encoder.notes


def _encode_pair(template: ChatTemplate, pair: Pair, limit: int) -> tuple[list[Example], set[str]]:
    """The chosen answer's sequence and the rejected one's. They will share a window, so the limit is on their sum."""
    examples, notes, length = [], set(), 0
    for conversation in pair.with_messages(pair.messages), pair.rejected:
        try:
            (example, *others), found = encode(template, conversation, limit)
        except TooLong as error:
            length += error.tokens
            continue
        if others:
            raise Unfit("the chat template cannot write the turns of an answer as one sequence")
        del example.ids[example.spans[-1].stop :]  # nothing that is scored depends on these
        examples.append(example)
        notes |= found
        length += len(example.ids)
    if length > limit:
        raise TooLong(length, limit)
    if examples[0].ids == examples[1].ids:
        raise Unfit("the two answers are the same")
    return examples, notes


def check_template(template: ChatTemplate) -> None:
    """Refuse a template that would leave out every conversation."""
    try:
        encode(template, Conversation([USER, ANSWER]), limit=PIECE_CHARS)
    except Unfit as error:
        raise UserError(
            f"The chat template cannot write a plain conversation ({error}): "
            "give another one with --data.chat_template FILE, or --data.chat_template default"
        ) from None


class _Encoder:
    def __init__(self, template: ChatTemplate, conversation: Conversation, limit: int) -> None:
        self.template, self.writer, self.limit = template, template.writer_for(conversation), limit
        self.conversation, parts = self.writer.adapt(conversation)
        self.notes = set(map(_written_as_text, parts))

    def examples(self) -> list[Example]:
        messages = self.conversation.messages
        *earlier, last = self.conversation.scored_turns()
        examples = [self._example(messages[:last], messages[last])]  # first, because it is usually the longest
        if last + 1 < len(messages):
            self._add_unanswered_messages(examples[0])

        if len(earlier) < LONG_DIALOGUE or not self._locate_by_steps(examples[0], set(earlier), last):
            for turn in reversed(earlier):
                example, later = self._example(messages[:turn], messages[turn]), examples[-1]
                end = example.spans[0].stop
                if end <= later.spans[0].start and later.ids[:end] == example.ids[:end]:
                    later.spans = example.spans + later.spans
                else:
                    examples.append(example)
        unscored = set(range(last)) - set(earlier)
        self._note_lost_text(examples, [messages[turn] for turn in unscored])
        return examples[::-1]

    def _example(self, context: list[Message], answer: Message) -> Example:
        written = write_answer(self.template, self.writer, self.conversation.with_messages(context), answer)
        if written.has_plain_thought:
            self.notes.add(_written_as_text("reasoning"))
        if without_spaces(thought_and_content(answer)[1]) not in without_spaces(written.answer):
            self.notes.add("The chat template drops the text beside a tool call")
        rest = written.answer + written.ending
        ids, prompt = self._ids(written.prompt + rest), self._ids(written.prompt)
        if ids[: len(prompt)] != prompt:  # a token spans the prompt's end, which cannot happen in generation
            ids = prompt + self._ids(ANCHOR + rest)[len(self._ids(ANCHOR)) :]
        stops = [at for at in range(len(prompt), len(ids)) if ids[at] in self.template.stop_ids]
        if not (prompt and stops):
            raise Unfit("the chat template writes no prompt or no end for an answer")
        if len(ids) > self.limit:
            raise TooLong(len(ids), self.limit)
        return Example(written.prompt + rest, ids, [range(len(prompt), stops[0] + 1)])

    def _ids(self, text: str) -> list[int]:
        """Encode a text. Stop early if it is far too long, because a tokenizer needs 300 times its size in memory."""
        count = 0
        for end in range(PIECE_CHARS, len(text), PIECE_CHARS):
            count += len(self.template.encode(text[end - PIECE_CHARS : end]))
            if count > 2 * self.limit:
                raise TooLong(count * len(text) // end, self.limit)
        return self.template.encode(text)

    def _add_unanswered_messages(self, example: Example) -> None:
        """Extend the last sequence to the whole conversation, if it is a prefix of that."""
        text, end = self.writer.render(self.conversation), example.spans[0].stop
        ids = self._ids(text)
        if ids[:end] != example.ids[:end]:
            self.notes.add("Messages after the last scored answer are not used")
        elif len(ids) > self.limit:
            raise TooLong(len(ids), self.limit)
        else:
            example.text, example.ids = text, ids

    def _locate_by_steps(self, whole: Example, scored: set[int], last: int) -> bool:
        """Find the earlier answers in the last one's sequence, in linear time. False if they are not all there.

        A step is the turns from one answer to the next. Each step is rendered after a single short question, in place
        of the whole dialogue before it. Its ids must equal the next ids of the sequence.
        """
        messages = self.conversation.messages
        turns = [turn for turn in range(1, last + 1) if messages[turn]["role"] == "assistant"]
        probe_length, position, spans = len(self._prompt([USER])), 0, []
        for previous, turn in pairwise([0, *turns]):
            context, skipped = messages[previous:turn], 0
            if previous:
                context, skipped = [USER, *context], probe_length
            if turn in scored:
                example = self._example(context, messages[turn])
                start, ids = example.spans[0].start, example.ids[: example.spans[0].stop]
            else:
                ids = self._prompt(context)
                start = len(ids)
            end = position + len(ids) - skipped
            if whole.ids[position:end] != ids[skipped:]:
                return False
            position += start - skipped
            if turn in scored:
                spans.append(range(position, end))
        if position != whole.spans[0].start:
            return False
        whole.spans = spans + whole.spans
        return True

    def _prompt(self, context: list[Message]) -> list[int]:
        return self._ids(self.writer.render(self.conversation.with_messages(context), ask=True))

    def _note_lost_text(self, examples: list[Example], context: list[Message]) -> None:
        texts = [without_spaces(example.text) for example in examples]
        for message in context:
            for kind, part in zip(("reasoning", "text"), thought_and_content(message), strict=True):
                forms = without_spaces(part), without_spaces(as_json(part)[1:-1])  # a tool's result may be quoted
                if not any(form in text for text in texts for form in forms):
                    role = message["role"]
                    self.notes.add(f"The chat template drops or changes the {kind} of an unscored {role} turn")


def _written_as_text(part: str) -> str:
    return f"The chat template has no place for {part}, so that part is written as plain text"
