"""Read conversations from the rows of a file: OpenAI's messages, ShareGPT, Alpaca, or a prompt and its response."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_lightning.data.readers.base import ReadOptions
from lm_lightning.data.readers.files import read_rows
from lm_lightning.data.readers.formats import COLUMNAR, format_of
from lm_lightning.data.readers.rows import Numeral, plain
from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.chat import Conversation, Message, Unfit

DIALOGUES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input")
RESPONSES = ("output", "completion", "response", "answer", "solution")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}

Columns = tuple[str | None, str | None]
"""The prompt's column and the response's. None is found by name."""


@dataclass
class ColumnUse:
    """The columns that were read, and those that were not. A message's field is named as `messages.FIELD`."""

    read: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)

    def describe(self) -> str:
        """One line for the run's header."""
        line = f"columns read: {', '.join(sorted(self.read))}"
        if ignored := sorted(self.ignored - self.read):
            line += f"; not read: {', '.join(ignored)}"
        return line


def read_conversations(
    path: Path,
    name: str,
    columns: Columns,
    encoding: str | None,
    *,
    needs_response: bool = True,
    use: ColumnUse | None = None,
) -> Iterator[Conversation | Unfit]:
    """Yield each row's conversation, or the reason why it has none. `name` is the file's name in errors."""
    # The names help the reader to find the header of a table, and the records of a JSON object.
    options = ReadOptions(encoding, rules=2, template="".join(f"{{{each}}}" for each in columns if each) or None)
    has_nulls, has_columns = format_of(path) in COLUMNAR, False
    for number, row in enumerate(read_rows(path, options), 1):
        try:
            row = {plain(key): _without_nulls(value) if has_nulls else value for key, value in row.items() if key}
            if use is not None:
                known = {*DIALOGUES, *PROMPTS, *RESPONSES, "system", "tools", "history", "context"}
                known |= {plain(each) for each in columns if each}
                use.read |= row.keys() & known
                use.ignored |= row.keys() - known
            yield _conversation(row, columns, needs_response)
        except _NoColumns as error:
            flags = "--data.prompt_column and --data.response_column" if needs_response else "--prompt_column"
            require(has_columns, f"{name} has {error}. Its columns are {', '.join(row):.300}: choose with {flags}")
            yield Unfit(str(error))
        except Unfit as reason:
            yield reason
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name}, record {number}: {error}. Fix that record, or remove it") from None
        has_columns = True


class _NoColumns(Exception):
    pass


def _conversation(row: dict[str, Any], columns: Columns, needs_response: bool) -> Conversation:
    dialogue = None if any(columns) else _first(row, DIALOGUES)
    if dialogue:
        turns = _parsed(row[dialogue], dialogue) or []
        _expect(isinstance(turns, list), f"{dialogue} is not a list of messages")
        messages = list(map(_message, turns))
    else:
        messages = _exchange(row, columns, needs_response)
    if not any(message["content"].strip() for message in messages if message["role"] != "assistant"):
        raise Unfit("no prompt")
    system = _text(row.get(_first(row, ("system", "system_prompt"))))
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(row.get(_first(row, ("tools", "functions"))), "tools") or []
    _expect(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools), "tools is not a list of objects")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in _with_numbers(tools)]
    return Conversation(messages, tools or None)


def _exchange(row: dict[str, Any], columns: Columns, needs_response: bool) -> list[Message]:
    """A prompt and its response, each of which is a text or a list of messages, after any `history`."""
    prompt = _first(row, (plain(columns[0]),) if columns[0] else PROMPTS)
    response = _first(row, (plain(columns[1]),) if columns[1] else RESPONSES)
    for found, named, is_needed in zip((prompt, response), columns, (True, needs_response), strict=True):
        if not found and (named or is_needed):
            raise _NoColumns(f"no column {named}" if named else "no messages, and no prompt with its response")

    def messages(role: str, value: Any) -> list[Message]:
        is_turns = isinstance(value, list) and value and isinstance(value[0], Mapping) and "type" not in value[0]
        return list(map(_message, value)) if is_turns else [{"role": role, "content": _text(value)}]

    history = [] if any(columns) else _parsed(row.get("history"), "history") or []
    _expect(isinstance(history, list), "history is not a list of [prompt, response] pairs")
    turns = []
    for pair in history:
        _expect(isinstance(pair, list) and len(pair) == 2, "history is not a list of [prompt, response] pairs")
        turns += messages("user", pair[0]) + messages("assistant", pair[1])
    turns += messages("user", row[prompt])
    extra = "" if columns[0] or prompt == "input" else _text(row.get(_first(row, ("input", "context"))))
    if extra.strip():
        turns[-1]["content"] += f"\n\n{extra}"
    return turns + (messages("assistant", row[response]) if response else [])


def _message(turn: Any) -> Message:
    _expect(isinstance(turn, Mapping), "a message is not an object with a role and a content")
    turn = {plain(key): value for key, value in turn.items() if value is not None}
    speaker = plain(str(turn.get("role", turn.get("from"))))
    _expect(speaker in ROLES, f"a message has the role {speaker!r:.40}, not system, user, assistant or tool")
    content = turn.get(_first(turn, ("content", "value", "text")))
    calls = content if speaker == "function_call" else turn.get("tool_calls") or turn.get("function_call")
    is_data = ROLES[speaker] == "tool" and isinstance(content, list) and not _are_parts(content)
    text = json.dumps(_with_numbers(content), ensure_ascii=False) if is_data else _text(content)
    message: Message = {"role": ROLES[speaker], "content": "" if speaker == "function_call" else text}
    if calls := _parsed(calls, "a tool call"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if thought := _text(turn.get(_first(turn, ("reasoning_content", "reasoning", "thinking")))):
        message["reasoning_content"] = thought
    if "weight" in turn:
        _expect(_with_numbers(turn["weight"]) in (0, 1), "a message's weight is neither 0 nor 1")
        message["weight"] = _with_numbers(turn["weight"])
    return message | {key: _text(turn[key]) for key in ("name", "tool_call_id") if key in turn}


def _call(call: Any) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's format has them as a string of JSON."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and function.get("name")):
        raise ValueError("a tool call has no name")
    arguments = _with_numbers(_parsed(function.get("arguments"), "a tool call's arguments")) or {}
    named = {"id": _text(call["id"])} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any) -> str:
    if value is None or value != value:  # NaN is pandas' empty cell
        return ""
    if isinstance(value, list) and _are_parts(value):
        if any(part["type"] not in ("text", "input_text", "output_text") for part in value):
            raise Unfit("a message has a part that is not text, such as an image")
        return "".join(_text(part.get("text")) for part in value)
    if isinstance(value, list | Mapping | bool):  # a structured answer
        return json.dumps(_with_numbers(value), ensure_ascii=False)
    return value.decode() if isinstance(value, bytes) else str(value)


def _are_parts(values: list[Any]) -> bool:
    kinds = [str(value.get("type")) if isinstance(value, Mapping) else "" for value in values]
    words = ("text", "image", "audio", "video", "file", "tool_", "thinking")
    return bool(kinds) and all(any(word in kind for word in words) for kind in kinds)


def _parsed(value: Any, what: str) -> Any:
    """A table keeps a nested value as a string of JSON."""
    if not isinstance(value, str):
        return None if value != value else value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON ({error.msg})") from None


def _with_numbers(value: Any) -> Any:
    """Plain JSON values. The readers keep numbers as text, which a template would put in quotes."""
    if isinstance(value, Mapping):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, Numeral):
        return json.loads(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the fields that any object in its column has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> str:
    """The first of the names that the row has, or "", which no row has."""
    return next((name for name in names if name in row), "")


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
