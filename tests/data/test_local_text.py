import gzip
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_lightning.data import Corpus, LocalText, MixedStream, Source, cache
from lm_lightning.data.text.shards import ShardStore
from lm_lightning.errors import UserError
from lm_lightning.tokenization import load_tokenizer
from lm_lightning.tokenization.plain import ByteTokenizer
from tests.data.corpora import numbers, one_pass, windows, write_folder, write_records
from tests.data.hub import document

pytestmark = pytest.mark.usefixtures("small_parts")
shared_fixtures = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}
SETTINGS = {"tokenizer": "bytes", "seq_len": 16}
PROSE = "\n".join(document("line", number) for number in range(40))


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(PROSE, encoding="utf-8")
    return tmp_path / "book.txt"


@settings(**shared_fixtures)
@given(st.text("ab é水🌍\n", min_size=2, max_size=40), st.integers(1, 400), st.none() | st.integers(4, 500))
def test_a_text_gives_its_last_tenth_up_to_the_limit_and_trains_on_the_rest(tmp_path, phrase, repeats, limit):
    text = f"start {phrase * repeats} end"
    path = Path(tempfile.mkdtemp(dir=tmp_path), "text.txt")
    path.write_text(text, encoding="utf-8")
    corpus = LocalText(str(path), val_bytes=limit, **SETTINGS)
    expected = text[len(text) * 9 // 10 :]
    while limit and len(expected.encode()) > limit:
        expected = expected[1:]
    assert list(corpus.held_out_text()) == [expected]
    parts = corpus.text.collections[0].parts([])
    tokens = np.concatenate([corpus.text.orders[0].store.get(part).tokens for part in parts])
    assert tokens.tolist() == [*text.removesuffix(expected).encode(), 256]


@settings(max_examples=15, **shared_fixtures)
@given(st.lists(st.integers(0, 40), min_size=2, max_size=120).filter(lambda ids: len(set(ids)) > 1), st.booleans())
def test_no_held_out_document_or_copy_of_one_is_trained_on_in_any_source(tmp_path, ids, as_files):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    records = write_records(folder / "records.jsonl", [document("doc", number) for number in ids])
    if as_files:
        (folder / "other").mkdir()
        for number in range(25):
            (folder / f"other/{number}.txt").write_text(document("doc", number), encoding="utf-8")
    else:
        write_folder(folder / "other", 2, 20)
    corpus = MixedStream([Source(records), Source(str(folder / "other"))], **SETTINGS)
    held_out = set(numbers("".join(corpus.held_out_text()), "doc"))
    assert held_out
    assert sorted(numbers(one_pass(corpus, 0), "doc")) == sorted(number for number in ids if number not in held_out)
    assert set(numbers(one_pass(corpus, 1), "doc")) == set(range(25 if as_files else 40)) - held_out


@pytest.mark.parametrize(("books", "index"), [(3, "title\nEmma\nMoby Dick\nUlysses\n"), (20, "")])
def test_books_too_large_to_hold_out_whole_give_their_ends(tmp_path, books, index):
    (folder := tmp_path / "books").mkdir()
    (folder / "index.csv").write_text(index)
    for number in range(books):
        (folder / f"{number}.txt").write_text(document("book", number, 600))
    held_out = list(LocalText(str(folder), val_bytes=400, **SETTINGS).held_out_text())
    assert len(held_out) == books and 300 < len("".join(held_out).encode()) <= 400


def test_a_cache_inside_the_corpus_is_not_part_of_it(tmp_path):
    folder = write_folder(tmp_path / "corpus", 2, 20)
    first, second = (one_pass(LocalText(folder, cache_dir=f"{folder}/cache", **SETTINGS)) for _ in range(2))
    assert first == second


def test_validation_files_are_scored_whole_and_never_trained_on(tmp_path, book):
    folder = Path(write_folder(tmp_path / "text", 1, 20))
    shutil.copy(book, folder / "copy.txt")
    write_records(folder / "test.jsonl", [document("doc", 3)])
    corpus = LocalText(str(folder), validation_path=str(book), **SETTINGS)
    assert list(corpus.held_out_text()) == [PROSE]
    assert list(corpus.held_out_text("test")) == [document("doc", 3)]
    text = one_pass(corpus)
    assert "line" not in text and sorted(numbers(text, "doc")) == [n for n in range(20) if n != 3]
    assert "1 passed over (copy.txt)" in corpus.summary()


def test_the_encoding_of_a_file_changes_no_window(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.sources.local.PART_BYTES", 10**6)
    variants = {
        "clean.txt": PROSE.encode(),
        "windows.TXT": PROSE.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.txt": PROSE.encode("utf-16"),
        "packed.txt.gz": gzip.compress(PROSE.encode()),
    }
    results = []
    for name, data in variants.items():
        (tmp_path / name).write_bytes(data)
        corpus = LocalText(str(tmp_path / name), **SETTINGS)
        results.append((windows(corpus, 3), list(corpus.held_out_text())))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("large", [False, True])
def test_an_edit_invalidates_the_cache_even_with_size_and_time_kept(book, monkeypatch, large):
    if large:
        monkeypatch.setattr(cache, "SMALL_FILE", 0)
        monkeypatch.setattr(cache, "SETTLED_NS", 0)
    assert "river" in one_pass(LocalText(str(book), **SETTINGS))
    status = book.stat()
    book.write_text(PROSE.replace("river", "ocean"), encoding="utf-8")
    os.utime(book, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "river" not in one_pass(LocalText(str(book), **SETTINGS))


def test_an_edit_during_a_run_is_refused_and_not_cached(book):
    corpus = LocalText(str(book), **SETTINGS)
    corpus.check("fit")
    book.write_text(PROSE.replace("river", "streams"), encoding="utf-8")
    with pytest.raises(UserError, match=r"book\.txt changed while it was in use"):
        windows(corpus, 1)
    book.write_text(PROSE, encoding="utf-8")
    assert "streams" not in one_pass(LocalText(str(book), **SETTINGS))


def test_a_broken_record_deep_in_a_corpus_comes_out_of_next_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.sources.local.PART_BYTES", 100_000)
    path = Path(write_folder(tmp_path / "text", 1, 1500), "0.jsonl")
    path.write_text(path.read_text() + '{"text": "cut sho\n')
    write_records(path.with_name("validation.jsonl"), ["held out"])
    loader = iter(LocalText(str(path.parent), **SETTINGS).train_dataloader())
    with pytest.raises(UserError, match=r"^\S*0\.jsonl, line 1501"):
        next(loader)


def test_a_shard_is_built_once_by_those_that_share_a_cache_and_again_if_damaged(tmp_path, monkeypatch, caplog):
    path, built, build = write_folder(tmp_path / "text", 2, 30), [], ShardStore._build
    monkeypatch.setattr(ShardStore, "_build", lambda *args: (built.append(args[1].key), build(*args)))
    with ThreadPoolExecutor(3) as pool:
        (text,) = set(pool.map(lambda _: one_pass(LocalText(path, **SETTINGS)), range(3)))
    assert len(built) == len(set(built)) > 3
    for size, shard in zip([0, 5, 100], tmp_path.glob("cache/v1/shards/*"), strict=False):
        os.truncate(shard, size)
    assert one_pass(LocalText(path, **SETTINGS)) == text
    assert len(built) == len(set(built)) + 3 and "damaged" in caplog.text


def test_ids_above_65535_survive_the_cache(tmp_path):
    class Wide(ByteTokenizer):
        def encode_batch(self, texts):
            return [ids + np.uint32(65535 - ord("a")) for ids in super().encode_batch(texts)]

    tokenizer = Wide()
    tokenizer.vocab_size, tokenizer.eos_id = 100258, 100257
    corpus = LocalText(write_records(tmp_path / "a.jsonl", ["ab" * 8, "ba" * 8, "abba" * 4]), seq_len=16)
    corpus.adopt(tokenizer, None)
    assert {token for row in windows(corpus, 1) for token in row} == {65535, 65536, 100257}


@pytest.mark.parametrize(("where", "expected"), [("before", "|one|two"), ("after", "one|two|"), ("none", "onetwo")])
def test_separators_go_where_they_are_asked_for(tmp_path, where, expected):
    train, validation = write_records(tmp_path / "a.jsonl", ["one", "two"]), write_records(tmp_path / "b.jsonl", ["x"])
    corpus = LocalText(train, validation, tokenizer="bytes", seq_len=2, insert_separator=where)
    assert one_pass(corpus) == expected
    batch = next(iter(corpus.train_dataloader()))
    assert batch["bytes"].tolist() == batch["is_text"].long().tolist() == (batch["targets"] != 256).long().tolist()
    assert one_pass(LocalText(train, validation, tokenizer="bytes", separator_id=10)) == "one\ntwo\n"


def test_fitted_tokenizers_see_only_training_text(tmp_path):
    (tmp_path / "a.txt").write_text("abc " * 900 + "zzzz" * 100)
    reduced = LocalText(str(tmp_path / "a.txt"), reduce_vocab=True, **SETTINGS)
    assert reduced.tokenizer.used_tokens == sorted(b"abc ")
    assert sum(int(batch["bytes"].sum()) for batch in reduced.val_dataloader()) == 400
    trained = LocalText(str(tmp_path / "a.txt"), tokenizer="bpe:300").tokenizer
    assert (len(trained.encode(" abc")), len(trained.encode("zzzz"))) == (1, 4)


def test_an_adopted_tokenizer_wins_and_brings_its_context(book):
    tokenizer = load_tokenizer("bytes")
    for given_len, context, expected in [(None, 128, 128), (None, 8192, 2048), (None, None, 2048), (64, 128, 64)]:
        corpus = LocalText(str(book), seq_len=given_len, tokenizer="no-such-tokenizer", reduce_vocab=True)
        assert corpus.seq_len == (given_len or 512)
        corpus.adopt(tokenizer, context)
        assert (corpus.tokenizer, corpus.seq_len) == (tokenizer, expected)


def test_scoring_tokenises_no_training_text(book, tmp_path):
    corpus = LocalText(str(book), **SETTINGS)
    corpus.setup("validate")
    assert len(list(corpus.val_dataloader())) > 1
    assert not list(tmp_path.glob("cache/v1/shards/*"))


def test_the_built_in_text_is_made_once(monkeypatch):
    calls = []
    monkeypatch.setattr("lm_lightning.data.corpora.builtin_text", lambda: calls.append(1) or PROSE)
    for corpus in (LocalText(**SETTINGS), LocalText(**SETTINGS)):
        assert corpus.text.name == "pydoc" and PROSE.endswith(next(corpus.held_out_text()))
    assert calls == [1]


def test_a_corpus_of_ones_own_only_names_its_sources(book):
    class Book(Corpus):
        def sources(self):
            return [Source(str(book))]

    assert windows(Book(**SETTINGS), 2) == windows(LocalText(str(book), **SETTINGS), 2)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("x/tinyshakespeare/input.txt", "tinyshakespeare"),
        ("my notes/**/*.md", "my-notes"),
        ("c4.jsonl.gz", "c4"),
        ("/", "text"),
    ],
)
def test_a_name_is_telling_and_safe_in_a_folder(path, name):
    assert LocalText(path).text.name == name


@pytest.mark.parametrize(
    ("options", "stage", "message"),
    [
        ({"path": "no/such.txt"}, "fit", "does not exist"),
        ({"path": ""}, "fit", "empty"),
        ({"seq_len": 100_000}, "fit", "one window needs 100,001: .* --data.seq_len"),
        ({"seq_len": 0}, "fit", "--data.seq_len must be above 0"),
        ({"num_workers": -1}, "fit", "--data.num_workers must be 0 or more"),
        ({"separator_id": 257}, "fit", "0 to 256"),
        ({"stride": 17}, "validate", "--data.stride"),
        ({"tokenizer": "bpe:many"}, "fit", "bpe:8192"),
        ({"cache_dir": "book.txt"}, "fit", "--data.cache_dir"),
        ({"path": "one.jsonl"}, "fit", "--data.validation_path"),
        ({}, "test", "no test text: use validate"),
    ],
)
def test_a_mistake_is_named_before_any_long_work(book, monkeypatch, options, stage, message):
    monkeypatch.chdir(book.parent)
    write_records(book.with_name("one.jsonl"), [PROSE])
    with pytest.raises(UserError, match=message):
        LocalText(**{"path": "book.txt"} | SETTINGS | options).check(stage)


def test_an_empty_validation_file_is_named(tmp_path, story):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UserError, match=r"empty\.txt"):
        LocalText(str(story), validation_path=str(tmp_path / "empty.txt"), tokenizer="bytes").check("fit")
