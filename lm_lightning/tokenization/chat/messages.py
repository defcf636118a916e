"""Conversations, as the readers give them and as chat templates take them."""

import json
from dataclasses import dataclass, replace
from typing import Any

from lm_lightning.errors import UserError

Message = dict[str, Any]
"""In OpenAI's format: `role`, `content`, and perhaps `reasoning_content` and `tool_calls`.

A `weight` of 0 leaves an answer unscored.
"""


class Unfit(UserError):
    """A conversation that cannot be used. The message is a reason that a corpus can count."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])

    def followed_by(self, *messages: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, *messages])

    def scored_turns(self) -> list[int]:
        """The answers to learn. An empty answer is a missing one: scoring it would teach the model to say nothing."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn and message["role"] == "assistant" and message.get("weight") != 0 and message_text(message).strip()
        ]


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
