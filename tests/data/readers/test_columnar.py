import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_lightning.data.readers import ReadOptions, read_stream
from lm_lightning.data.readers.columnar import read_groups
from lm_lightning.data.readers.files import split_file
from lm_lightning.errors import UserError
from tests.data.readers.reading import Remote, documents, write

TEXTS = [f"Text é {n} " * 9 for n in range(100)]
NAMES = ["a.parquet", "stream.arrow", "file.feather"]


def save(path, table, rows=10):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(str(path), table.schema) as writer:
            writer.write_table(table, rows)
    return path


def read_remote(file, name):
    return [passage.text for passage in read_stream(file, name, ReadOptions(), Counter())]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string()), pa.binary()])
def test_every_type_of_text_column_gives_every_row_once(tmp_path, name, kind):
    column = pa.array([None, " \n", *TEXTS]).cast(kind)
    path = save(tmp_path / name, pa.table({"url": ["u"] * 102, "text": column, "score": [1] * 102}))
    assert len(split_file(path, ReadOptions(), 1)) == 11
    for target, settings in [(1, {}), (2500, {}), (1 << 30, {"score_column": "score", "min_score": 0})]:
        dropped = Counter()
        assert documents(path, target, dropped, **settings) == TEXTS
        assert dropped == {"no text": 2}


def test_only_the_needed_columns_and_row_groups_are_fetched(tmp_path):
    pages = [random.Random(n).randbytes(5000).hex() for n in range(100)]
    table = pa.table({"text": pages, "rollout_results": [[{"text": text}] for text in TEXTS]})
    file = Remote(save(tmp_path / "a.parquet", table).read_bytes())
    passages = read_groups(file, "a.parquet", range(6, 8), ReadOptions(), Counter())
    assert [passage.text for passage in passages] == TEXTS[60:80]
    assert file.count < 100_000 < len(file.getvalue()) / 5
    assert not file.closed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("failure", [ConnectionResetError("cut"), OSError("cut"), RuntimeError("503")])
def test_a_file_objects_own_errors_pass_unchanged(tmp_path, name, failure):
    content = save(tmp_path / name, pa.table({"text": TEXTS})).read_bytes()
    whole = Remote(content)
    assert read_remote(whole, name) == TEXTS
    for allowance in (0, whole.count // 2, whole.count - 1):
        with pytest.raises(type(failure)) as caught:
            read_remote(Remote(content, failure, allowance), name)
        assert caught.value is failure


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_a_users_error_and_not_one_to_retry(tmp_path, name):
    content = save(tmp_path / name, pa.table({"text": TEXTS})).read_bytes()
    for damaged in (content[:-100], content[:4] + b"\xfe" * 2000 + content[2004:], b"words"):
        with pytest.raises(UserError, match=f"{name} cannot be read as"):
            documents(write(tmp_path / name, damaged))
        with pytest.raises(UserError, match=f"{name} cannot be read as"):
            read_remote(Remote(damaged), name)


def test_bytes_that_are_not_utf8_are_refused(tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        documents(save(tmp_path / "a.parquet", pa.table({"text": [b"caf\xe9"]})))


def test_a_real_file_reads_as_pyarrow_reads_it(shared):
    path = shared / "data/web/fineweb_10.parquet"
    assert documents(path) == pq.read_table(path)["text"].to_pylist()
