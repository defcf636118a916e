"""Rows of a file as conversations: nothing that changes what a row means is ignored."""

import csv
import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.data.readers.conversations import ColumnUse, read_conversations
from lm_lightning.tokenization.chat import Conversation, Unfit

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
GOOD, PAIR = {"messages": [USER, ANSWER]}, {"question": "Hi", "answer": "Hello"}
WORKING = "First we add the two numbers, and then we halve the sum."


def save(folder, rows, suffix="jsonl"):
    path = folder / f"rows.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {key: json.dumps(cell) if type(cell) in (list, dict) else cell for key, cell in row.items()}
                )
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, columns=(None, None), **options):
    """Each row's messages, or its reason."""
    rows = read_conversations(path, path.name, columns, None, **options)
    return [str(row) if isinstance(row, Unfit) else row.messages for row in rows]


def exchange(prompt, answer):
    return [USER | {"content": prompt}, ANSWER | {"content": answer}]


def columns_in(remedy):
    words = shlex.split(remedy)
    flags = "--data.prompt_column", "--data.response_column"
    return tuple(words[words.index(flag) + 1] if flag in words else None for flag in flags)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("mark", "no", "yes"),
    [
        ("weight", 0, 1),
        ("loss", False, True),
        ("train", "no", "yes"),
        ("masked", True, False),
        ("loss_weight", 0.0, 1.0),
    ],
)
def test_a_marked_answer_gets_no_weight(tmp_path, suffix, mark, no, yes):
    rows = [{"messages": [USER, ANSWER | {mark: value}]} for value in (no, yes, None)]
    assert read(save(tmp_path, rows, suffix)) == [[USER, ANSWER | {"weight": 0}], [USER, ANSWER], [USER, ANSWER]]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("columns", [(None, None), ("question", "answer")])
@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [("label", False, True), ("kto_tag", 0, 1), ("rating", "Thumbs down", "good"), ("skip", 1, 0)],
)
def test_a_row_that_is_rated_bad_is_left_out(tmp_path, suffix, columns, name, bad, good):
    path = save(tmp_path, [PAIR | {name: bad}, PAIR | {name: good}], suffix)
    assert read(path, columns) == [f"rated bad in {name}", [USER, ANSWER]]


def test_a_label_that_is_the_answer_is_no_rating(tmp_path):
    assert read(save(tmp_path, [{"text": "Hi", "label": False}]), ("text", "label")) == [exchange("Hi", "false")]


FAULTS = [
    ({"messages": [USER | {"role": "narrator"}]}, "role is not"),
    ({"messages": [USER, "Hello"]}, "not an object"),
    ({"messages": [USER, {"role": "assistant", "reply": "Hello"}]}, "no field called content"),
    ({"messages": "[{"}, "messages is not valid JSON"),
    ({"messages": 7}, "not a list"),
    ({"messages": [ANSWER]}, "no prompt"),
    ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "weight is neither"),
    ({"messages": [USER, ANSWER | {"train_detail": [{"begin_offset": 2}]}]}, "unknown mark train_detail"),
    ({"messages": [USER, ANSWER | {"tool_calls": [{"arguments": {}}]}]}, "no name"),
    ({"messages": [USER, ANSWER | {"tool_calls": [{"name": "f", "arguments": "{a"}]}]}, "not valid JSON"),
    ({"messages": [USER, ANSWER | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}, "unknown field kwargs"),
    ({"messages": [USER | {"content": [{"type": "image_url", "image_url": "a.png"}]}, ANSWER]}, "not text"),
    ({"messages": [USER | {"images": ["a.png"]}, ANSWER]}, "images holds"),
    (GOOD | {"images": ["a.png"]}, "images holds"),
    (GOOD | {"tools": [1]}, "tools is not"),
    (GOOD | {"chosen": "Yes", "rejected": "No"}, "chosen, rejected would not be read"),
    (PAIR | {"choices": ["Hello", "Bye"]}, "choices would not be read"),
    (PAIR | {"history": [["alone"]]}, "history is neither"),
    ({"id": 1}, "no messages"),
]


@given(st.lists(st.sampled_from(FAULTS), max_size=6), st.randoms())
def test_each_record_gives_one_item_and_an_unusable_one_stops_nothing(tmp_path_factory, faults, rng):
    cases = faults + [(GOOD, None)] * 7
    rng.shuffle(cases)
    found = read(save(tmp_path_factory.mktemp("rows"), [row for row, _ in cases]))
    for item, (_, reason) in zip(found, cases, strict=True):
        assert reason in item if reason else item == [USER, ANSWER]


@pytest.mark.parametrize(("row", "reason"), FAULTS)
def test_an_unusable_first_record_has_its_reason(tmp_path, row, reason):
    first, *others = read(save(tmp_path, [row, GOOD, GOOD]))
    assert reason in first and others == [[USER, ANSWER]] * 2


@pytest.mark.parametrize(
    ("extra", "joined"),
    [
        ({"solution": "Add."}, exchange("Hi", "Add.\nHello")),
        ({"Complex_CoT": "Add."}, exchange("Hi", "Add.\nHello")),
        ({"steps": WORKING}, exchange("Hi", f"{WORKING}\nHello")),
        ({"choices": ["Hello", "Bye"]}, exchange("Hi\nHello\nBye", "Hello")),
        ({"input": "you", "passage": "Once"}, exchange("Hi\n\nyou\nOnce", "Hello")),
        ({"query": "Who?"}, exchange("Hi\nWho?", "Hello")),
    ],
)
def test_a_guess_that_would_drop_content_is_refused_and_both_remedies_work(tmp_path, extra, joined):
    path, name = save(tmp_path, [PAIR | extra] * 3), list(extra)[-1].lower()
    with pytest.raises(UserError, match=f"would ignore {name}") as refusal:
        read(path)
    with_it, without = str(refusal.value).split("\n")[1].split(". To go without it")
    assert read(path, columns_in(with_it)) == [joined] * 3
    use = ColumnUse()
    assert (
        read(path, columns_in(without), use=use) == [exchange("Hi\n\nyou" if "input" in extra else "Hi", "Hello")] * 3
    )
    assert use.ignored - use.read == {name}


def test_following_each_remedy_in_turn_reads_every_column(tmp_path):
    path, columns = save(tmp_path, [PAIR | {"solution": "Add.", "Option A": "Bye"}]), (None, None)
    for _ in range(2):
        with pytest.raises(UserError, match="would ignore") as refusal:
            read(path, columns)
        advised = columns_in(str(refusal.value).split("\n")[1].split(". To go without it")[0])
        columns = tuple(new or old for new, old in zip(advised, columns, strict=True))
    assert read(path, columns) == [exchange("Hi\nBye", "Add.\nHello")]


@pytest.mark.parametrize("row", [GOOD, PAIR])
@pytest.mark.parametrize("extra", [{"label": 0}, {"weight": 0.3}, {"reasoning": "Wave."}, {"documents": [WORKING]}])
def test_a_column_that_cannot_be_honoured_is_refused_by_name(tmp_path, row, extra):
    path = save(tmp_path, [row | extra] * 3)
    with pytest.raises(UserError, match=f"would ignore {next(iter(extra))}") as refusal:
        read(path)
    assert read(path, columns_in(str(refusal.value).split("To go without it")[1])) == [[USER, ANSWER]] * 3


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"instruction": "Hi", "input": "", "output": "Hello", "chosen": "Hello", "rejected": "Go"},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "Hello"}, "rejected": ANSWER | {"content": "Go"}},
        {"chosen": [USER, ANSWER], "rejected": exchange("Hi", "Go")},
        {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": exchange("Hi", "Go"), "messages": [USER, ANSWER]},
    ],
)
def test_preference_pairs_are_refused_until_the_answer_is_named(tmp_path, row):
    path = save(tmp_path, [row] * 2)
    with pytest.raises(UserError, match=r"preference pairs \(chosen, rejected\)") as refusal:
        read(path)
    assert read(path, columns_in(str(refusal.value))) == [[USER, ANSWER]] * 2


@pytest.mark.parametrize(
    ("row", "described"),
    [
        (PAIR | {"id": 7, "source": "a web page"}, "answer, question; not read: id, source"),
        (PAIR | {"text": "Below is a task. Write a fitting answer. Hi Hello"}, "answer, question; not read: text"),
        ({"question": "Hi", "response": "Hello", "answer": "hello"}, "question, response; not read: answer"),
        (GOOD | {"prompt": "Hi", "images": []}, "messages; not read: images, prompt"),
        ({"messages": [USER | {"time": "noon"}, ANSWER]}, "messages; not read: messages.time"),
        ({"messages": [USER], "response": "Hello"}, "messages, response"),
    ],
)
def test_harmless_columns_are_named_and_change_nothing(tmp_path, row, described):
    use = ColumnUse()
    assert read(save(tmp_path, [row] * 2), use=use) == [[USER, ANSWER]] * 2
    read_names, _, unread_names = described.partition("; not read: ")
    assert (", ".join(sorted(use.read)), ", ".join(sorted(use.ignored - use.read))) == (read_names, unread_names)


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
@pytest.mark.parametrize("is_nested", [True, False])
def test_a_tool_call_keeps_its_id_and_arguments(tmp_path, key, is_nested):
    function = {"name": "rain", key: {"days": 2}}
    call = {"id": "a1b2c3d4e"} | ({"function": function} if is_nested else function)
    result = {"role": "tool", "content": "wet", "tool_call_id": "a1b2c3d4e"}
    ((_, caller, found),) = read(save(tmp_path, [{"messages": [USER, ANSWER | {"tool_calls": [call]}, result]}]))
    expected = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "rain", "arguments": {"days": 2}}}
    assert caller["tool_calls"] == [expected] and found == result


@pytest.mark.parametrize("part", [{"type": "text", "value": "Hi"}, {"type": "text", "content": "Hi"}, {"text": "Hi"}])
def test_every_spelling_of_a_text_part_is_read(tmp_path, part):
    assert read(save(tmp_path, [{"messages": [USER | {"content": [part]}, ANSWER]}])) == [[USER, ANSWER]]


def test_a_structured_answer_stays_json(tmp_path):
    answer = [{"from": "Oslo", "text": "Rome", "days": 2}]
    assert read(save(tmp_path, [PAIR | {"answer": answer}])) == [exchange("Hi", json.dumps(answer))]


def test_named_columns_keep_the_history_and_the_system_message(tmp_path):
    path = save(tmp_path, [{"ask": "A", "say": "B", "system": "S", "history": [["Hi", "Hello"]]}], "csv")
    assert read(path, ("ask", "say")) == [[{"role": "system", "content": "S"}, USER, ANSWER, *exchange("A", "B")]]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.json", f"// mine\n{json.dumps([PAIR])}", "line 1: JSON cannot have a comment or a code fence"),
        ("a.json", '```json\n{"ask": "Hi"}\n```', "line 1: JSON cannot have a comment or a code fence"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "question,answer\n", "has no rows"),
    ],
)
def test_a_file_without_rows_is_named_with_the_cause(tmp_path, name, content, problem):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{problem}"):
        read(path)


def test_real_files_give_one_conversation_for_each_record(shared):
    folder = shared / "data/finetune"
    polite = json.loads((folder / "pairs_polite.json").read_bytes())
    expected = [
        exchange("\n\n".join(filter(None, [row["instruction"], row["input"]])), row["output"]) for row in polite
    ]
    assert read(folder / "pairs_polite.json", (None, "output")) == expected
    glaive = list(read_conversations(folder / "sharegpt_glaive.json", "glaive", (None, None), None))
    assert len(glaive) == 112 and all(isinstance(row, Conversation) for row in glaive)
