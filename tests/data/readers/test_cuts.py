import random
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, jsonl, opened, passages, spans, write


@given(
    text=st.text("ab \n\r/é語🌍\ufeff", max_size=60).map("x".__add__),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    target=st.integers(1, 40),
)
def test_spans_of_prose_add_up_to_the_file(tmp_path_factory, text, encoding, target):
    path = write(tmp_path_factory.getbasetemp() / "prose.txt", text.encode(encoding))
    assert documents(path, target) == [path.read_text(encoding)]


@pytest.mark.parametrize(
    ("text", "start"),
    [("one two.\n\n three\r\nfour five\n", "four"), ("one  two.\n\nthree four", " f"), ("語語語語", "語")],
)
def test_prose_is_cut_at_a_single_newline_else_a_single_space_else_a_character(tmp_path, text, start):
    assert passages(write(tmp_path / "a.txt", text), 1)[1].text.startswith(start)


def test_cuts_leave_the_tokens_as_they_are(shared):
    import tiktoken

    encode = tiktoken.get_encoding("cl100k_base").encode_ordinary
    for file in ("books/alice_bom_crlf.txt", "wikitext-2-raw/wiki.train.head.raw"):
        files, first_spans = opened(shared / "data" / file), spans(shared / "data" / file, 1500)[:100]
        parts = [passage.text for span in first_spans for passage in files.read(span, Counter())]
        assert len(parts) > 50
        assert [token for part in parts for token in encode(part)] == encode("".join(parts))


@pytest.mark.parametrize("unit", ["a", "🌍", " ", "\r\n", "word "])
def test_one_endless_line_comes_in_bounded_passages(tmp_path, unit):
    path = write(tmp_path / "a.txt", "x" + unit * 1_000_000)
    assert max(len(passage.text.encode()) for passage in passages(path)) <= 1 << 20
    assert max(span.size for span in spans(path, 300_000)) < 320_000
    assert documents(path, 300_000) == [path.read_text("utf-8")]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    line = {"a.csv": "1,{}\n", "a.json": '{{"text": "{}"}},\n'}.get(name, '{{"text": "{}"}}\n').format("word " * 2000)
    start, end = {"a.csv": ("id,text\n", ""), "a.json": ("[", "]")}.get(name, ("", ""))
    path = write(tmp_path / name, start + line * 4000 + end)
    files, (span,) = opened(path), spans(path)
    tracemalloc.start()
    try:
        size = sum(len(passage.text) for passage in files.read(span, Counter()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size >= 40_000_000 > 2.5 * peak


def test_any_span_can_be_read_alone_with_the_rule_from_the_top_of_the_file(tmp_path):
    rows = [{"text": f"text {n}", "content": "other"} for n in range(50)] + [{"content": "other"}] * 50
    path = write(tmp_path / "a.jsonl", jsonl(rows))
    files, found = opened(path), spans(path, 200)
    assert len(found) > 10
    dropped, read = Counter(), {}
    for span in random.Random(0).sample(found, len(found)):
        read[span] = list(files.read(span, dropped))
    assert [passage.text for span in found for passage in read[span]] == [f"text {n}" for n in range(50)]
    assert dropped == {"no text": 50}


def test_a_file_that_shrank_or_vanished_is_an_error(tmp_path):
    path = write(tmp_path / "a.txt", "many words")
    files, (span,) = opened(path), spans(path)
    write(path, "few")
    with pytest.raises(UserError, match="changed while"):
        list(files.read(span, Counter()))
    path.unlink()
    with pytest.raises(UserError, match="changed while"):
        list(files.read(span, Counter()))


def test_blank_prose_is_counted_and_a_minimum_score_is_not_ignored(tmp_path):
    dropped = Counter()
    assert documents(write(tmp_path / "a.txt", "\ufeff \n"), dropped=dropped) == []
    assert dropped == {"no text": 1}
    with pytest.raises(UserError, match="has no scores"):
        documents(write(tmp_path / "a.txt", "words"), score_column="score", min_score=1)
