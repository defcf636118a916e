import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_lightning.data import FineWeb, SourceUnavailable
from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, spans, write

TEXTS = [f"Text é {n} " * 9 for n in range(100)]
NAMES = ["a.parquet", "stream.arrow", "file.feather"]


def save(path, table, rows=10):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(str(path), table.schema) as writer:
            writer.write_table(table, rows)
    return path


def on_hub(hub, name, content):
    hub.publish("me/mine", {name: content})
    return FineWeb("me/mine", retry_seconds=0).text.collections[0]


def texts_of(files, spans):
    return [passage.text for span in spans for passage in files.read(span, Counter())]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string()), pa.binary()])
def test_every_type_of_text_column_gives_every_row_once(tmp_path, name, kind):
    column = pa.array([None, " \n", *TEXTS]).cast(kind)
    path = save(tmp_path / name, pa.table({"url": ["u"] * 102, "text": column, "score": [1] * 102}))
    assert len(spans(path, 1)) == 11
    for target, settings in [(1, {}), (2500, {}), (1 << 30, {"score_column": "score", "min_score": 0})]:
        dropped = Counter()
        assert documents(path, target, dropped, **settings) == TEXTS
        assert dropped == {"no text": 2}


def test_only_the_needed_columns_and_row_groups_are_fetched(hub, tmp_path):
    pages = [random.Random(n).randbytes(15_000).hex() for n in range(100)]
    table = pa.table({"text": pages, "rollout_results": [[{"text": text}] for text in TEXTS]})
    content = save(tmp_path / "a.parquet", table).read_bytes()
    files = on_hub(hub, "a.parquet", content)
    span = files.spans("a.parquet")[3]
    assert texts_of(files, [span]) == TEXTS[60:80]
    assert hub.sent < 100_000 < len(content) / 5


@pytest.mark.parametrize("name", NAMES)
def test_an_outage_is_not_taken_for_a_damaged_file(hub, tmp_path, monkeypatch, name):
    monkeypatch.setattr("lm_lightning.data.sources.hub_reading.BLOCK_BYTES", 30_000)
    texts = [random.Random(n).randbytes(1000).hex() for n in range(100)]
    files = on_hub(hub, name, save(tmp_path / name, pa.table({"text": texts})).read_bytes())
    found = files.spans(name)
    hub.outage = 503
    with pytest.raises(SourceUnavailable):
        texts_of(files, found)
    hub.outage = None
    assert texts_of(files, found) == texts


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_a_users_error_and_not_one_to_retry(hub, tmp_path, name):
    content = save(tmp_path / name, pa.table({"text": TEXTS})).read_bytes()
    for damaged in (content[:-100], content[:4] + b"\xfe" * 2000 + content[2004:], b"words"):
        with pytest.raises(UserError, match=f"{name} cannot be read as"):
            documents(write(tmp_path / name, damaged))
        files = on_hub(hub, name, damaged)
        with pytest.raises(UserError, match=f"{name} cannot be read as"):
            texts_of(files, files.spans(name))


def test_bytes_that_are_not_utf8_are_refused(tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        documents(save(tmp_path / "a.parquet", pa.table({"text": [b"caf\xe9"]})))


def test_a_real_file_reads_as_pyarrow_reads_it(shared):
    path = shared / "data/web/fineweb_10.parquet"
    assert documents(path) == pq.read_table(path)["text"].to_pylist()
