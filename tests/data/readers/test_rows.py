from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, jsonl, opened, write

PARTS = [{"type": "text", "text": "a"}, {"type": "image", "text": None}, {"type": "text", "text": "b"}]
SHAPES = [
    ({"url": "u", "content": "c", "text": "a"}, None, "text", "a"),
    ({"url": "u", " Text ": "a"}, None, " Text ", "a"),
    ({"content": "c", "code": "a"}, None, "code", "a"),
    ({"code": 200, "message": "a b"}, None, "message", "a b"),
    ({"sentence": "a", "id": "i"}, None, "sentence", "a"),
    ({"answer": 2, "question": "a"}, None, "question + answer", "a\n2"),
    ({"question": "a", "id": "i"}, None, "question", "a"),
    ({"answer": "a", "id": "i"}, None, "answer", "a"),
    ({"problem": "a", "solution": "b", "answer": "c"}, None, "problem + solution", "a\nb"),
    ({"output": "c", "input": "b", "instruction": "a"}, None, "instruction + input + output", "a\nb\nc"),
    ({"instruction": "a", "input": "", "output": "c"}, None, "instruction + input + output", "a\nc"),
    ({"instruction": "a", "output": "c"}, None, "instruction + output", "a\nc"),
    ({"prompt": "a", "completion": "b"}, None, "prompt + completion", "a\nb"),
    ({"id": "i", "translation": {"de": "a", "en": "b"}}, None, "translation", "a\nb"),
    ({"conversations": [{"from": "x", "value": "a"}, {"from": "y", "value": "b"}]}, None, "conversations", "a\nb"),
    ({"id": "i", "messages": [{"role": "user", "content": PARTS}]}, None, "messages", "a\nb"),
    ({"n": 1, "body": "a b"}, None, "body", "a b"),
    ({"text": "page", "rollout_results": [{"text": "a"}, {"text": "b"}]}, None, "rollout_results.0.text", "a"),
    ({"text": "page", "rollout_results": [{"text": "a"}, {"text": "b"}]}, "text", "text", "page"),
    ({"text": "t", "runs": [{"say": "a"}, {"say": "b"}]}, "Runs.1.say", "runs.1.say", "b"),
    ({"text": "t", "a.b": "a"}, "a.b", "a.b", "a"),
]


def one_row(folder, row):
    return write(folder / "a.jsonl", jsonl([row]))


@pytest.mark.parametrize(("row", "column", "description", "text"), SHAPES, ids=[shape[2] for shape in SHAPES])
def test_every_row_shape_gives_its_text_from_rows_and_from_a_schema(tmp_path, row, column, description, text):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", one_row(tmp_path, row)):
        assert documents(path, column=column) == [text]
        assert opened(path, column=column).columns() == description


@pytest.mark.parametrize("rewrites", [[], None, [{"text": ""}]])
def test_a_missing_rewrite_never_falls_back_to_the_page(tmp_path, rewrites):
    path = one_row(tmp_path, {"text": "page", "rollout_results": rewrites})
    assert (opened(path).columns(), documents(path)) == ("rollout_results.0.text", [])


def test_a_text_column_that_starts_empty_is_not_replaced_by_the_addresses(tmp_path):
    assert opened(one_row(tmp_path, {"text": None, "url": "u"})).columns() == "text"


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (None, "several columns"),
        ("body", "has no column body"),
        ("meta.tag", "has no column meta.tag"),
        ("title.0", "has no column title.0"),
        ("ids", "ids holds no text"),
    ],
)
def test_an_unclear_or_unknown_column_is_refused_with_the_choices(tmp_path, column, message):
    row = {"ids": [1, 2], "title": "a", "story": "b", "meta": {"note": "c"}}
    with pytest.raises(UserError, match=f"a.jsonl.*{message}.*--data.column to one of: title, story, meta.note, ids.0"):
        documents(one_row(tmp_path, row), column=column)


@pytest.mark.parametrize("turns", [["a", "b"], [{"role": "user", "content": "a"}]])
def test_an_id_is_not_taken_for_the_text_beside_a_list_of_turns(tmp_path, turns):
    with pytest.raises(UserError, match=r"several columns.*id, data\.0"):
        documents(one_row(tmp_path, {"id": "chat-0", "data": turns}))


def test_rows_left_out_are_counted_by_reason_in_every_format(tmp_path):
    cells = [("a", 3), ("b", 2), ("c", None), (" ", 5), (None, 5), ("d", 4)]
    rows = [{"text": text, "score": score} for text, score in cells]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    write(tmp_path / "a.jsonl", jsonl(rows))
    write(tmp_path / "a.csv", "text,score\na,3\nb,2\nc,\n ,5\n,5\nd,4\n")
    for path in tmp_path.iterdir():
        dropped = Counter()
        assert documents(path, dropped=dropped, score_column="Score", min_score=3) == ["a", "d"]
        assert dropped == {"score below the minimum": 1, "no score": 1, "no text": 2}
        with pytest.raises(UserError, match=r"no column edu.*text, score"):
            documents(path, score_column="edu", min_score=3)
        with pytest.raises(UserError, match=r"(line|row) \d: text is 'a', not a number"):
            documents(path, score_column="text", min_score=3)


def test_a_score_may_have_a_decimal_comma_unless_it_could_mark_thousands(tmp_path):
    path = write(tmp_path / "a.csv", "text;score\na;2,5\nb;2,4999\nc;10\n")
    assert documents(path, score_column="score", min_score=2.5) == ["a", "c"]
    with pytest.raises(UserError, match="line 2: score is '2,500', not a number"):
        documents(write(path, "text;score\na;2,500\n"), score_column="score", min_score=3)
