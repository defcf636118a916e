"""Turn a row into text. The columns are chosen once per file, from its first rows or its schema."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lm_lightning.data.readers.base import TEMPLATE_FIELD, BadRecord, ReadOptions, Row, unescape
from lm_lightning.errors import UserError, first_few

Keys = tuple[str, ...]  # the path to a value: a column, then field names and list indices

NO_TEXT = "no text"

# The usual text columns, in order of precedence. A lone question or answer is the last resort.
_SHAPES = [
    *(("text",), ("code",), ("content",), ("sentence",)),
    *(("question", "answer"), ("problem", "solution"), ("instruction", "input", "output"), ("instruction", "output")),
    *(("prompt", "completion"), ("translation",), ("conversations",), ("messages",), ("question",), ("answer",)),
]
_REWRITES = "rollout_results"  # FinePhrase's rewrites. Its `text` column holds the original page.
KNOWN_COLUMNS = frozenset({_REWRITES, *(name for shape in _SHAPES for name in shape)})
_DIALOGUE = re.compile(
    r"(.*[_ ])?(question|query|prompt|instruction|answer|response|reply|output|completion|solution)s?"
)
_ADDRESS = re.compile(r"(.*[_ ])?(url|uri|link|href|path|id)s?")
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")  # 2,5 is a fraction, and 2,500 is ambiguous
_PREAMBLE = ("system", "system_prompt", "tools", "functions", "history")  # columns that come before a dialogue
_DEPTH = 8  # how many levels of nesting are searched for text


class Numeral(str):
    """A number as the file spells it, so that `007` and `1.50` are not reformatted."""


@dataclass(frozen=True)
class RowRule:
    """The values that make up a row's text. They fill `template`, or else are joined by newlines."""

    paths: tuple[Keys, ...]
    template: str | None = None

    @property
    def description(self) -> str:
        return " + ".join(".".join(keys) for keys in self.paths)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(keys[0] for keys in self.paths))

    def text(self, row: Row) -> str | None:
        """The row's text, or None if its values are all blank."""
        if self.template is None:
            return "\n".join(filter(None, (self._value(row, keys) for keys in self.paths))) or None
        parts = TEMPLATE_FIELD.split(self.template)  # literal text and fields, in turn
        parts[1::2] = values = [self._field(row, field) for field in parts[1::2]]
        return "".join(parts) if any(values) else None

    def _field(self, row: Row, field: str) -> str:
        """The first of the alternatives in `a|b` that has text."""
        paths = ((name,) if _key(row, name) else tuple(name.split(".")) for name in field.split("|"))
        return next(filter(None, (self._value(row, keys) for keys in paths)), "")

    def _value(self, row: Row, keys: Keys) -> str:
        text = _value_text(_follow(row, keys), keys[-1])
        return text if text and not text.isspace() else ""


class RowFilter:
    """Gives the text of each row of a file, and counts the rows that it leaves out.

    Args:
        sample: The file's first rows, or an example row made from its schema.
        options: The user's choice of columns, and the minimum score.
        where: The file's name, for errors.
        sizes: The bytes in each column, if `sample` is not real text.
    """

    def __init__(
        self, sample: Sequence[Row], options: ReadOptions, where: str, sizes: Mapping[str, int] | None = None
    ) -> None:
        self.rule = _choose_rule(sample, options, where)
        self.columns = self.rule.columns
        self.guessed = not options.named_columns and _REWRITES not in map(plain, self.columns)
        is_pair = self.guessed and len(self.rule.paths) > 1
        is_dialogue = is_pair or plain(self.rule.description) in ("messages", "conversations")
        self.has_preamble = options.template is None and is_dialogue
        if self.has_preamble:
            self.columns = _preamble_columns(_names(sample), self.rule) + self.columns
        if self.guessed:
            _require_main_text(sample, self.columns, sizes, where)
        self.min_score = options.min_score
        if self.min_score is not None:
            self.score_keys = _locate(sample, [options.score_column or ""], where, "score_column")[0]
            self.columns = list(dict.fromkeys([*self.columns, self.score_keys[0]]))

    def text(self, row: Row, dropped: Counter[str]) -> str | None:
        if self.min_score is not None:
            score = self._score(row)
            if not score >= self.min_score:
                dropped["no score" if math.isnan(score) else "score below the minimum"] += 1
                return None
        text = self.rule.text(row)
        if text is None:
            dropped[self._why_no_text(row)] += 1
            return None
        if self.has_preamble:
            values = (row[name] for name in _preamble_columns(row, self.rule))
            preamble = (_value_text(value, "") or _as_json(value) for value in values)
            text = "\n".join([*(each for each in preamble if each not in ("", "[]")), text])
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                surrogate = ascii(text[error.start])
                raise BadRecord(f"the text holds the lone surrogate {surrogate}, half of a character") from None
        return text

    def _why_no_text(self, row: Row) -> str:
        if self.guessed and not any(_key(row, column) for column in self.rule.columns):
            for name, value in row.items():
                if _prose_length(name, value):
                    return f"text in other columns (pass --data.template '{{{self.rule.columns[0]}|{name:.60}}}')"
        return NO_TEXT

    def _score(self, row: Row) -> float:
        value = _follow(row, self.score_keys)
        if value is None or (isinstance(value, str) and plain(value) in ("", "na", "n/a", "null")):
            return math.nan
        try:
            return float(_DECIMAL_COMMA.sub(".", value) if isinstance(value, str) else value)
        except (TypeError, ValueError):
            raise BadRecord(f"{'.'.join(self.score_keys)} is {value!r:.40}, not a number such as 2.5") from None


def _choose_rule(rows: Sequence[Row], options: ReadOptions, where: str) -> RowRule:
    if options.template is not None:
        fields = TEMPLATE_FIELD.findall(options.template)
        paths = [keys for field in fields for keys in _locate(rows, field.split("|"), where, "--data.template")]
        return RowRule(tuple(dict.fromkeys(paths)), unescape(options.template))
    column = options.column
    if column is None and any(_key(row, _REWRITES) for row in rows):
        column = f"{_REWRITES}.0.text"
    if column is not None:
        keys = _locate(rows, [column], where, "--data.column")[0]
        if not _may_hold_text(rows, keys, numbers=True):
            raise UserError(f"{where}: {column} holds no text. {_choices(rows, '--data.column')}")
        return RowRule((keys,))
    rule = conventional_rule(rows)
    if rule:
        return rule
    names = [name for name in _names(rows) if any(_is_words(row.get(name)) for row in rows)]
    nested = (item for row in rows for item in row.items() if isinstance(item[1], list | Mapping))
    # A lone string column beside nested text is probably an id.
    if len(names) != 1 or any(_value_text(value, name) for name, value in nested):
        problem = "several columns could be the text" if names else "no column holds plain text"
    elif not any(_prose_length(names[0], row.get(names[0])) for row in rows):
        problem = f"{names[0]:.60} seems to hold addresses or labels, not text"
    else:
        return RowRule(((names[0],),))
    raise UserError(f"{where}: {problem}. {_choices(rows, '--data.column')}")


def conventional_rule(rows: Sequence[Row]) -> RowRule | None:
    """The rule for the first of the usual sets of column names that the rows have."""
    names = _names(rows)
    for shape in _SHAPES:
        paths = tuple((key,) for name in shape if (key := _key(names, name)))
        numbers = shape != ("code",)  # an answer may be a number, but a numeric `code` is an id
        if len(paths) == len(shape) and all(_may_hold_text(rows, keys, numbers) for keys in paths):
            return RowRule(paths)
    return None


def _require_main_text(rows: Sequence[Row], read: list[str], sizes: Mapping[str, int] | None, where: str) -> None:
    """Refuse a guess that leaves out more text than it reads, or the other half of a dialogue."""
    names = _names(rows)
    others = [name for name in names if name not in read]
    lengths = {name: sum(_prose_length(name, row.get(name)) for row in rows) for name in others}
    read_length = sum(len(_value_text(row.get(name), name) or "") for row in rows for name in read)
    if sizes is not None:  # the rows are only an example of a schema
        lengths = {name: sizes.get(name, 0) for name in others if lengths[name]}
        read_length = sum(sizes.get(name, 0) for name in read)
    # A question or an answer alone is half of a dialogue.
    is_half = plain(read[-1]) in ("question", "answer") and sum(plain(name) not in _PREAMBLE for name in read) == 1
    unread = [
        name for name in others if lengths.get(name, 0) > read_length or (is_half and _DIALOGUE.fullmatch(plain(name)))
    ]
    if unread:
        together = any(row.get(read[-1]) and row.get(unread[0]) for row in rows)
        template = (r"}\n{" if together else "|").join(name for name in names if name in read + unread)
        raise UserError(
            f"{where}: reading only {' + '.join(read)} would leave out the text in {', '.join(unread)}. Pass "
            f"--data.template '{{{template}}}' to read it all, --data.column to pick one column, "
            "or --data.exclude to leave the file out"
        )


def _prose_length(name: str, value: Any) -> int:
    """The characters of running text in a value. Ids, addresses, numbers and binary data count as none."""
    if _ADDRESS.fullmatch(plain(name)) or _is_number(value) or not isinstance(value, str | list | Mapping):
        return 0
    try:
        text = (_value_text(value, name) or "").strip()
    except UnicodeDecodeError:
        return 0
    has_words = not text.isascii() or " " in text or (not isinstance(value, str) and "\n" in text)
    return len(text) if has_words and not re.fullmatch(r"\w+://\S+", text) else 0


def _preamble_columns(row: Row, rule: RowRule) -> list[str]:
    return [key for name in _PREAMBLE if (key := _key(row, name)) and key not in rule.columns]


def plain(name: str) -> str:
    """A column's name without letter case and stray spaces, for comparing."""
    return name.strip().strip("\ufeff\u200b").casefold()


def _names(rows: Sequence[Row]) -> dict[str, None]:
    return dict.fromkeys(name for row in rows for name in row)


def _key(mapping: Mapping[str, Any], name: str) -> str | None:
    """The mapping's own spelling of `name`, or None if it has no such key."""
    if name in mapping:
        return name
    name = plain(name)
    return next((key for key in mapping if plain(str(key)) == name), None)


def _follow(value: Any, keys: Keys) -> Any:
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(_key(value, key))
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _locate(rows: Sequence[Row], paths: list[str], where: str, flag: str) -> list[Keys]:
    """The keys of those dotted paths that the rows have. They must have at least one."""
    if found := [keys for path in paths if (keys := _keys_of(rows, path))]:
        return found
    raise UserError(f"{where} has no column {' or '.join(paths)}. {_choices(rows, flag)}")


def _keys_of(rows: Sequence[Row], path: str) -> Keys | None:
    names = _names(rows)
    if whole := _key(names, path):  # a column may have a dot in its name
        return (whole,)
    first, *rest = path.split(".")
    column = _key(names, first)
    if not column:
        return None
    values = [row.get(column) for row in rows]
    for key in rest:
        values = [value for value in values if value not in (None, [], {})]
        if not values:
            break  # these rows are empty here, but later ones may have the path
        items = [item for value in values if isinstance(value, list) and key.isdecimal() for item in value]
        values = items + [value[name] for value in values if isinstance(value, Mapping) and (name := _key(value, key))]
        if not values:
            return None
    return (column, *rest)


def _choices(rows: Sequence[Row], flag: str) -> str:
    """The remedy for a missing or unclear column, with the paths that the rows have."""

    def leaves(value: Any, keys: Keys) -> Iterator[tuple[str, bool]]:
        if value and isinstance(value, Mapping | list) and len(keys) < _DEPTH:
            for key, item in value.items() if isinstance(value, Mapping) else [("0", value[0])]:
                yield from leaves(item, (*keys, key))
        elif keys:
            yield ".".join(keys), _is_words(value)

    found = [leaf for row in rows for leaf in leaves(row, ())]
    found.sort(key=lambda leaf: not leaf[1])  # text first
    names = [" ".join(name.split())[:60] for name in dict.fromkeys(name for name, _ in found)]
    return (
        f"Set {flag} to one of: {first_few(names, 30)}\n"
        r"--data.template '{a}\n{b}' joins columns, '{a|b}' reads whichever a row has, and --data.exclude skips a file"
    )


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral) and bool(value.strip())


def _is_number(value: Any) -> bool:
    return isinstance(value, Numeral | int | float | Decimal)


def _may_hold_text(rows: Sequence[Row], keys: Keys, numbers: bool) -> bool:
    """True if the column has text. An empty one counts too, or the guess would fall on ids or addresses."""
    values = [value for row in rows if (value := _follow(row, keys)) not in (None, "", [], {})]
    return not values or any(_value_text(value, keys[-1]) for value in values if numbers or not _is_number(value))


def _value_text(value: Any, name: str, depth: int = 0) -> str | None:
    """The text of a string, or of the translations, chat turns or message parts in a nested value."""
    if isinstance(value, str):
        return str(value)
    if value is None or depth > _DEPTH or value != value:  # NaN is pandas' empty cell
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, list):
        parts = (_value_text(item, "", depth + 1) for item in value if not _is_number(item))
        return "\n".join(filter(None, parts))
    if not isinstance(value, Mapping):
        return str(value).lower() if isinstance(value, bool) else str(value)
    for field in ("content", "value", "text", "translation"):
        if _follow(value, (field,)) is not None:
            return _turn_text(value, field, depth)
    if plain(name) == "translation":
        return _value_text(list(value.values()), "", depth)
    return _turn_text(value, "", depth)


def _turn_text(turn: Row, field: str, depth: int) -> str:
    """A chat turn as running text: its reasoning, the content in `field`, and its tool calls.

    Unlike `messages.read_message`, this needs no role and refuses nothing, as it also reads objects that are not turns.
    """
    content = _follow(turn, (field,)) if field else None
    text = _value_text(content, field, depth + 1)
    if not text and isinstance(content, Mapping):  # a tool's result
        text = _as_json(content)
    if turn.get("type") in ("tool_use", "tool_call", "function_call", "function_call_output"):
        text = _as_json(turn)
    thoughts = [turn.get(name) for name in ("reasoning_content", "reasoning", "thinking")]
    calls = [_as_json(turn.get(name)) for name in ("tool_calls", "function_call")]
    return "\n".join(str(each) for each in [*thoughts, text, turn.get("refusal"), *calls] if _is_words(each))


def _as_json(value: Any, depth: int = 0) -> str:
    """Write a tool call as JSON. Numbers keep their spelling, and the nulls that Parquet adds are left out."""
    if not depth and not (value and isinstance(value, str | list | Mapping)):
        return ""
    if depth > 100:
        raise BadRecord("a tool call is nested more than 100 levels deep")
    if isinstance(value, Mapping):
        items = (f"{_as_json(key, 1)}: {_as_json(item, depth + 1)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_as_json(item, depth + 1) for item in value) + "]"
    if isinstance(value, Numeral) or (isinstance(value, str) and not depth):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)
