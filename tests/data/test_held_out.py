"""What is held out, and what the header says about it."""

import lzma
import shutil
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lm_lightning.data import FineWeb, LocalText, MixedStream
from lm_lightning.errors import UserError
from lm_lightning.tokenization import ReducedTokenizer
from lm_lightning.training.run.folder import split_report
from tests.data.corpora import one_pass, prose, windows, write, write_folder, write_records

SETTINGS = {"tokenizer": "bytes", "seq_len": 16}


@pytest.fixture(autouse=True)
def scratch(small_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def local(*paths, **options):
    return LocalText(*paths, **SETTINGS | options)


def warnings_of(corpus):
    return "\n".join(corpus.warnings())


@pytest.mark.parametrize("as_records", [False, True])
def test_short_notes_beside_two_books_are_mostly_trained_on(as_records):
    notes, books = [f"# Note\n{prose(number, 3)}" for number in range(30)], [prose(100, 400), prose(101, 400)]
    for number, text in enumerate([] if as_records else notes + books):
        write(f"notes/{number}.md", text)
    path = write_records(Path("notes.jsonl"), notes + books) if as_records else "notes"
    held_out = list(local(path).held_out_text())
    assert sum(text in notes for text in held_out) <= 5
    assert as_records or all(any(len(text) > 2000 and book.endswith(text) for text in held_out) for book in books)


def test_the_header_says_what_is_trained_on_held_out_and_left_out():
    texts = [prose(number, 2) for number in range(30)]
    write_records(Path("notes/a.jsonl"), [*texts, "short", " "])
    write("notes/photo\x1b[2J.png", "\0")
    corpus = local("notes", min_chars=20)
    assert corpus.summary().splitlines() == [
        f"notes, {27 * 121:,} tokens, column text",
        "held out: a fixed set of documents, 360 bytes in 3 documents",
        "left out: 1: shorter than 20 characters; 1: no text; 1 passed over (photo\ufffd[2J.png)",
    ]
    assert not warnings_of(corpus)


def test_a_lopsided_corpus_is_warned_of():
    write_records(Path("rows.jsonl"), [prose(number, 1 + (number < 10)) for number in range(100)])
    assert "of the rows of rows.jsonl are left out (shorter than 100" in warnings_of(local("rows.jsonl", min_chars=100))
    assert "80% of a.txt is held out" in warnings_of(local(write("a.txt", prose(0, 10)), write("b.txt", prose(1, 40))))
    write("papers/readme.txt", prose(0, 10))
    write("papers/thesis.pdf", "%PDF\0" * 10_000)
    assert "passed over (50 kB) are larger than" in warnings_of(local("papers"))


@pytest.mark.parametrize("kind", ["tail", "middle", "crlf", "rows"])
def test_validation_text_inside_the_training_text_is_warned_of(kind, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.sources.collection.WHOLE_CHARS", 100)  # too long to be dropped as a copy
    text, validation = prose(0, 600), prose(1)
    write("text/val.txt", validation)
    write("text/train.txt", text)
    assert not warnings_of(local("text"))
    if kind == "rows":
        write_records(Path("text/more.jsonl"), [validation[start : start + 900] for start in range(0, 6000, 900)])
    elif kind == "crlf":
        write("text/copy.txt", validation.replace("\n", "\r\n"))
    else:
        write("text/train.txt", text + validation + (text if kind == "middle" else ""))
    assert "validation text of text is also in the training text" in warnings_of(local("text"))


def test_the_end_of_a_text_too_large_to_read_is_still_compared(monkeypatch):
    monkeypatch.setattr("lm_lightning.data.text.survey.READ_BYTES", 4000)
    monkeypatch.setattr("lm_lightning.data.text.shards.BATCH_CHARS", 1000)
    text = prose(0, 2000)
    corpus = local(write("train.txt", text), write("val.txt", text[-1500:]))
    assert "also in the training text" in warnings_of(corpus) and not corpus.bookmark.trained_text.complete


def test_a_report_marks_a_partial_score_and_compresses_the_same_text():
    text = prose(1)
    paths = write("a.txt", prose(0, 400)), write("b.txt", text)
    whole, cut = split_report(local(*paths), "validation"), split_report(local(*paths, val_bytes=600), "validation")
    assert (whole["partial"], cut["partial"]) == (False, True)
    assert whole["xz_bpb"] == 8 * len(lzma.compress(text.encode(), preset=9)) / 6000
    assert cut["xz_bpb"] == 8 * len(lzma.compress(text[:600].encode(), preset=9)) / 600
    for limit, partial in [(1, True), (0.5, True), (1.0, False), (1000, False)]:
        corpus = local(*paths)
        corpus.trainer = Trainer(accelerator="cpu", logger=False, limit_val_batches=limit)
        assert split_report(corpus, "validation")["partial"] is partial


def test_weights_with_a_reduced_vocabulary_say_what_new_text_costs(caplog):
    def start(corpus, tokenizer):
        corpus.adopt(tokenizer, None)
        corpus.trainer = Trainer(accelerator="cpu", logger=False)
        caplog.clear()
        corpus.train_dataloader()
        return caplog.text

    first, second = write("a.txt", prose(0).upper() + prose(1)), write("b.txt", prose(2).upper())
    full = local(first, tokenizer="bpe:400").tokenizer
    reduced = local(write("c.txt", prose(3)), reduce_vocab=True)
    assert not start(local("c.txt", reduce_vocab=True), reduced.tokenizer)
    assert "--data.reduce_vocab false cannot undo" in start(local("c.txt"), reduced.tokenizer)
    lower_case = ReducedTokenizer(full, full.encode(prose(1)))
    spelled = start(local(second, reduce_vocab=True), lower_case)
    assert f"takes 5,400 tokens where {full.name} needs {len(full.encode(prose(2).upper()[:5400])):,}" in spelled
    assert "--data.reduce_vocab true has no effect" in start(local(second, reduce_vocab=True), full)


def test_a_mixture_resumes_from_moved_folders_under_its_first_names():
    write_folder(Path("a"), 1, 30, "a")
    write_folder(Path("position"), 1, 30, "b")
    corpus = MixedStream([{"path": "a"}, {"path": "position"}], **SETTINGS)
    windows(corpus, 2)
    state, expected = corpus.state_dict(), windows(corpus, 2)
    shutil.move("a", "elsewhere")
    moved = MixedStream([{"path": "elsewhere/"}, {"path": "position"}], **SETTINGS)
    moved.load_state_dict(state)
    assert moved.source_names == ["a", "position-2"] and windows(moved, 2) == expected
    for sources, message in [
        ([{"path": "position"}, {"path": "elsewhere"}], "text of position is not"),
        ([{"path": "elsewhere", "weight": 2}, {"path": "position"}], "shares"),
        ([{"path": "elsewhere"}], "started on the sources a, position-2"),
    ]:
        with pytest.raises(UserError, match=message):
            MixedStream(sources, **SETTINGS).load_state_dict(state)


def test_a_large_text_on_the_hub_is_held_out_without_fetching_all_of_it(hub, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.sources.hub.PART_BYTES", 300_000)
    text = "".join(f"This is line {number} of the book.\n" for number in range(50_000))
    hub.publish("me/book", {"book.txt": text.encode()})
    corpus = FineWeb("me/book", val_bytes=150, **SETTINGS)
    (held_out,) = corpus.held_out_text()
    assert len(held_out) == 150 and 0 < text.index(held_out) < len(text) / 2
    assert Counter(one_pass(corpus).replace("|", "")) == Counter(text.replace(held_out, ""))
