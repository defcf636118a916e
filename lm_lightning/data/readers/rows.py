"""From a row to its text: the rule is chosen once, from a file's first rows or its schema, and then applied to all."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from lm_lightning.data.readers.base import ReadOptions
from lm_lightning.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

Row = Mapping[str, Any]
Keys = tuple[str, ...]  # the way to a value: a column, then field names and list indices

NO_TEXT = "no text"

# In order of precedence. A lone question or answer comes last, so that it cannot hide a problem and its solution.
_SHAPES = [
    *(("text",), ("code",), ("content",), ("sentence",)),
    *(("question", "answer"), ("problem", "solution"), ("instruction", "input", "output"), ("instruction", "output")),
    *(("prompt", "completion"), ("translation",), ("conversations",), ("messages",), ("question",), ("answer",)),
]
_REWRITES = "rollout_results"
KNOWN_COLUMNS = frozenset({_REWRITES, *(name for shape in _SHAPES for name in shape)})
_DEPTH = 8  # how far into nested values text is looked for


class Numeral(str):
    """A number as the file spells it, so that `007` and `1.50` stay as they are."""


class BadValue(Exception):
    """A value that cannot be used. The reader adds the file and the line or row."""


@dataclass(frozen=True)
class RowRule:
    """The values that make up a row's text, one to a line."""

    paths: tuple[Keys, ...]

    @property
    def description(self) -> str:
        return " + ".join(".".join(keys) for keys in self.paths)

    @property
    def columns(self) -> list[str]:
        return [keys[0] for keys in self.paths]

    def text(self, row: Row) -> str | None:
        """None if the row has no text, or only white space."""
        parts = (_value_text(_follow(row, keys), keys[-1]) for keys in self.paths)
        return "\n".join(part for part in parts if part and not part.isspace()) or None


class RowFilter:
    """A rule and the minimum score together. It counts the rows that it leaves out."""

    def __init__(self, sample: Sequence[Row], options: ReadOptions, where: str) -> None:
        self.rule = choose_rule(sample, options.column, where)
        self.columns = self.rule.columns
        self.min_score = options.min_score
        if self.min_score is not None:
            self.score_keys = _locate(sample, options.score_column or "", where, "score_column")
            self.columns = list(dict.fromkeys([*self.columns, self.score_keys[0]]))

    def text(self, row: Row, dropped: Counter[str]) -> str | None:
        if self.min_score is not None:
            score = self._score(row)
            if not score >= self.min_score:
                dropped["no score" if math.isnan(score) else "score below the minimum"] += 1
                return None
        text = self.rule.text(row)
        if text is None:
            dropped[NO_TEXT] += 1
        elif not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise BadValue(f"the text holds {text[error.start]!a}, which is half of a character") from None
        return text

    def _score(self, row: Row) -> float:
        value = _follow(row, self.score_keys)
        if value is None or (isinstance(value, str) and plain(value) in ("", "na", "n/a", "null")):
            return math.nan
        try:
            return float(value)
        except (TypeError, ValueError):
            raise BadValue(f"{'.'.join(self.score_keys)} is {value!r:.40}, not a number such as 2.5") from None


def choose_rule(rows: Sequence[Row], column: str | None, where: str) -> RowRule:
    """The rule for a source that starts with `rows`. `where` names the source in errors."""
    if column is None and any(_key(row, _REWRITES) for row in rows):
        column = f"{_REWRITES}.0.text"  # `text` beside it is the page that was rewritten
    if column is not None:
        keys = _locate(rows, column, where, "--data.column")
        if not _may_hold_text(rows, keys, numbers=True):
            raise UserError(f"{where}: {column} holds no text. {_choices(rows, '--data.column')}")
        return RowRule((keys,))
    if rule := conventional_rule(rows):
        return rule
    names = [name for name in _names(rows) if any(_is_words(row.get(name)) for row in rows)]
    nested = (item for row in rows for item in row.items() if isinstance(item[1], list | Mapping))
    if len(names) == 1 and not any(_value_text(value, name) for name, value in nested):  # else it may be just an id
        return RowRule(((names[0],),))
    problem = "several columns could be the text" if names else "no column holds plain text"
    raise UserError(f"{where}: {problem}. {_choices(rows, '--data.column')}")


def choose_rule_from_schema(schema: "pa.Schema", column: str | None, where: str) -> RowRule:
    """As `choose_rule`, without reading a row."""
    return choose_rule([example_row(schema)], column, where)


def conventional_rule(rows: Sequence[Row]) -> RowRule | None:
    """The rule that the columns' names call for, if there is one."""
    names = _names(rows)
    for shape in _SHAPES:
        paths = tuple((key,) for name in shape if (key := _key(names, name)))
        numbers = shape != ("code",)  # an answer may be a number, but a numeric `code` is an id
        if len(paths) == len(shape) and all(_may_hold_text(rows, keys, numbers) for keys in paths):
            return RowRule(paths)
    return None


def example_row(fields: "pa.Schema | pa.StructType") -> dict[str, Any]:
    """A row with a value of the right kind in each field, so that schemas and real rows go through the same rules."""
    import pyarrow as pa

    def example(kind: pa.DataType) -> Any:
        if pa.types.is_dictionary(kind):
            return example(kind.value_type)
        if pa.types.is_struct(kind):
            return example_row(kind)
        if pa.types.is_map(kind):
            return {}
        if hasattr(kind, "value_type"):
            return [example(kind.value_type)]
        if pa.types.is_null(kind):
            return None
        return "text" if "string" in str(kind) else b"text" if "binary" in str(kind) else 0

    return {field.name: example(field.type) for field in fields}


def plain(name: str) -> str:
    """A name without regard to letter case or stray spaces."""
    return name.strip().strip("\ufeff\u200b").casefold()


def _names(rows: Sequence[Row]) -> dict[str, None]:
    return dict.fromkeys(name for row in rows for name in row)


def _key(mapping: Mapping[str, Any], name: str) -> str | None:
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


def _locate(rows: Sequence[Row], path: str, where: str, flag: str) -> Keys:
    """The keys for a name that the user gave, which must exist in the rows as far as they can tell."""
    names = _names(rows)
    if whole := _key(names, path):  # a column may have a dot in its name
        return (whole,)
    first, *rest = path.split(".")
    column = _key(names, first)
    values = [row.get(column) for row in rows] if column else []
    for key in rest:
        if not (values := [value for value in values if value not in (None, [], {})]):
            break
        items = [item for value in values if isinstance(value, list) and key.isdecimal() for item in value]
        values = items + [value[name] for value in values if isinstance(value, Mapping) and (name := _key(value, key))]
        column = column if values else None
    if not column:
        raise UserError(f"{where} has no column {path}. {_choices(rows, flag)}")
    return (column, *rest)


def _choices(rows: Sequence[Row], flag: str) -> str:
    def leaves(value: Any, keys: Keys) -> Iterator[tuple[str, bool]]:
        if value and isinstance(value, Mapping | list) and len(keys) < _DEPTH:
            for key, item in value.items() if isinstance(value, Mapping) else [("0", value[0])]:
                yield from leaves(item, (*keys, key))
        elif keys:
            yield ".".join(keys), _is_words(value)

    found = [leaf for row in rows for leaf in leaves(row, ())]
    found.sort(key=lambda leaf: not leaf[1])  # text first
    names = [" ".join(name.split())[:60] for name in dict.fromkeys(name for name, _ in found)]
    return f"Set {flag} to one of: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}"


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral) and bool(value.strip())


def _may_hold_text(rows: Sequence[Row], keys: Keys, numbers: bool) -> bool:
    """Also true of a column that is empty so far: passing over it would train on ids or addresses instead."""
    values = [value for row in rows if (value := _follow(row, keys)) not in (None, "", [], {})]
    return not values or any(_value_text(value, keys[-1]) for value in values if numbers or not _is_number(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, Numeral | int | float | Decimal)


def _value_text(value: Any, name: str, depth: int = 0) -> str | None:
    """The text of a string, or of the translations, turns or parts that a value holds."""
    if isinstance(value, str):
        return str(value)
    if value is None or depth > _DEPTH or value != value:  # NaN is pandas' empty cell
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        for field in ("content", "value", "text", "translation"):
            if (key := _key(value, field)) and value[key] is not None:
                return _value_text(value[key], field, depth + 1)
        value = list(value.values()) if plain(name) == "translation" else []
    if isinstance(value, list):
        parts = (_value_text(item, "", depth + 1) for item in value if not _is_number(item))
        return "\n".join(filter(None, parts))
    return str(value).lower() if isinstance(value, bool) else str(value)
