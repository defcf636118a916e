"""A tokenizer's chat template: its source, the ids of a prompt, and the tokens that end a turn."""

import re
from collections.abc import Iterable
from datetime import date
from functools import cached_property

from lm_lightning.errors import UserError
from lm_lightning.tokenization.base import END_OF_TEXT, Tokenizer, utf8
from lm_lightning.tokenization.chat.messages import Conversation, Unfit, as_json, thought_and_content
from lm_lightning.tokenization.chat.writer import ANSWER, THINKER, USER, Writer, tool_round
from lm_lightning.tokenization.huggingface import HuggingFaceTokenizer

DEFAULT_TEMPLATE = r"""
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' + message.content }}
    {{- eos_token + '\n' if message.role == 'assistant' else '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}"""
"""For a model that has no template. It needs no token that the model does not know."""

DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")


class ChatTemplate:
    """A tokenizer's chat template: the one that it was fine-tuned with, else its own, else a simple default.

    Args:
        tokenizer: The model's tokenizer.
        today: The date for a template that writes one, so that a resumed run gets the same tokens.
    """

    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        self.tokenizer = tokenizer
        self.own: str | None = None  # the template that came with the tokenizer
        self.specials: dict[int, str] = {} if tokenizer.eos_id is None else {tokenizer.eos_id: END_OF_TEXT}
        self.names = self.specials  # the text of every added token, special or not
        self._variables = {"eos_token": END_OF_TEXT, "bos_token": ""}
        if isinstance(tokenizer, HuggingFaceTokenizer):
            library = tokenizer.as_transformers
            added = library.added_tokens_decoder
            self.names = {token: each.content for token, each in added.items()}
            self.specials = {token: each.content for token, each in added.items() if each.special}
            self._variables = library.special_tokens_map
            if library.chat_template:
                self.own = _joined(library.get_chat_template(), library.get_chat_template(tools=[]))
        self.default = DEFAULT_TEMPLATE if tokenizer.bos_id is None else "{{- bos_token }}" + DEFAULT_TEMPLATE
        self.source: str = tokenizer.chat_template or self.own or self.default
        # transformers passes no function to a template, so the date goes into the source.
        self.dated_source = DATE_CALL.sub(lambda call: repr((today or date.today()).strftime(call[2])), self.source)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.dated_source, self._variables, has_tools=False)

    @cached_property
    def _tool_writer(self) -> Writer:
        return Writer(self.dated_source, self._variables, has_tools=True)

    def writer_for(self, conversation: Conversation) -> Writer:
        return self._tool_writer if conversation.tools else self.writer

    # Between text and ids

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids that ask for the assistant's next turn."""
        self.require_plain_text(conversation)
        writer = self.writer_for(conversation)
        return self.encode(writer.render(writer.adapt(conversation)[0], ask=True))

    def encode(self, text: str) -> list[int]:
        """Encode rendered text, in which the name of a special token is that token."""
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            ids = self.tokenizer.as_transformers.encode(text, add_special_tokens=False, verbose=False)
            return self.tokenizer.checked(ids).tolist()
        first, *others = self.tokenizer.encode_batch(text.split(END_OF_TEXT))
        return first.tolist() + [token for part in others for token in (self._end_of_text, *part.tolist())]

    def text(self, ids: Iterable[int]) -> str:
        """Decode ids, with special tokens by their names."""
        pieces = (
            self.specials[each].encode() if each in self.specials else self.tokenizer.token_bytes(each) for each in ids
        )
        return b"".join(pieces).decode(errors="replace")

    # The template's own tokens

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which generation stops. The first one ends a plain answer."""
        return list(dict.fromkeys([self.answer_stop, self.call_stop]))

    @cached_property
    def answer_stop(self) -> int:
        """The token that the template writes after an answer, else the next role's marker, else the end of text."""
        # A token that also ends the reasoning cannot end the answer.
        within = self._tokens_between("Xthought", "Xanswer", self.writer.probe(USER, THINKER))
        after = self._tokens_between("Xanswer", None, self.writer.probe(USER, ANSWER))
        next_role = self._tokens_between("Xanswer", "Xquestion", self.writer.probe(USER, ANSWER, USER))
        after.sort(key=lambda token: token not in self.specials)
        found = [token for token in after + next_role if token not in within]
        return found[0] if found else self._end_of_text

    @cached_property
    def call_stop(self) -> int:
        """The token that ends a turn with tool calls, after the last of them."""
        probe, (caller, result) = self._tool_writer.probe, tool_round()
        # A token that also stands between two calls cannot end the turn.
        within = self._tokens_between("Xcall", "Xcall", probe(USER, tool_round(calls=2)[0]))
        after = self._tokens_between("Xcall", None, probe(USER, caller))
        next_role = self._tokens_between("Xcall", "Xresult", probe(USER, caller, result))[len(after) :]
        found = [token for token in after[-1:] + next_role if token not in within]
        return found[0] if found and self.answer_stop not in after else self.answer_stop

    @cached_property
    def plain_ending(self) -> str:
        """The text after an answer, in a template that writes no stop token. Training replaces it with that token."""
        if self.answer_stop in self.written_ids:
            return ""
        return self.writer.probe(USER, ANSWER).partition("Xanswer")[2]

    @cached_property
    def marker_ids(self) -> list[int]:
        """The special tokens that the template writes around plain messages."""
        return sorted({*self.stop_ids, *(token for token in self.written_ids if token in self.specials)})

    @cached_property
    def written_ids(self) -> list[int]:
        """The special tokens and added tags that the template writes in a plain dialogue."""
        return self._tokens_between("", None, self.writer.probe(USER, ANSWER, USER, ANSWER))

    def _tokens_between(self, first: str, last: str | None, text: str) -> list[int]:
        """The special tokens and added tags between two words of a probe. With no `last`, up to its end."""
        if first not in text:
            return []
        text = text[text.index(first) + len(first) :]
        if last is not None:
            text = text[: max(text.find(last), 0)]
        return [each for each in self.encode(text) if each in self.specials or self.names.get(each, "").startswith("<")]

    @property
    def _end_of_text(self) -> int:
        if self.tokenizer.eos_id is None:
            raise UserError(f"{self.tokenizer.name} has no end-of-text token to end a turn with")
        return self.tokenizer.eos_id

    # Special tokens that a message spells

    @cached_property
    def reserved(self) -> list[str]:
        """The tokens that no message may spell: the template's own, and special ones that the user did not add."""
        own = {self.names[token] for token in (*self.written_ids, *self.stop_ids)} - {"<think>", "</think>"}
        added = {name for name in self.tokenizer.new_tokens if name not in self.source}
        return sorted(own | (set(self.specials.values()) - added))

    @cached_property
    def _reserved_in_json(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(as_json(name)[1:-1]) for name in self.reserved))

    def without_reserved(self, text: str) -> str:
        while found := [name for name in self.reserved if name in text]:
            text = text.replace(found[0], "")
        return text

    def require_plain_text(self, conversation: Conversation) -> None:
        """Refuse text that would be encoded as a special token, and so could end a turn or forge one."""
        fields = [each | {"content": thought_and_content(each)} for each in conversation.messages]
        for part, text in ("a message", as_json(fields)), ("a tool", as_json(conversation.tools)):
            utf8(text)
            if found := self._reserved_in_json.search(text):
                raise Unfit(f"{part} spells the special token {found[0]}")


def _joined(default: str, with_tools: str) -> str:
    """Join a model's `default` and `tool_use` templates into one, which chooses between them as transformers does."""
    if default == with_tools:
        return default
    # Jinja drops the newline that ends a source, and the one after a tag.
    default, with_tools = default.removesuffix("\n"), with_tools.removesuffix("\n")
    return "{% if tools is defined and tools is not none %}\n" + with_tools + "{%+ else %}\n" + default + "{%+ endif %}"
