"""Chat templates: from a conversation to ids, and which of those ids are the assistant's.

A turn is located by rendering the conversation up to it, so a template needs no `{% generation %}` markers.
"""

import json
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.base import END_OF_TEXT, Tokenizer, utf8
from lm_lightning.tokenization.huggingface import HuggingFaceTokenizer

Message = dict[str, Any]
"""In OpenAI's format: `role` and `content`, and perhaps `tool_calls`. A `weight` of 0 leaves an answer unscored."""

DEFAULT_TEMPLATE = r"""
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' + message.content }}
    {{- eos_token + '\n' if message.role == 'assistant' else '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}"""
"""For a model that has no template. It needs no token that the model does not know."""

# Probe conversations. Each marked part has a word that shows whether, and where, a template writes it.
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Xanswer"}
_FUNCTION = {"name": "f", "description": "Xtools", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": "Xcall"}}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Xresult", "tool_call_id": "call00001", "name": "f"}


class Unfit(UserError):
    """A conversation that cannot be used. The message is a reason that a corpus can count."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])


def message_text(message: Message) -> str:
    """A message as one would read it, with any tool calls as JSON."""
    calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


class ChatTemplate:
    """A tokenizer's chat template: the one that it was fine-tuned with, else its own, else a simple default.

    Args:
        tokenizer: The model's tokenizer.
        today: The date for a template that writes one, so that a resumed run gets the same tokens.
    """

    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        self.tokenizer, self.today = tokenizer, today or date.today()
        has_files = tokenizer.archive or isinstance(tokenizer, HuggingFaceTokenizer)
        self.library = library = tokenizer.as_transformers if has_files else None
        self.own = library.get_chat_template() if library is not None and library.chat_template else None
        self.specials: dict[int, str] = {} if tokenizer.eos_id is None else {tokenizer.eos_id: END_OF_TEXT}
        self._variables = {"eos_token": END_OF_TEXT, "bos_token": ""}
        if library is not None:
            self.specials = {i: token.content for i, token in library.added_tokens_decoder.items() if token.special}
            self._variables = library.special_tokens_map
        self.default = ("{{- bos_token }}" if tokenizer.bos_id is not None else "") + DEFAULT_TEMPLATE
        self.source: str = tokenizer.chat_template or self.own or self.default
        self.rewritten: Counter[str] = Counter()  # the conversations that had each kind of part written as text

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids that ask for the assistant's next turn."""
        return self._encode([self._render(self._writable(conversation), ask=True)])[0]

    def encode(self, conversation: Conversation) -> tuple[list[int], list[range]]:
        """The conversation's ids, and for each answer its positions: after the generation prompt, through its end."""
        ends, conversation = self._end_ids, self._writable(conversation)
        messages = conversation.messages
        turns = [n for n, each in enumerate(messages) if n and each["role"] == "assistant" and each.get("weight") != 0]
        text = self._render(conversation)
        prompts = [self._render(conversation.before(turn), ask=True) for turn in turns]
        through = [self._render(conversation.before(turn + 1)) for turn in turns]
        if not all(map(text.startswith, prompts)):
            self._refuse("the text that it writes before an answer is not its generation prompt")
        ids, *others = self._encode([text, *prompts, *through])
        spans = []
        for prompt, whole in zip(others, others[len(turns) :], strict=False):
            start, shared = _common_length(ids, prompt), _common_length(ids, whole)
            found = [at for at in range(start, min(len(ids), len(whole))) if ids[at] in ends]
            if not (start and found):
                self._refuse("an answer does not end in an end-of-turn token")
            # A turn may hold several end tokens. An earlier turn may also be written shorter than it was when last.
            spans.append(range(start, max((at for at in found if at < shared), default=found[0]) + 1))
        if any(one.stop > other.start for one, other in pairwise(spans)):
            self._refuse("two answers overlap")
        return ids, spans

    def text(self, ids: list[int]) -> str:
        """Decode ids, with special tokens by their names."""
        pieces = (
            self.specials[each].encode() if each in self.specials else self.tokenizer.token_bytes(each) for each in ids
        )
        return b"".join(pieces).decode(errors="replace")

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end the assistant's last turn: an answer, or a tool call."""
        stops = self._specials_after("Xanswer", _USER, _ANSWER)[:1]
        return list(dict.fromkeys(stops + self._specials_after("Xcall", _USER, _CALLER)[-1:]))

    @cached_property
    def marker_ids(self) -> list[int]:
        """The special tokens that the template writes around plain messages."""
        return sorted({*self._specials_after("", _USER, _ANSWER, _USER, _ANSWER), *self.stop_ids})

    def check(self) -> None:
        """Refuse a template in which the answers cannot be located."""
        try:
            ids, spans = self.encode(Conversation([_USER, _ANSWER, _USER, _ANSWER]))
        except Unfit as error:
            raise UserError(f"The chat template cannot write a plain conversation ({error}): {_REMEDY}") from None
        for span in spans:
            scored = self.tokenizer.decode(ids[span.start : span.stop]).lower()
            if "xanswer" not in scored or "hello" in scored:
                self._refuse("an answer is not between the generation prompt and an end-of-turn token")

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(f"The assistant's turns cannot be located in this chat template, because {reason}: {_REMEDY}")

    @cached_property
    def _end_ids(self) -> set[int]:
        if not self.stop_ids:
            self._refuse("it ends an answer with no special token of this tokenizer")
        return {*self.stop_ids, *self._specials_after("Xanswer", _USER, _ANSWER, _USER)[:1]}

    def _specials_after(self, word: str, *messages: Message) -> list[int]:
        text = self._try(*messages)
        ids = self._encode([text[text.find(word) :]])[0] if word in text else []
        return [token for token in ids if token in self.specials]

    def _try(self, *messages: Message, tools: list[Any] | None = None) -> str:
        try:
            return self._render(Conversation(list(messages), tools))
        except Unfit:
            return ""

    @cached_property
    def _drops(self) -> set[str]:
        """The parts of a conversation that the template leaves out or refuses."""
        tools = [{"type": "function", "function": _FUNCTION}]
        written = {
            "system": "Xsystem" in self._try({"role": "system", "content": "Xsystem"}, _USER),
            "tools": "Xtools" in self._try(_USER, tools=tools),
            "tool calls": "Xcall" in self._try(_USER, _CALLER),
            "reasoning": "Xthought" in self._try(_USER, _ANSWER | {"reasoning_content": "Xthought"}),
        }
        caller = _CALLER if written["tool calls"] else _ANSWER
        written["tool results"] = "Xresult" in self._try(_USER, caller, _RESULT)
        return {part for part, is_written in written.items() if not is_written}

    def _writable(self, conversation: Conversation) -> Conversation:
        """Write as text whatever the template would drop, in the tags that Qwen and Hermes use."""
        messages, tools, parts = [dict(each) for each in conversation.messages], conversation.tools, set()
        for message in messages:
            self._require_plain_text(message)
            content = [message["content"]]
            if "reasoning" in self._drops and (thought := message.pop("reasoning_content", None)):
                content.insert(0, f"<think>\n{thought}\n</think>")
                parts.add("reasoning")
            if "tool calls" in self._drops and (calls := message.pop("tool_calls", None)):
                content += [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
                parts.add("tool calls")
            if "tool results" in self._drops and message["role"] == "tool":
                message["role"], content = "user", ["<tool_response>", *content, "</tool_response>"]
                parts.add("tool results")
            message["content"] = "\n".join(filter(None, content))
        if "tools" in self._drops and tools:
            listed = "\n".join(["You can call these tools:", "<tools>", *map(_json, tools), "</tools>"])
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages, tools = [{"role": "system", "content": "\n\n".join([*system, listed])}, *messages], None
            parts.add("tools")
        if "system" in self._drops and [each["role"] for each in messages[:2]] == ["system", "user"]:
            messages[:2] = [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
            parts.add("system messages")
        if "system" in self._drops and any(each["role"] == "system" for each in messages):
            raise Unfit("the chat template has no system role")
        self.rewritten.update(parts)
        return Conversation(messages, tools)

    def _require_plain_text(self, message: Message) -> None:
        """A marker inside a message would be read as the start or the end of a turn."""
        text = _json(message)
        utf8(text)
        for token in self.stop_ids if message["role"] == "assistant" else self.marker_ids:
            if self.specials[token] in text:
                raise Unfit(f"a message holds the template's own token {self.specials[token]}")

    def _render(self, conversation: Conversation, ask: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        options: dict[str, Any] = self._variables | {"strftime_now": self.today.strftime, "add_generation_prompt": ask}
        tools: Any = conversation.tools
        try:  # in Jinja's sandbox, as `apply_chat_template` does
            return render_jinja_template([conversation.messages], tools, chat_template=self.source, **options)[0][0]
        except Exception as error:  # a template can fail in any way
            raise Unfit(f"the chat template refuses it: {' '.join(str(error).split())[:150]}") from error

    def _encode(self, texts: list[str]) -> list[list[int]]:
        """Encode rendered text, in which the name of a special token is that token."""
        if self.library is not None:
            encoded = self.library(texts, add_special_tokens=False, verbose=False).input_ids
            return [self.tokenizer._checked(ids).tolist() for ids in encoded]
        end: Any = self.tokenizer.eos_id
        require(end is not None, f"{self.tokenizer.name} has no end-of-text token to end a turn with")
        pieces = [self.tokenizer.encode_batch(text.split(END_OF_TEXT)) for text in texts]
        return [[token for ids in each for token in (*ids.tolist(), end)][:-1] for each in pieces]


_REMEDY = "give another one with --data.chat_template FILE, or --data.chat_template default"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _common_length(one: list[int], other: list[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
