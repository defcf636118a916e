import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, passages, spans, write

STORIES = [f"A heron counted {n} fish.\nThen it slept.\n" for n in range(30)]


@given(
    lines=st.lists(st.sampled_from(["* * *", " * * *\t", "a * * *", "* * * *", "é語 b", ""]), min_size=1),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    target=st.integers(1, 60),
)
def test_documents_are_the_same_however_the_file_is_cut(tmp_path_factory, lines, line_end, encoding, target):
    expected = [""]
    for line in lines:
        expected += [""] if line.strip() == "* * *" else [expected.pop() + line + "\n"]
    path = write(tmp_path_factory.getbasetemp() / "a.md", "".join(line + line_end for line in lines).encode(encoding))
    assert documents(path, target, delimiter="* * *") == [text for text in expected if text.strip()]


@pytest.mark.parametrize("marker", ["<|endoftext|>", "<|end_of_text|>", "</s>"])
def test_end_of_text_lines_split_plain_text_but_not_markup(tmp_path, marker):
    content = f"{marker}\n".join(STORIES) + marker
    path = write(tmp_path / "a.txt", content)
    assert documents(path, 200) == documents(write(tmp_path / "a.gz", gzip.compress(content.encode()))) == STORIES
    assert len(spans(path, 200)) > 3 and not spans(path)[0].prose
    assert documents(write(tmp_path / "a.html", content)) == [content]
    assert documents(path, delimiter="no such line") == [content]


@pytest.mark.parametrize(
    ("delimiter", "expected"),
    [
        ("", ["a\n---\nb\n", "c"]),
        (r"\n\n", ["a\n---\nb\n", "c"]),
        (r"\n---\n", ["a\n", "b\n\n \nc"]),
        (r"\n", ["a", "---", "b", "c"]),
    ],
)
def test_a_delimiter_can_be_a_blank_line_or_every_line_end(tmp_path, delimiter, expected):
    path = write(tmp_path / "a.txt", "a\n---\nb\n\n \nc")
    assert documents(path, delimiter=delimiter) == documents(path, 1, delimiter=delimiter) == expected


def test_a_long_first_document_hides_no_marker(tmp_path):
    book = "A long line of a long book.\n" * 40_000
    path = write(tmp_path / "a.txt", f"{book}<|endoftext|>\nShort.")
    with pytest.raises(UserError, match=r"pass --data\.delimiter '<\|endoftext\|>'"):
        documents(path)
    assert documents(path, delimiter="<|endoftext|>") == [book, "Short."]
    assert max(len(passage.text) for passage in passages(path, delimiter="<|endoftext|>")) < len(book) / 4
