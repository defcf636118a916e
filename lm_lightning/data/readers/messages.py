"""Turn one message of a file, in any tool's spelling, into OpenAI's format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lm_lightning.data.readers.rows import Numeral, plain
from lm_lightning.tokenization.chat import Message, Unfit

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
SPEAKERS = ("role", "from")
CONTENTS = ("content", "value", "text", "parts", "refusal")
LEARN_IF_TRUE = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training", "trainable", "learn")
LEARN_IF_FALSE = ("masked", "ignore", "skip")

MARK = re.compile(r"(.*_)?(loss|train|training|mask|masked|weights?)(_.*)?")
_MEDIA = re.compile(r"(image|audio|video)s?|image_(url|path)s?")
_TRUE = {"true", "yes", "1", "1.0", "good", "correct", "up", "thumbs_up", "like", "accepted", "chosen"}
_FALSE = {"false", "no", "0", "0.0", "bad", "incorrect", "wrong", "down", "thumbs_down", "dislike", "rejected"}


class Fields:
    """The fields of a row, a message or a tool call. It records which of them are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {plain(name): value for name, value in values.items() if name}
        self.read: set[str] = set()

    def find(self, *names: str) -> str:
        """The first of the names that has a value, or else the first that is there, or else ""."""
        present = [name for name in names if name in self.values]
        filled = [name for name in present if self.values[name] is not None]
        return next(iter(filled + present), "")

    def take(self, *names: str) -> Any:
        """The value of the field that `find` gives, or None."""
        name = self.find(*names)
        if name:
            self.read.add(name)
        return self.values.get(name)

    @property
    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self.read}

    def require_no_media(self) -> None:
        for name, value in self.unread.items():
            if _MEDIA.fullmatch(name) and not is_empty(value):
                raise Unfit(f"{name} holds something other than text")


def read_message(turn: Fields) -> Message:
    speaker = plain(str(turn.take(*SPEAKERS)))
    expect(speaker in ROLES, "a message's role is not system, user, assistant or tool")
    turn.require_no_media()
    role, content = ROLES[speaker], turn.take(*CONTENTS)
    if speaker in ("function_call", "tool_call"):
        content, calls = "", content
    else:
        calls = turn.take("tool_calls") or turn.take("function_call", "tool_call")

    if role != "tool" and isinstance(content, list) and any(_is_untyped_part(part) for part in content):
        content = "".join(map(_part_text, content))
    message: Message = {"role": role, "content": as_text(content)}
    calls = parsed(calls, "a tool call")
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    thought = as_text(turn.take("reasoning_content", "reasoning", "thinking", "thought"))
    if thought:
        message["reasoning_content"] = thought
    if not _is_learnt(turn):
        message["weight"] = 0
    for name, value in turn.unread.items():
        if MARK.fullmatch(name) and not is_empty(value):
            raise Unfit(f"a message has the unknown mark {name:.40}, where weight 0 or 1 is understood")
    for name in ("name", "tool_call_id"):
        if turn.take(name) is not None:
            message[name] = as_text(turn.take(name))
    if not turn.find(*CONTENTS) and not calls:
        expect(all(map(is_empty, turn.unread.values())), "a message has no field called content")
    return message


def _is_learnt(fields: Fields) -> bool:
    """False if a mark such as `weight: 0` or `masked: true` says that the answer is not to be learnt."""
    verdicts = []
    for name in (*LEARN_IF_TRUE, *LEARN_IF_FALSE):
        if name in fields.unread and not is_empty(fields.take(name)):
            verdict = truth(fields.take(name))
            expect(verdict is not None, f"{name} is neither 0 nor 1")
            verdicts.append(verdict == (name in LEARN_IF_TRUE))
    return all(verdicts)


def is_message(value: Any) -> bool:
    """Tell a message from a structured answer, such as `{"from": "Oslo", "text": "..."}`."""
    if not isinstance(value, Mapping):
        return False
    return plain(str(Fields(value).take(*SPEAKERS))) in ROLES


def _call(value: Any) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's format has them as a string of JSON."""
    expect(isinstance(value, Mapping), "a tool call is not an object")
    call = Fields(value)
    if isinstance(call.values.get("function"), Mapping):
        call = Fields({**value, **call.values["function"], "function": None})
    name, identifier = call.take("name"), call.take("id", "call_id", "tool_call_id")
    expect(name, "a tool call has no name")
    arguments = parsed(call.take("arguments", "parameters", "args", "input"), "a tool call's list of arguments")
    for field, extra in call.unread.items():
        is_understood = field in ("type", "index") or is_empty(extra)
        expect(is_understood, f"a tool call has the unknown field {field:.40}")
    named = {"id": as_text(identifier)} if identifier else {}
    return named | {"type": "function", "function": {"name": name, "arguments": with_numbers(arguments) or {}}}


def as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is pandas' empty cell
        return ""
    if isinstance(value, list) and value and all(map(_is_part, value)):
        return "".join(map(_part_text, value))
    if isinstance(value, list | Mapping | bool):  # a structured answer
        return json.dumps(with_numbers(value), ensure_ascii=False)
    return value.decode() if isinstance(value, bytes) else str(value)


def _is_part(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    words = ("text", "image", "audio", "video", "file", "tool_", "thinking", "reasoning")
    return any(word in str(value.get("type")) for word in words)


def _is_untyped_part(value: Any) -> bool:
    return isinstance(value, Mapping) and list(value) == ["text"]


def _part_text(value: Any) -> str:
    expect(isinstance(value, Mapping), "a message has a part with no text")
    part = Fields(value)
    is_text = part.take("type") in (None, "text", "input_text", "output_text")
    expect(is_text, "a message has a part that is not text, such as an image")
    expect(part.find(*CONTENTS), "a message has a part with no text")
    expect(_is_learnt(part), "only a part of a message is marked as not to be learnt")
    return as_text(part.take(*CONTENTS))


def truth(value: Any) -> bool | None:
    """The meaning of a flag as JSON or a spreadsheet spells it. None for any other value."""
    word = re.sub("[ -]", "_", plain(str(value)))
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    return None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")  # a table keeps a nested value as a string of JSON
    return value is None or value != value or value in ([], {})


def parsed(value: Any, what: str) -> Any:
    """A nested value, which a table keeps as a string of JSON. None for an empty one."""
    if is_empty(value):
        return None
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise Unfit(f"{what} is not valid JSON") from None


def with_numbers(value: Any) -> Any:
    """Plain JSON values. The readers keep numbers as text, which a template would put in quotes."""
    if isinstance(value, Mapping):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, Numeral):
        return json.loads(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Unfit(problem)
