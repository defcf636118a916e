"""Files laid out as on the real Hub: huge row groups, one large .json.gz, large footers, a folder per config."""

import gzip
import io
import pickle
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.data import FineWeb, MixedStream, Source, WikiText
from lm_lightning.data.readers import Passage, columnar
from lm_lightning.data.sources import hub as hub_files
from lm_lightning.data.sources import hub_reading
from lm_lightning.data.sources.collection import Span
from lm_lightning.data.text.shards import ShardStore
from lm_lightning.errors import UserError
from tests.data.corpora import as_rank, numbers, one_pass, settle, windows
from tests.data.hub import document, json_gz, parquet, wikitext_rows

SETTINGS = {"tokenizer": "bytes", "seq_len": 200, "shuffle_documents": 25, "val_bytes": 600}


def rows(count, tag="doc", words=30):
    return [{"text": document(tag, number, words), "score": number % 3} for number in range(count)]


def padded(rows):
    """Add an unused column, so that the last 64 KB of a Parquet file, which come with its footer, are not all of it."""
    return [row | {"html": random.Random(n).randbytes(300_000 // len(rows))} for n, row in enumerate(rows)]


def arrow(rows):
    file, table = io.BytesIO(), pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 100)
    return file.getvalue()


LARGE_FILES = {
    "one_group.parquet": lambda rows: parquet(rows, len(rows), use_dictionary=False, write_batch_size=100),
    "three_groups.parquet": lambda rows: parquet(padded(rows), len(rows) // 3 + 7, write_batch_size=100),
    "rows.json.gz": json_gz,
    "rows.jsonl": lambda rows: gzip.decompress(json_gz(rows)),
    "rows.csv": lambda rows: ("text,score\n" + "".join(f"{row['text']},{row['score']}\n" for row in rows)).encode(),
    "rows.arrow": arrow,
}


@pytest.mark.parametrize("name", LARGE_FILES)
def test_a_pass_reaches_all_of_a_large_file_and_downloads_it_once(hub, monkeypatch, name):
    monkeypatch.setattr(hub_reading, "BLOCK_BYTES", 8000)
    hub.publish("me/large", {name: LARGE_FILES[name](rows(150))})
    corpus = FineWeb("me/large", score_column="score", min_score=1, num_workers=3, **SETTINGS)
    trained, held_out = numbers(one_pass(corpus), "doc"), numbers("".join(corpus.held_out_text()), "doc")
    assert trained == [number for number in range(150) if number % 3 and number not in held_out]
    order = corpus.text.orders[0]
    shards = [order.store.get(part) for part in order.collection.all_parts()]
    assert max(shard.counts.bytes for shard in shards) < 3 * hub_files.PART_BYTES
    assert sum(shard.counts.dropped["score below the minimum"] for shard in shards) == 50
    assert set(Counter(hub.downloads).values()) == {1}


def test_a_pass_reaches_the_end_of_a_file_that_unpacks_to_far_more_than_expected(hub):
    text = [{"text": document("doc", number) + " again" * 5000} for number in range(30)]
    data = gzip.compress(gzip.decompress(json_gz(text)))
    assert 30 * 30_000 > 100 * len(data) > 100 * hub_files.PART_BYTES
    hub.publish("me/large", {"train.json.gz": data, "validation.json.gz": json_gz(rows(2, "val"))})
    assert numbers(one_pass(FineWeb("me/large", **SETTINGS)), "doc") == list(range(30))


@pytest.mark.parametrize("name", ["one_group.parquet", "rows.json.gz", "book.txt"])
def test_three_steps_fetch_under_a_third_of_one_large_file(hub, monkeypatch, name):
    monkeypatch.setattr(hub_files, "PART_BYTES", 2**17)
    monkeypatch.setattr(hub_reading, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(columnar, "_BUFFER_BYTES", 2**14)
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 2**16)
    rng = random.Random(0)
    text = [{"text": rng.randbytes(2000).hex(" ", 4)} for _ in range(3600)]
    data = LARGE_FILES.get(name, lambda rows: "\n".join(row["text"] for row in rows).encode())(text)
    hub.publish("me/large", {name: data})
    corpus = FineWeb("me/large", **SETTINGS | {"shuffle_documents": 150, "val_bytes": 15_000})
    corpus.check("fit")
    assert len(windows(corpus, 3)) == 24
    settle()
    assert hub.sent < len(data) / 3


def test_the_first_group_of_long_documents_is_no_larger_than_one_of_web_pages(hub):
    hub.publish("me/books", {"train.parquet": parquet(rows(30, words=4000), 1), "test.parquet": parquet(rows(1))})
    order = FineWeb("me/books", **SETTINGS).text.orders[0]
    assert order.build(windows=1) * 200 < 2 * 25 * 4096


@pytest.mark.parametrize("name", ["three_groups.parquet", "rows.json.gz"])
def test_a_cold_resume_inside_a_large_file_reads_only_that_file_again(hub, tmp_path, name):
    files = {f"{tag}-{name}": LARGE_FILES[name](rows(200, tag)) for tag in "abc"}
    hub.publish("me/large", files | {"validation.json.gz": json_gz(rows(2, "val"))})
    corpus = FineWeb("me/large", **SETTINGS)
    windows(corpus, 38)
    settle()
    resumed = FineWeb("me/large", cache_dir=str(tmp_path / "empty"), num_workers=0, **SETTINGS)
    resumed.load_state_dict(pickle.loads(pickle.dumps(corpus)).state_dict())
    hub.downloads.clear()
    resumed_windows = windows(resumed, 1)
    settle()
    assert len({file for file, span in hub.downloads if span.start == 0 and "validation" not in file}) == 1
    assert resumed_windows + windows(resumed, 20) == windows(corpus, 21)


@given(st.lists(st.integers(0, 4), max_size=40), st.integers(1, 9), st.data())
def test_threads_may_ask_for_sequential_spans_in_any_order(lengths, step, data):
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    items = [
        (start, length, Passage(str(n), True, True))
        for n, (start, length) in enumerate(zip(starts, lengths, strict=True))
    ]
    spans = [Span("file", start, start + step, step, False, "", True) for start in range(0, sum(lengths) + 9, step)]
    entries = sorted({0, *data.draw(st.lists(st.sampled_from(starts or [0]), max_size=3))})
    asked = data.draw(st.lists(st.sampled_from(spans), min_size=1, max_size=12))
    reader = hub_reading.SequentialReader(spans, entries, lambda entry, _: (i[1:] for i in items if i[0] >= entry))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda span: reader.read(span, Counter()), asked))
    assert found == [[passage for start, _, passage in items if span.start <= start < span.stop] for span in asked]


def test_wikitext_in_one_large_row_group_is_read_once(hub):
    lines = {split: wikitext_rows(split, 40) for split in ("train", "validation", "test")}
    tables = {f"wikitext-2-raw-v1/{split}.parquet": [{"text": row} for row in lines[split]] for split in lines}
    hub.publish("Salesforce/wikitext", {name: parquet(table, 1000) for name, table in tables.items()})
    corpus = WikiText(tokenizer="bytes")
    assert one_pass(corpus) == "".join(lines["train"]) + "|"
    assert list(corpus.held_out_text()) == ["".join(lines["validation"])]


def test_ranks_that_share_a_cache_read_each_footer_once_and_stay_far_inside_the_request_limit(hub, monkeypatch):
    """At 4 M tokens/s, five minutes take 600 parts of 8 MB. Here a file has only 10 parts."""
    monkeypatch.setattr(hub_reading, "GAP_BYTES", 0)
    hub.signature_uses, ranks = 10**6, 8
    usage = {"completion_tokens": 1, "prompt_tokens": 2}
    table = [{"text": "page", "rollout_results": [{"text": row["text"], "usage": usage}]} for row in rows(100)]
    data = parquet(padded(table), 5)
    hub.publish("HuggingFaceFW/finephrase", {f"all/{n}.parquet": data for n in range(2)})
    corpora = [MixedStream([Source("HuggingFaceFW/finephrase")], **SETTINGS) for _ in range(ranks)]
    collection = corpora[0].text.collections[0]
    parts = len(list(collection.all_parts()))
    with ThreadPoolExecutor(ranks) as pool:
        assert len(set(pool.map(one_pass, corpora))) == 1
    resolves = sum("/resolve/" in path for path in hub.requests)
    assert parts == 20 and resolves <= 2 * ranks + 1
    assert resolves * 600 / parts < 3000 / 4
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer_bytes = sum(len(span) for file, span in hub.downloads if span.stop > footer and file != "README.md")
    assert footer_bytes == 2 * max(len(data) - footer, hub_reading.TAIL_BYTES)


def test_a_footer_of_many_row_groups_is_downloaded_once(hub):
    data = parquet([row | dict.fromkeys("abcdefghijklmno", 1) for row in padded(rows(80))], 1)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    hub.publish("me/web", {"train.parquet": data, "validation.json.gz": json_gz(rows(2, "val"))})
    assert sorted(numbers(one_pass(FineWeb("me/web", **SETTINGS)), "doc")) == list(range(80))
    footer_bytes = sum(len(span) for _, span in hub.downloads if span.stop > footer)
    assert footer_bytes == len(data) - footer > 2 * hub_reading.TAIL_BYTES


def test_a_part_of_a_plain_column_takes_one_request(hub):
    hub.publish("me/web", {"train.parquet": parquet(padded(rows(100)), 3)})
    collection = FineWeb("me/web", **SETTINGS).text.collections[0]
    spans = collection.spans("train.parquet")
    hub.downloads.clear()
    assert sum(len(list(collection.read(span, Counter()))) for span in spans) == 100
    assert 5 < len(hub.downloads) <= len(spans)


@pytest.mark.parametrize("name", ["small_groups.parquet", "rows.json.gz"])
def test_each_rank_adds_its_own_builders(hub, monkeypatch, name):
    hub.publish("me/web", {name: LARGE_FILES.get(name, lambda rows: parquet(rows, 10))(rows(300))})
    corpora = [as_rank(FineWeb("me/web", num_workers=1, **SETTINGS), rank, 3) for rank in range(3)]
    together, build, builders = threading.Barrier(6, timeout=20), ShardStore._build, []

    def build_together(store, part, write):
        builders.append(store)
        if len(builders) <= together.parties:
            together.wait()
        build(store, part, write)

    monkeypatch.setattr(ShardStore, "_build", build_together)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda corpus: windows(corpus, 1), corpora))
    settle()
    assert list(Counter(builders[:6]).values()) == [2, 2, 2]


def publish_by_language(hub, pattern):
    names = [(language, split) for language in ("de", "en") for split in ("train", "validation")]
    hub.publish("me/many", {pattern.format(*name): parquet(rows(9, "-".join(name))) for name in names})


@pytest.mark.parametrize("pattern", ["{}/{}/0000.parquet", "{}/partial-{}/0000.parquet", "{}/many-{}.parquet"])
def test_without_a_card_a_folder_is_a_config(hub, pattern):
    publish_by_language(hub, pattern)
    corpus = FineWeb("me/many", config="en", **SETTINGS)
    assert numbers(one_pass(corpus), "en-train") == list(range(9)) and one_pass(corpus).count("|") == 9
    assert next(corpus.held_out_text()) == document("en-validation", 0)
    assert one_pass(FineWeb("me/many", config="default", **SETTINGS)).count("|") == 18
    for config, problem in [(None, "folders that are not splits"), ("fr", "no config fr")]:
        with pytest.raises(UserError, match=f"{problem}: set config to one of de, en"):
            FineWeb("me/many", config=config, **SETTINGS).check("fit")


@pytest.mark.parametrize(
    ("names", "config"),
    [(["2023/0", "2024/0"], "2024"), (["data/de/train", "data/en/train"], "data/en"), (["train", "raw/0"], "raw")],
)
def test_folders_that_are_not_splits_are_read_only_when_they_are_chosen(hub, names, config):
    files = [f"{name}.parquet" for name in names]
    hub.publish("me/years", {file: parquet(rows(20)) for file in files})
    with pytest.raises(UserError, match=f"not splits: set config to one of .*{config}, or to default"):
        FineWeb("me/years", **SETTINGS).check("fit")
    assert FineWeb("me/years", config=config, **SETTINGS).text.collections[0].files["train"] == files[1:]
    assert FineWeb("me/years", config="default", **SETTINGS).text.collections[0].files["train"] == sorted(files)


def test_a_run_on_all_folders_resumes_without_a_choice(hub, tmp_path):
    hub.publish("me/years", {f"{year}/0.parquet": parquet(rows(20, year)) for year in ("2023", "2024")})
    started, resumed = FineWeb("me/years", config="default", **SETTINGS), FineWeb("me/years", **SETTINGS)
    windows(started, 1)
    resumed.load_state_dict(started.state_dict())
    assert windows(resumed, 2) == windows(started, 2)


@pytest.mark.parametrize(
    "names", [["data/0", "validation"], ["train/a/0", "train/b/0"], ["data/train/0", "data/val/0"]]
)
def test_splits_and_their_own_folders_need_no_choice(hub, names):
    hub.publish("me/plain", {f"{name}.parquet": parquet(rows(20)) for name in names})
    assert sum(map(len, FineWeb("me/plain", **SETTINGS).text.collections[0].files.values())) == 2
