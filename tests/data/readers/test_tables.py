import csv
import io
from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, write

TEXTS = ["Hello, you; there", "007", "NA", "question"]
BODY = '1,"Hello, you; there",x\n2,007,x\n3,NA,x\n4,question,x\n'


@given(
    st.lists(st.text(',;|\t"\n é\u2028a0').map(lambda text: f"{text}x"), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["a.csv", "a.tsv"]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, delimiter, quoting, name):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
    assert documents(write(tmp_path_factory.getbasetemp() / name, file.getvalue())) == texts


@pytest.mark.parametrize(
    "content",
    [
        "ID, TEXT ,kind\n" + BODY,
        ",text,kind\n" + BODY,
        "id,text,kind,\n" + BODY,
        "sep=,\nid,text,kind\n" + BODY,
        "Survey\nid,text,kind\n" + BODY,
        "Survey,,\n,,\nid,text,kind\n" + BODY,
        "Survey, of May, by post\n\nid,text,kind\n" + BODY,
        "id,text,kind\n\n" + BODY.replace("\n", "\n\n"),
        "id,text,kind\n" + BODY.replace("3,", "id,text,kind\n3,"),
        'id, text\n1, "Hello, you; there"\n2, 007\n3, NA\n4, question\n',
        'id, text\n1,"Hello, you; there"\n2, 007\n3, NA\n4, question\n',
        'Survey\nid;review;stars\n1;"Hello, you; there";1,5\n2;007;2,5\n3;NA;NA\n4;question;3,5\n',
        'day,review\n\n2024-01-02,"Hello, you; there"\n\n2024-01-03,007\n\n2024-01-04,NA\n\n2024-01-05,question\n',
        ',review\n0,"Hello, you; there"\n1,007\n2,NA\n3,question',
        'Survey\ntext\n"Hello, you; there"\n007\nNA\nquestion\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_same_cells(tmp_path, content):
    assert documents(write(tmp_path / "a. CSV ", content)) == TEXTS


def test_leading_spaces_are_text_unless_the_whole_table_has_them(tmp_path):
    assert documents(write(tmp_path / "a.csv", "id,text\n1, a\n2, b\n")) == [" a", " b"]
    assert documents(write(tmp_path / "a.csv", "id, text\n1,a\n2, b\n")) == ["a", " b"]


def test_a_title_is_counted_and_a_named_column_finds_its_header(tmp_path):
    dropped = Counter()
    path = write(tmp_path / "a.csv", "Export\nMade on,Monday\nid,My Notes,kind\n" + BODY)
    assert documents(path, dropped=dropped, column="my notes") == TEXTS
    assert dropped == {"title above the header": 2}


@pytest.mark.parametrize("before", [0, 300])
def test_quotes_in_an_unquoted_tsv_stay_text(tmp_path, before):
    texts = ["word " * 200] * before + ['"Unclosed', "plain", '"Yes," she said', '"Whole"']
    assert documents(write(tmp_path / "a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in texts))) == texts


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_cell_may_be_longer_than_the_sample_and_the_csv_modules_own_limit(tmp_path, delimiter):
    text = 'a "long" line\n' * 100_000
    content = f'id{delimiter}text\n1{delimiter}"' + text.replace('"', '""') + '"\n'
    assert documents(write(tmp_path / "a.csv", content)) == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"two\nlines"\n2,Hello, you\n3,c\n', "line 4: the header has 2 columns, but this row has 3"),
        ("id,text\n1,a\n2\n3,c\n", "line 3: the header has 2 columns, but this row has 1 "),
        ('id,text\n1,a\n2,"open\n3,c\n', "line 3: a quote is never closed"),
        ('text\na\n"open\nc\n', "line 3: a quote is never closed"),
        ('id,text\n1,"a "b" c"\n', "line 2: .*not doubled"),
        ("1,Good film\n2,Bad film\n", "line 1: this row looks like data"),
        ("It was a good film\nIt was not\n", "line 1: this row looks like data"),
        ("ham,hello\nspam,buy\nham,bye\n", "line 1: this row looks like data"),
        ("語" * 99, "line 1: this row looks like data"),
        ("text,Text\na,b\n", "line 1: 2 columns are called text"),
    ],
)
def test_a_broken_table_gets_its_file_and_line(tmp_path, content, message):
    with pytest.raises(UserError, match=f"a.csv, {message}"):
        documents(write(tmp_path / "a.csv", content))


@pytest.mark.parametrize("cell", ["a" * 101, '"' + 'a ""line"" here\n' * 9 + '"'], ids=["one line", "many lines"])
def test_a_cell_past_the_limit_is_refused(tmp_path, monkeypatch, request, cell):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit()))
    monkeypatch.setattr("lm_lightning.data.readers.tables.MAX_RECORD", 100)
    with pytest.raises(UserError, match="line 3: the record is longer than the limit"):
        documents(write(tmp_path / "a.csv", f"id,text\n1,short\n2,{cell}\n"))


def test_a_real_table_reads_as_the_csv_module_reads_it(shared):
    path = shared / "data/finetune/banking77_test.csv"
    assert documents(path) == [row["text"] for row in csv.DictReader(io.StringIO(path.read_text("utf-8")))]


def test_lines_are_counted_through_a_cell_of_several_blocks(tmp_path):
    with pytest.raises(UserError, match=r"line 400003: .*this row has 3"):
        documents(write(tmp_path / "a.csv", 'id,text\n1,"' + "some words\n" * 400_000 + '"\n2,a,b\n'))
