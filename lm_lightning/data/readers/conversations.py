"""Read conversations from the rows of a file: OpenAI's messages, ShareGPT, Alpaca, or a prompt and its response.

The reader guesses any column that the user does not name. A wrong guess could change what a row means, so the reader
also looks at the columns that it did not read. It leaves out a row that would lose a part of its prompt or response,
and refuses a file in which most rows would.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lm_lightning.data.readers.base import TEMPLATE_FIELD, ReadOptions, template_columns, unescape
from lm_lightning.data.readers.files import open_file
from lm_lightning.data.readers.messages import (
    LEARN_IF_FALSE,
    LEARN_IF_TRUE,
    MARK,
    Fields,
    as_text,
    expect,
    is_empty,
    is_message,
    parsed,
    read_message,
    truth,
    with_numbers,
)
from lm_lightning.data.readers.rows import RowRule, plain
from lm_lightning.errors import UserError, first_few, printable, require
from lm_lightning.tokenization.chat import Conversation, Message, Unfit

DIALOGUES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input")
RESPONSES = ("output", "completion", "response", "answer", "solution")
EXTRAS = ("input", "context")  # these are appended to a prompt whose column is guessed
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
VERDICTS = ("kto_tag", "correct", "is_correct", "is_good", "desirable", "thumbs_up", "accepted", "approved")
RATINGS = ("label", "rating", "feedback", "reward")  # in these, a number or a "no" may be a class and not a verdict
SAMPLE_ROWS = 100

_OF_PROMPT = re.compile(r"(answer_)?(choice|option)s?(_?\w)?|[a-d]|(context|passage|document|article)s?|history")
_OF_RESPONSE = re.compile(r"(.*_)?(solution|reasoning|rationale|explanation|thinking|thoughts?|cot)")
_OF_PAIR = re.compile(r"((response|answer|completion)_)?(chosen|rejected)(_(response|answer|completion))?")
_PROSE = re.compile(r"(\S+\s+){5}\S|[^\x00-\x7f]{12}")  # six words, or a sentence in a script without spaces

Columns = tuple[str | None, str | None]
"""The prompt's column and the response's, each a name or a template such as `{a}\\n{b}`. With None, it is guessed."""


@dataclass
class ColumnUse:
    """The columns that were read, and those that were not. A message's field is named as `messages.FIELD`."""

    read: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)


def read_conversations(
    path: Path,
    name: str,
    columns: Columns,
    encoding: str | None,
    *,
    needs_response: bool = True,
    use: ColumnUse | None = None,
) -> Iterator[Conversation | Unfit]:
    """Yield one item for each record: its conversation, or the reason why it has none.

    `name` is the file's name in errors. The names of its columns are added to `use`.
    """
    expected = [each for column in columns if column for each in template_columns(column) or [column]]
    with open_file(str(path), ReadOptions(encoding)) as file:
        records = file.rows(expected or [*DIALOGUES, *PROMPTS, *RESPONSES])
        rows = (ReadRow(record, columns, needs_response) for record in records)
        sample = list(islice(rows, SAMPLE_ROWS))
        require(sample, f"{name} has no rows: fill it, or leave it out")
        prefix = "--data." if needs_response else "--"
        require_clear(sample, name, f"{prefix}prompt_column", f"{prefix}response_column")
        for row in chain(sample, rows):
            if use is not None:
                use.read |= row.fields.read
                use.ignored |= row.unread.keys()
            yield row.result


class ReadRow:
    """One record, read.

    Attributes:
        result: The conversation, or the reason why there is none.
        prompt, response: The columns that were chosen, or "".
        has_columns: False if the record lacks the columns for a prompt and a response.
        lost: The unread columns that are a part of the prompt or of the response, to judge by their names.
        doubtful: The lost columns, and other unread ones that might be such a part.
    """

    def __init__(self, record: Mapping[str, Any], columns: Columns, needs_response: bool) -> None:
        self.fields, self.columns, self.needs_response = Fields(record), columns, needs_response
        self.prompt = self.response = ""
        self.has_columns = True
        self.lost: list[str] = []
        self.doubtful: list[str] = []
        self._unread_in_messages: dict[str, Any] = {}
        self.result: Conversation | Unfit
        try:
            self.result = self._conversation()
        except Unfit as reason:
            self.result = reason.with_traceback(None)  # the traceback would keep the record in memory
        except (ValueError, RecursionError):
            self.result = Unfit("a value is nested too deeply, or is not UTF-8")

    @property
    def unread(self) -> dict[str, Any]:
        return self.fields.unread | self._unread_in_messages

    def _conversation(self) -> Conversation:
        messages, tools = self._messages(), self._tools()
        system = as_text(self.fields.values.get(self.fields.find(*SYSTEMS)))
        if not (system.strip() and messages and messages[0]["role"] == "system"):
            self.fields.take(*SYSTEMS)
            if system.strip():
                messages.insert(0, {"role": "system", "content": system})
        self._examine_unread(messages)
        expect(not self.lost, f"{first_few(self.lost)} would not be read")
        self.fields.require_no_media()
        if self.needs_response:
            self._require_good()
        return Conversation(messages, tools or None)

    def _messages(self) -> list[Message]:
        """The prompt and the response, each of which is a text or a list of messages."""
        named_prompt, named_response = self.columns
        self.prompt = named_prompt or self.fields.find(
            *(PROMPTS + DIALOGUES if named_response else DIALOGUES + PROMPTS)
        )
        prompt = self._column(self.prompt, "user")
        is_dialogue = plain(self.prompt) in DIALOGUES
        if prompt and not is_dialogue:
            prompt = self._history() + prompt
            for name in () if named_prompt else EXTRAS:
                if name in self.fields.unread and as_text(self.fields.take(name)).strip():
                    prompt[-1]["content"] += f"\n\n{as_text(self.fields.take(name))}"

        is_answered = any(message["role"] == "assistant" for message in prompt[-1:])
        self.response = named_response or ("" if is_dialogue and is_answered else self.fields.find(*RESPONSES))
        response = self._column(self.response, "assistant")
        is_whole = any(message["role"] == "user" for message in response[:2])
        has_response = self.response or is_dialogue or is_answered or not self.needs_response
        if not (self.prompt or is_whole) or not has_response:
            self._examine_unread(prompt)
            self.has_columns = False
            raise Unfit("no messages, and no prompt with its response")
        repeats_prompt = is_whole and all(message in response for message in prompt)
        messages = response if repeats_prompt else prompt + response
        expect(any(each["content"].strip() for each in messages if each["role"] != "assistant"), "no prompt")
        return messages

    def _column(self, column: str, role: str) -> list[Message]:
        if not column:
            return []
        if TEMPLATE_FIELD.search(column):
            for names in TEMPLATE_FIELD.findall(column):
                self._take(*names.split("|"), *(name.split(".")[0] for name in names.split("|")))
            text = RowRule((), unescape(column)).text(self.fields.values) or ""
            return [{"role": role, "content": text.strip()}]
        name, value = plain(column), self._take(column)
        if name in DIALOGUES and not (any(self.columns) and isinstance(value, str) and value[:1] != "["):
            turns = parsed(value, name) or []
            expect(isinstance(turns, list), f"{name} is not a list of messages")
            return self._turns(turns, name)
        return self._text_or_turns(value, name, role)

    def _take(self, *names: str) -> Any:
        found = self.fields.find(*map(plain, names))
        if not found:
            self.has_columns = False
            raise Unfit(f"no column {names[0]}")
        return self.fields.take(found)

    def _text_or_turns(self, value: Any, column: str, role: str) -> list[Message]:
        nested = value
        if isinstance(value, str) and value.startswith("[{") and role == "user":
            with suppress(Unfit):
                nested = parsed(value, column)
        turns = nested if isinstance(nested, list) else [nested]
        if any(map(is_message, turns)):
            return self._turns(turns, column)
        return [{"role": role, "content": as_text(value)}]

    def _turns(self, turns: list[Any], column: str) -> list[Message]:
        messages = []
        for turn in turns:
            expect(isinstance(turn, Mapping), "a message is not an object with a role and a content")
            fields = Fields(turn)
            messages.append(read_message(fields))
            for name, value in fields.unread.items():
                if not is_empty(value):
                    self._unread_in_messages[f"{column}.{name}"] = value
        return messages

    def _history(self) -> list[Message]:
        if not str(self.fields.values.get("history")).startswith("["):  # a text, such as a patient's history
            return []
        history, messages = parsed(self.fields.take("history"), "history") or [], []
        problem = "history is neither a list of messages nor a list of [prompt, response] pairs"
        if any(map(is_message, history)):
            return self._turns(history, "history")
        for pair in history:
            expect(isinstance(pair, list) and len(pair) == 2, problem)
            messages += self._text_or_turns(pair[0], "history", "user")
            messages += self._text_or_turns(pair[1], "history", "assistant")
        return messages

    def _tools(self) -> list[dict[str, Any]]:
        tools = with_numbers(parsed(self.fields.take("tools", "functions"), "tools")) or []
        are_objects = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        expect(are_objects, "tools is not a list of objects")
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def _require_good(self) -> None:
        for name, value in self.fields.unread.items():
            is_verdict = name in (*VERDICTS, *RATINGS, *LEARN_IF_TRUE, *LEARN_IF_FALSE)
            if is_verdict and truth(value) is not None and not _is_unclear_rating(name, value):
                expect(truth(self.fields.take(name)) != (name in LEARN_IF_FALSE), f"rated bad in {name}")

    def _examine_unread(self, messages: list[Message]) -> None:
        """Fill `lost` and `doubtful`. A prompt or response whose column the user named is never questioned."""
        is_dialogue = plain(self.prompt) in DIALOGUES and not self.response
        guessed_prompt = not self.columns[0]
        guessed_response = self.needs_response and not self.columns[1] and (guessed_prompt or not is_dialogue)
        is_answered = self.response or any(message["role"] == "assistant" for message in messages[-1:])
        for column, value in self.unread.items():
            name = re.sub("[ -]", "_", column.rpartition(".")[2])
            of_pair = _OF_PAIR.fullmatch(name)
            of_response = of_pair or _OF_RESPONSE.fullmatch(name)
            is_part = (guessed_prompt and _is_of_prompt(name)) or (guessed_response and of_response)
            is_part = is_part or (self.needs_response and not is_answered and of_pair)
            might_be = guessed_response and _is_unclear_rating(name, value)
            if not is_dialogue:
                might_be = might_be or (guessed_prompt and name in PROMPTS)
                might_be = might_be or (guessed_response and (name in RESPONSES or _is_prose(value)))
            if (is_part or might_be) and not is_empty(value) and not _repeats(name, value, messages):
                self.doubtful.append(column)
                if is_part:
                    self.lost.append(column)


def require_clear(sample: list[ReadRow], name: str, prompt_flag: str, response_flag: str) -> None:
    """Refuse a file whose first rows have no usable columns, or mostly have one that the guess would drop."""
    counts = Counter(column for row in sample for column in row.doubtful)
    unread = [column for column, count in counts.items() if 2 * count >= len(sample)]
    pair = sorted(column for column in unread if _OF_PAIR.fullmatch(column))
    if pair:
        good = next((column for column in pair if "chosen" in column), "NAME")
        raise UserError(
            f"{name} holds preference pairs ({first_few(pair)}), and a conversation has one answer.\n"
            f"Use configs/dpo.yaml to learn the preference, or name one answer, as in {response_flag} {good}"
        )
    if not any(row.has_columns for row in sample):
        names = first_few(dict.fromkeys(column for row in sample for column in row.fields.values), 20)
        raise UserError(
            f"{name} has {sample[0].result}. Its columns are {names}: choose with {prompt_flag} and {response_flag}"
        )
    if unread:
        row = next(row for row in sample if unread[0] in row.doubtful)
        problem = f"{name}: reading only {first_few(sorted(row.fields.read))} would ignore {first_few(unread)}."
        raise UserError(printable(f"{problem}\n{_remedies(row, unread, prompt_flag, response_flag)}"))


def _remedies(row: ReadRow, unread: list[str], prompt_flag: str, response_flag: str) -> str:
    """How to read the first of the unread columns, and the flags that confirm the guess."""
    extras = [column for column in EXTRAS if column in row.fields.read and column not in row.prompt]
    prompt = r"\n\n".join(map(_as_template, [row.prompt, *extras]))
    of_prompt = [column for column in unread if _is_of_prompt(column) or column in PROMPTS]
    flags = []
    if of_prompt or not row.response:
        flags.append(f"{prompt_flag} '{prompt if extras else row.prompt}'")
    if row.response:
        flags.append(f"{response_flag} '{row.response}'")

    first, field = unread[0], _as_template(unread[0])
    if _is_unclear_rating(first, row.unread[first]):
        remedy = f"If {first} rates the answers, make it true or false"
    elif not row.response:
        remedy = "Move that into the messages"
    elif first in of_prompt:
        remedy = f"To read {first}, pass {prompt_flag} '{prompt}\\n{field}'"
    else:
        remedy = f"To read {first}, name it, or pass {response_flag} '{field}\\n{_as_template(row.response)}'"
    return f"{remedy}. To go without it, pass {' '.join(flags)}"


def _as_template(column: str) -> str:
    return column if TEMPLATE_FIELD.search(column) else f"{{{column}}}"


def _is_of_prompt(name: str) -> bool:
    return bool(_OF_PROMPT.fullmatch(re.sub("[ -]", "_", name))) or name in SYSTEMS


def _is_unclear_rating(name: str, value: Any) -> bool:
    if name in RATINGS:
        return bool(re.fullmatch(r"[-+]?[\d.]+|yes|no", plain(str(value))))
    return bool(name in VERDICTS or MARK.fullmatch(name)) and truth(value) is None


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_prose, value))
    if isinstance(value, Mapping):
        return any(map(_is_prose, value.values()))
    return isinstance(value, str) and bool(_PROSE.match(value.strip()) or _PROSE.match(value.strip()[-12:]))


def _repeats(name: str, value: Any, messages: list[Message]) -> bool:
    """True if the messages already hold the value's text, or if the value holds theirs, as Alpaca's `text` does."""

    def squeezed(text: str) -> str:
        return "".join(text.casefold().split())

    if _OF_PAIR.fullmatch(name) or _is_unclear_rating(name, value):
        return False
    texts = [squeezed(each["content"] + each.get("reasoning_content", "")) for each in messages]
    if isinstance(value, list):  # choices belong in the prompt: it is not enough that the answer quotes them
        return all(_repeats(name, item, messages[:-1] or messages) for item in value)
    own = squeezed(str(value))
    if any(own in text for text in texts):
        return True
    paragraphs = (paragraph for each in messages for paragraph in each["content"].split("\n\n"))
    return name == "text" and all(squeezed(paragraph) in own for paragraph in paragraphs)
