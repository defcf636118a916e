"""Conversations, as the readers give them and as chat templates take them."""

import json
from dataclasses import dataclass
from typing import Any

from lm_lightning.errors import UserError

Message = dict[str, Any]
"""In OpenAI's format: `role`, `content`, and perhaps `reasoning_content` and `tool_calls`.

A `weight` of 0 leaves an answer unscored.
"""


class Unfit(UserError):
    """A conversation that cannot be used. A corpus counts such rows by this error's message."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def with_messages(self, messages: list[Message]) -> "Conversation":
        """Other messages, with the same tools."""
        return Conversation(messages, self.tools)

    def before(self, turn: int) -> "Conversation":
        return self.with_messages(self.messages[:turn])

    def followed_by(self, message: Message) -> "Conversation":
        return self.with_messages([*self.messages, message])

    def scored_turns(self) -> list[int]:
        """The indices of the answers to learn. An empty answer is left out: it would teach the model to say nothing."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn and message["role"] == "assistant" and message.get("weight") != 0 and message_text(message).strip()
        ]


@dataclass(frozen=True, kw_only=True)
class Pair(Conversation):
    """A conversation that ends in the chosen answer, and the same one with the rejected answer in its place."""

    rejected: Conversation


def message_text(message: Message) -> str:
    """A message as one would read it, with any tool calls as JSON."""
    calls = [as_json(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def thought_and_content(message: Message) -> tuple[str, str]:
    """An answer's reasoning, from its own field or from a `<think>` block, and the rest of its text."""
    thought, content = message.get("reasoning_content", ""), message["content"]
    if message["role"] == "assistant" and not thought and "</think>" in content:
        thought, _, content = content.partition("</think>")
        return thought.strip().removeprefix("<think>").strip(), content.lstrip()
    return thought, content


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
