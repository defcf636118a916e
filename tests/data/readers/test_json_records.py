import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, jsonl, opened, spans, write

ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]
texts = st.lists(st.text(st.sampled_from('{}[]",\\\n\r é🌍\u2028a')).map("x".__add__), min_size=1)


@given(texts, st.sampled_from([None, 1]), st.sampled_from(["\n", "\r\n\r\n", " ", "\n\ufeff"]), st.integers(1, 99))
def test_records_are_the_same_however_the_file_is_cut(tmp_path_factory, texts, indent, gap, target):
    content = gap.join(json.dumps({"text": text, "m": [{}, {}]}, indent=indent, ensure_ascii=False) for text in texts)
    for name in ("records.jsonl", "records.json"):
        assert documents(write(tmp_path_factory.getbasetemp() / name, content), target) == texts


@given(texts, st.integers(1, 9))
def test_an_array_is_parsed_alike_in_blocks_of_any_size(tmp_path_factory, texts, size):
    rows = [{"text": text, "flags": [True, None, False]} for text in texts]
    path = write(tmp_path_factory.getbasetemp() / "array.json", json.dumps(rows, indent=1))
    with mock.patch("lm_lightning.data.readers.json_records.BLOCK", size):
        found = documents(path, template="{text} {flags.0},{flags.1},{flags.2}")
    assert found == [f"{text} true,,false" for text in texts]


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        ["a", "b"],
        [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b"}]],
        {"version": 1, "data": ROWS},
        {"first": ROWS[0], "second": ROWS[1]},
        {"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}},
        {"id": [1, 2], "text": ["a", "b"]},
    ],
)
def test_a_json_dataset_is_read_in_any_usual_layout(tmp_path, value):
    path = write(tmp_path / "a.json", json.dumps(value, indent=2))
    assert (spans(path)[0].prose, documents(path, 5)) == (False, ["a", "b"])


@pytest.mark.parametrize(
    "content",
    [
        '{"name": "app", "scripts": {"build": "make"}}\n',
        '{\n  // a comment\n  "strict": true,\n}\n',
        "[1, 2, 3]",
        "{}",
        json.dumps({"added_tokens": [{"content": "<s>"}], "vocab": {str(n): n for n in range(99)}}),
    ],
)
def test_other_json_is_a_source_file(tmp_path, content):
    path = write(tmp_path / "a.json", content)
    assert (spans(path)[0].prose, opened(path).columns(), documents(path, 9)) == (True, None, [content])


def test_one_object_is_a_record_if_it_has_the_text_column(tmp_path):
    assert documents(write(tmp_path / "a.json", '{"id": 1, "text": "a"}')) == ["a"]
    assert documents(write(tmp_path / "a.json", '{"id": 1, "body": "a"}'), column="body") == ["a"]


def test_numbers_keep_their_spelling(tmp_path):
    content = '{"text": 1.50}\n{"TEXT": 1e3}\n{"text": ' + "9" * 5000 + "}\n"
    assert documents(write(tmp_path / "a.jsonl", content)) == ["1.50", "1e3", "9" * 5000]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a"', "not valid JSON"),
        ("{'text': 'a'}", "not valid JSON"),
        ("12", "must be an object"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": ' + "[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_record_gets_its_file_and_line_in_any_piece(tmp_path, line, message):
    content = jsonl(ROWS * 600) + "\n" + line + "\n" + jsonl(ROWS)
    path = write(tmp_path / "a.jsonl", content.replace("\n", "\r\n"))
    for target in (1 << 30, 9000):
        with pytest.raises(UserError, match=f"a.jsonl, line 1202: .*{message}"):
            documents(path, target)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n', "line 3: .*cut short"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: a comma"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows"),
        ('{"body": "a"\n{"body": "b"}\n', "line 1: .*not valid JSON"),
        ('{"data": [{"text": "a"}, {"text": "b', "line 1: .*not valid JSON"),
        (json.dumps({"train": ROWS, "test": ROWS * 2}), r"several lists of records \(train, test\)"),
    ],
)
def test_broken_json_data_is_not_taken_for_a_source_file(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        documents(write(tmp_path / "a.json", content))


def test_nesting_up_to_the_stated_limit_is_read(tmp_path):
    assert documents(write(tmp_path / "a.jsonl", '{"text": "a", "m": ' + "[" * 500 + "]" * 500 + "}")) == ["a"]


def test_an_endless_record_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.readers.json_records.BLOCK", 100)
    monkeypatch.setattr("lm_lightning.data.readers.json_records.MAX_RECORD", 1000)
    path = write(tmp_path / "a.jsonl", b'{"text": "' + b"a" * 50_000 + b"\xff")  # the last byte is never reached
    with pytest.raises(UserError, match="line 1: the record is longer than the limit"):
        documents(path)


def test_real_files_read_as_the_json_module_reads_them(shared):
    for name in ("web/c4_en_sample.jsonl", "web/fineweb_511.jsonl"):
        path = shared / "data" / name
        assert documents(path, 300_000) == [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    path = shared / "data/finetune/sharegpt_glaive.json"
    chats = [row["conversations"] for row in json.loads(path.read_bytes())]
    assert documents(path, template="{conversations}") == ["\n".join(turn["value"] for turn in chat) for chat in chats]


def test_a_wrapped_list_is_not_lost_to_a_status_or_a_misspelt_column(tmp_path):
    texts = [f"record {number}" for number in range(30)]
    path = write(tmp_path / "a.json", json.dumps({"code": "OK", "data": [{"text": text} for text in texts]}))
    assert documents(path, column="text") == texts
    with pytest.raises(UserError, match="may be code or the records in data"):
        documents(path)
    with pytest.raises(UserError, match="has no column txet"):
        documents(path, column="txet")


@pytest.mark.parametrize("before", ["// mine\n[", "# mine\n[", "/* mine */\n[", "```json\n[", "[ // mine"])
@pytest.mark.parametrize("record", ['{"body": "a b"}', '"a b"'])
def test_records_after_a_comment_or_a_fence_are_not_taken_for_source_code(tmp_path, before, record):
    with pytest.raises(UserError, match="line 1: JSON cannot have a comment or a code fence"):
        documents(write(tmp_path / "a.json", f"{before}\n  {record}\n]\n"))
