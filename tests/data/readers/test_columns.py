"""Templates, the questions that replace a doubtful guess, and chat turns."""

import csv
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_lightning.data import LocalText
from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, jsonl, opened, write

LONG = "A much longer text, which a guess must not leave unread. " * 5
# The keys are in alphabetical order, because older versions of pyarrow sort them.
CALL = {"function": {"arguments": {"bed": 3}, "name": "open"}, "type": "function"}
CALL_TEXT = '{"function": {"arguments": {"bed": 3}, "name": "open"}, "type": "function"}'


def save(folder, rows, kind):
    path = folder / f"a.{kind}"
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = pa.table({name: [row.get(name) for row in rows] for name in names}) if kind != "jsonl" else None
    if kind == "parquet":
        pq.write_table(table, path)
    elif kind == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names, *([row.get(name) for name in names] for row in rows)])
    else:
        write(path, jsonl(rows) if kind == "jsonl" else json.dumps({"data": rows}))
    return path


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_a_template_joins_columns_in_every_format(tmp_path, kind):
    rows = [{"Ask": "a {b}", "say": r"c\n", "n": "1"}, {"Ask": "d", "say": None, "n": "2"}, {"Ask": " ", "n": "3"}]
    path, dropped = save(tmp_path, rows, kind), Counter()
    assert documents(path, dropped=dropped, template=r"Q: {ask}\nA: {say}") == ["Q: a {b}\nA: c\\n", "Q: d\nA: "]
    assert dropped == {"no text": 1}
    assert documents(path, template="<{ask}>") == ["<a {b}>", "<d>"]
    assert documents(path, template='{"x": "{reply|say|ask}"}') == ['{"x": "c\\n"}', '{"x": "d"}']
    with pytest.raises(UserError, match=r"has no column sya\. Set --data\.template to one of: Ask, say"):
        documents(path, template="{ask} {sya}")
    assert documents(path, column="n") == ["1", "2", "3"]


def test_a_template_reaches_into_nested_values(tmp_path):
    path = save(tmp_path, [{"a.b": "dot", "answers": {"text": ["first", "second"]}}], "jsonl")
    assert documents(path, template=r"{a.b}\t{answers.text.1}\\n") == ["dot\tsecond\\n"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "question"}, "names no column"),
        ({"template": "{a}", "column": "a"}, "pass only one"),
        ({"delimiter": r"a\nb"}, "several lines"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        LocalText(**options)


def test_the_options_keep_the_identity_that_checkpoints_hold(tmp_path):
    def identity(**settings):
        return opened(write(tmp_path / "a.txt", "words"), **settings).options.identity

    assert identity() == dict.fromkeys(["encoding", "column", "score_column", "min_score"]) | {"rules": 2}
    assert identity(template="{a}") == identity() | {"template": "{a}"}
    assert identity(delimiter="") == identity() | {"delimiter": ""}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("rows", "template"),
    [
        ([{"question": "What is six times seven?", "response": "42"}], r"{question}\n{response}"),
        ([{"query": "Why?", "answer": "For no reason."}], r"{query}\n{answer}"),
        ([{"code": "FR", "description": LONG}], r"{code}\n{description}"),
        ([{"context": LONG, "question": "Who?", "answer": "Ann"}], r"{context}\n{question}\n{answer}"),
        ([{"text": "One line."}, *({"body": f"{LONG}{n}"} for n in range(9))], "{text|body}"),
    ],
)
def test_a_guess_that_leaves_the_main_text_unread_asks_with_a_template_that_reads_it(tmp_path, kind, rows, template):
    path = save(tmp_path, rows, kind)
    with pytest.raises(UserError, match="would leave out the text in") as caught:
        documents(path)
    suggested = str(caught.value).split("'")[1]
    assert suggested == template or kind == "parquet"  # a schema does not show which columns are filled together
    assert all(value in "".join(documents(path, template=suggested)) for row in rows for value in row.values())


def test_chat_rows_among_text_rows_are_asked_about_or_counted(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]}
    with pytest.raises(UserError, match=r"--data\.template '\{text\|messages\}'"):
        documents(save(tmp_path, [{"text": "Some text"}] * 10 + [chat] * 90, "jsonl"))
    path, dropped = save(tmp_path, [{"text": "Some text"}] * 1000 + [chat] * 90, "jsonl"), Counter()
    assert len(documents(path, 5000, dropped)) == 1000
    assert dropped == {"text in other columns (pass --data.template '{text|messages}')": 90}
    assert documents(path, 5000, template="{text|messages}") == ["Some text"] * 1000 + ["Hello\nHi"] * 90


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_addresses_are_not_text(tmp_path, kind):
    address = "https://example.org/" + "a" * 200
    assert documents(save(tmp_path, [{"text": "Hi", "page_url": address}], kind)) == ["Hi"]
    path = save(tmp_path, [{"url" if kind == "parquet" else "page": address}], kind)
    with pytest.raises(UserError, match=r"(?s)addresses or labels.*--data\.exclude"):
        documents(path)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("column", [None, "messages"])
def test_the_system_prompt_the_reasoning_and_tool_calls_are_in_the_text(tmp_path, kind, column):
    turns = [
        {"role": "user", "content": "Water it.", "reasoning_content": None, "tool_calls": None},
        {"role": "assistant", "content": None, "reasoning_content": "Bed 3 is dry.", "tool_calls": [CALL]},
    ]
    path = save(tmp_path, [{"messages": turns, "system": "You garden.", "tools": [{"name": "open"}]}], kind)
    expected = f'You garden.\n[{{"name": "open"}}]\nWater it.\nBed 3 is dry.\n[{CALL_TEXT}]'
    assert documents(path, column=column) == [expected]


@pytest.mark.parametrize(
    ("turn", "text"),
    [
        ({"content": "a", "function_call": {"name": "f", "arguments": "{}"}}, 'a\n{"name": "f", "arguments": "{}"}'),
        ({"content": [{"type": "thinking", "thinking": "a"}, {"type": "text", "text": "b"}]}, "a\nb"),
        ({"content": [{"type": "tool_use", "input": {"x": 1.5}}]}, '{"type": "tool_use", "input": {"x": 1.5}}'),
        ({"role": "tool", "content": {"degrees": 20}}, '{"degrees": 20}'),
    ],
)
def test_turns_in_the_shapes_of_other_apis_keep_their_text(tmp_path, turn, text):
    assert documents(save(tmp_path, [{"messages": [{"content": "Hi"}, turn]}], "jsonl")) == [f"Hi\n{text}"]


def test_a_system_prompt_that_only_late_rows_have_is_read(tmp_path):
    rows = [{"instruction": "a", "output": "b"}] * 1000 + [{"instruction": "a", "output": "b", "system": "s"}]
    assert documents(save(tmp_path, rows, "jsonl"))[-2:] == ["a\nb", "s\na\nb"]
