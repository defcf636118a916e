"""No command reports a score of text that the weights were trained on, and none refuses text that they were not."""

import csv
import json
import logging
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer

from lm_lightning import checkpoint, load, storage
from lm_lightning.data import Chat, FineWeb, LocalText, MixedStream, fingerprints, state
from lm_lightning.data.fingerprints import TrainedText
from lm_lightning.data.leaks import check_held_out
from lm_lightning.errors import UserError
from lm_lightning.models import GCLM
from tests.data.corpora import prose, write, write_folder, write_records
from tests.finetune.chats import exchange, write_rows
from tests.runs import ROOT, result, run, tiny

FORMATS = ROOT / "tests/formats"
SETTINGS = {"tokenizer": "bytes", "seq_len": 16}
REFUSED = r"About \d+% of the validation text of .* is also training text"
ALLOW = ("--allow_trained_text", "true")
BYTES = ("--data.tokenizer", "bytes")


@pytest.fixture(autouse=True)
def scratch(small_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def local(*paths, **options):
    return LocalText(*paths, **SETTINGS | options)


def chat(*paths, **options):
    return Chat(*paths, tokenizer="bytes", seq_len=4096, **options)


def record(corpus):
    """What a checkpoint of a run on this corpus knows."""
    return state.trained_text({"AnyCorpus": json.loads(json.dumps(corpus.state_dict()))})


def share(corpus, trained, **options):
    return check_held_out(corpus, "validation", trained, **options)


def write_chats(name, pairs, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return write_rows(Path(name), [{"messages": opening + exchange(*pair)} for pair in pairs])


def labelled(start, stop):
    """Rows of about 65 bytes, whose three answers repeat."""
    return [(prose(number, 1).strip(), f"label_{number % 3}") for number in range(start, stop)]


def fit(run_dir, path, *extra, steps=1):
    run(*tiny(run_dir, path, "--sample_tokens", 0, *extra, steps=steps))
    return result(run_dir)


def validate(run_dir, *extra):
    run("validate", "--ckpt_path", run_dir, "--output", "scores.json", *extra)
    return json.loads(Path("scores.json").read_text())


@given(st.text("abcé水 \n", max_size=99), st.text("abcé水 \n", max_size=99), st.integers(0, 9))
def test_a_passage_has_the_same_fingerprints_wherever_it_stands(before, after, seed):
    def of(*texts):
        return set(fingerprints.of_passages([fingerprints.squeeze(text) for text in texts]).tolist())

    text = prose(seed, 20)
    assert len(of(text)) > 30 and of(text) <= of(before + text.replace("\n", "\r\n") + after)
    assert of(text, prose(10, 20), "x") == of(text) | of(prose(10, 20))
    assert not of(text) & of(prose(10, 20))


def test_a_run_scores_its_own_held_out_text_and_no_more_wherever_the_file_is():
    trained = record(local(write("book.txt", prose(0)), val_bytes=200))
    Path("book.txt").rename("moved.txt")
    for val_bytes in (200, 50):
        assert share(local("moved.txt", val_bytes=val_bytes), trained) == 0
    with pytest.raises(UserError, match=REFUSED):
        share(local("moved.txt"), trained)


def test_trained_text_is_refused_under_any_name_and_other_text_is_not():
    notes = [prose(number, 10) for number in range(30)]
    for number, text in enumerate(notes):
        write(f"notes/{number}.txt", text)
    trained, other = record(local("notes")), write("other.txt", prose(100))
    seen = [text for text in notes if text not in set(local("notes").held_out_text())]
    lines = sorted("".join(seen).splitlines())[:50]

    assert share(local("notes"), trained) == share(local(other), trained) == share(local("notes", other), trained) == 0
    for paths in [
        (write("one.txt", "".join(seen)),),
        (other, "notes"),
        (other, write("windows.txt", seen[0].replace("\n", "\r\n"))),
        (other, write("repeated.txt", seen[0] * 3)),
        (other, write("sorted.txt", "\n".join(lines))),
        (other, write_records(Path("lines.jsonl"), lines)),
        (other, write_records(Path("rows.jsonl"), [seen[1], prose(101, 10)] * 10)),
    ]:
        with pytest.raises(UserError, match=REFUSED):
            share(local(*paths), trained)
    half = local(other, write("half.txt", "".join(seen[:10]) + prose(101)))
    assert share(half, trained, allow=True) == pytest.approx(0.5, abs=0.1)


def test_a_licence_in_every_document_is_no_leak():
    corpus = local(write_records(Path("code.jsonl"), [prose(99, 40) + prose(number, 5) for number in range(30)]))
    assert share(corpus, record(corpus)) < 0.05


def test_a_sample_of_fingerprints_stands_for_a_larger_text_and_says_when_it_cannot(monkeypatch):
    monkeypatch.setattr(fingerprints, "SKETCH_SIZE", 400)
    text, other = prose(0, 2000), write("other.txt", prose(1))
    trained = record(local(write("book.txt", text)))
    Path("book.txt").unlink()
    mixed = local(other, write("val.txt", text[:30_000] + prose(2, 500)))
    assert share(mixed, trained, allow=True) == pytest.approx(0.5, abs=0.12)
    assert share(local(other, write("long.txt", prose(2, 500))), trained) == 0
    assert share(local(other, write("short.txt", prose(2, 10))), trained) is None


def test_a_runs_own_validation_text_is_checked_exactly_however_large_its_sources_are(monkeypatch):
    monkeypatch.setattr(fingerprints, "SKETCH_SIZE", 40)
    sources = [{"path": write(f"{number}.txt", prose(number, 300))} for number in range(8)]
    sources[0]["validation_path"] = write("copy.txt", prose(1, 300)[3000:3300])
    corpus = MixedStream(sources, **SETTINGS)
    with pytest.raises(UserError, match=r"About 100% of the validation text of copy\.txt"):
        share(corpus, corpus.bookmark.trained_text)


def test_a_record_stays_bounded_and_knows_every_generation(monkeypatch):
    monkeypatch.setattr(fingerprints, "SKETCH_SIZE", 200)
    texts, trained = [prose(number, 50) for number in range(20)], TrainedText()
    for number, text in enumerate(texts):
        corpus = local(write(f"{number}.txt", text))
        corpus.bookmark.inherited = trained
        trained = record(corpus)
    assert len(json.dumps(trained.dump())) < 7 * 200 * 11
    assert all(trained.share_of_documents([text]) > 0.7 for text in texts)
    assert not trained.share_of_documents([prose(20, 500)])


def test_a_source_that_was_not_read_whole_is_scored_only_on_the_text_that_its_run_held_out(hub, monkeypatch):
    streamed = record(FineWeb(val_bytes=600, **SETTINGS))
    assert share(FineWeb(val_bytes=600, **SETTINGS), streamed) is None
    assert share(local(write("book.txt", prose(0))), streamed) is None
    for change in ({"val_bytes": 3000}, {"val_bytes": 600, "min_chars": 200}):
        with pytest.raises(UserError, match="may have been trained on"):
            share(FineWeb(**SETTINGS | change), streamed)

    monkeypatch.setattr("lm_lightning.data.text.survey.READ_BYTES", 100)
    monkeypatch.setattr("lm_lightning.data.text.shards.BATCH_CHARS", 100)
    large = record(local(write_folder(Path("large"), 8, 10), val_bytes=400))
    assert share(local("large", val_bytes=400), large) is None
    with pytest.raises(UserError, match=r"trained on|training text"):
        share(local("large"), large)


@pytest.mark.parametrize(
    ("pairs", "system"),
    [
        (labelled(0, 60), None),
        (labelled(0, 60), "Name the intent of the message."),
        ([(f"{number}?", f"{number + 1}") for number in range(60)], None),
        ([(f"Gate {number}?", prose(number, 4)) for number in range(60)], prose(99, 5)),
    ],
)
def test_a_file_is_known_whether_it_is_read_as_text_or_as_conversations(pairs, system):
    seen, unseen = write_chats("seen.jsonl", pairs[:40], system), write_chats("unseen.jsonl", pairs[40:], system)
    other = write_chats("other.jsonl", [(prose(100, 2), "a"), (prose(101, 2), "b")])
    for trained in (record(local(seen, other)), record(chat(seen, other))):
        for corpus in (local, chat):
            assert share(corpus(other, unseen), trained) < 0.05
            with pytest.raises(UserError, match=REFUSED):
                share(corpus(other, seen), trained)


@pytest.mark.parametrize(
    "row",
    [
        lambda n: (f"{prose(99, 20)}{n}?", f"label_{n % 3}"),
        lambda n: (f"{n}?{prose(99, 20)}", f"label_{n % 3}"),
        lambda n: (f"{prose(n % 20, 20)}Question {n}?", f"Answer {n}"),
        lambda n: (f"Question {n}?", prose(n % 20, 20)),
    ],
    ids=["instruction before", "instruction after", "shared passages", "stock answers"],
)
def test_what_different_conversations_share_is_no_leak(row):
    seen = write_chats("seen.jsonl", map(row, range(40)))
    for count in (1, 10):
        corpus = chat(seen, write_chats("unseen.jsonl", map(row, range(40, 40 + count))))
        assert share(corpus, corpus.bookmark.trained_text) == 0


def test_a_farewell_that_ends_every_dialogue_is_no_leak():
    rows = [exchange(*pair) + exchange("Thanks!", "You are welcome.") for pair in labelled(0, 20)]
    corpus = chat(write_rows(Path("chats.jsonl"), [{"messages": row} for row in rows]))
    assert share(corpus, corpus.bookmark.trained_text) == 0


def test_banking77_is_told_from_its_held_out_tenth_in_either_reading(shared):
    with (shared / "data/finetune/banking77_test.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    parts = {"a.csv": [row for n, row in enumerate(rows) if n % 10], "b.csv": rows[::10], "c.csv": rows[1::100]}
    for name, part in parts.items():
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *part])

    def labels(*paths):
        return chat(*paths, prompt_column="text", response_column="category")

    for trained in (record(local("a.csv")), record(labels("a.csv"))):
        for corpus in (local, labels):
            assert share(corpus("c.csv", "b.csv"), trained) < 0.05
            assert share(corpus("b.csv", "c.csv"), trained, allow=True) > 0.75


def test_the_fingerprints_of_version_2_are_used():
    saved = json.loads((FORMATS / "data_position_v2.json").read_text())
    some = local(write("other.txt", prose(0)), write_records(Path("b.jsonl"), saved["documents"][:8]))
    assert share(some, state.trained_text({"LocalText": saved["state"]}), allow=True) > 0.5

    trained = state.trained_text(storage.read_checkpoint(FORMATS / "run-2"))
    story = (FORMATS / "run-2/story.txt").read_text(encoding="utf-8")
    assert trained.share_of_documents([story[:1000]]) == 1 and trained.share_of_documents([prose(0)]) == 0


def test_a_checkpoint_without_fingerprints_scores_its_moved_text_but_not_a_changed_one():
    story = (FORMATS / "run-1/story.txt").read_text(encoding="utf-8")
    scores = validate(FORMATS / "run-1", "--data.path", write("moved.txt", story))
    assert scores["val/bpb"] == pytest.approx(result(FORMATS / "run-1")["val/bpb"], rel=1e-5)
    assert scores["trained_share"] is None
    with pytest.raises(UserError, match="may have been trained on"):
        validate(FORMATS / "run-1", "--data.path", write("story.txt", story[:1000]))


def test_fit_refuses_a_copied_validation_file_or_marks_its_score(caplog):
    write("notes/train.txt", prose(0))
    write("notes/val.txt", prose(0)[-600:])
    with pytest.raises(UserError, match=REFUSED):
        fit("run", "notes")
    assert not Path("run").exists()
    with pytest.raises(UserError, match=REFUSED):
        run("compare", "configs/gpt.yaml", "--max_tokens", 99, "--output", "table", "--data.path", "notes", *BYTES)

    assert fit("run", "notes", *ALLOW)["trained_share"] == fit("run", "notes", steps=2)["trained_share"] == 1
    with pytest.raises(UserError, match=REFUSED):
        validate("run")
    assert validate("run", *ALLOW)["trained_share"] == 1
    assert caplog.text.count("This is not a held-out score: about 100%") == 3


def test_the_text_of_every_ancestor_counts_after_init_from_and_a_branch():
    first, seen = write("a.txt", prose(0)), write("seen.txt", prose(0)[:1500])
    fit("first", first)
    assert fit("second", write("b.txt", prose(1)), "--model.init_from", "first")["trained_share"] == 0
    fit("branch", "b.txt", "--model.init_from", "first", "--ckpt_path", "second", steps=2)
    with pytest.raises(UserError, match=REFUSED):
        fit("third", "b.txt", "--model.init_from", "branch", "--data.validation_path", seen)
    with pytest.raises(UserError, match=REFUSED):
        validate("branch", "--data.validation_path", seen)
    assert fit("again", first, "--model.init_from", "branch")["trained_share"] == 0
    checkpoint.save(load("first"), "bare.ckpt")
    assert fit("unknown", "b.txt", "--model.init_from", "bare.ckpt")["trained_share"] is None

    model, corpus = GCLM(**load("first").settings() | {"init_from": "first"}), local("b.txt")
    Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False).fit(model, corpus)
    assert record(corpus).share_of_documents([prose(0)[:1500]]) == 1


def test_generate_writes_its_texts_but_gives_no_exact_match_on_the_training_file(caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    seen, unseen = write_chats("seen.jsonl", labelled(0, 20)), write_chats("unseen.jsonl", labelled(20, 25))
    window = ("--data.seq_len", 128)
    fit("run", None, "--config", "configs/data/chat.yaml", "--data.path", seen, "--data.tokenizer", "bytes", *window)

    def generate(prompts, *extra):
        caplog.clear()
        run("generate", "--ckpt_path", "run", "--prompts", prompts, "--max_new_tokens", 1, "--output", "out", *extra)
        return caplog.text

    said = generate(seen)
    assert "No exact match" in said and "Exact match:" not in said and len(Path("out").read_text().splitlines()) == 20
    assert "Exact match: 0 of 20 (0.0%). This is not a held-out score" in generate(seen, *ALLOW)
    assert "Exact match: 0 of 5 (0.0%)\n" in generate(unseen)


def test_exchanges_that_are_repeated_under_many_system_prompts_count_as_trained():
    pairs = [
        [{"role": "user", "content": f"Lock {n}?"}, {"role": "assistant", "content": f"{n * 79}"}] for n in range(12)
    ]
    rows = [{"messages": [{"role": "system", "content": f"Be {name}."}, *pair]} for name in range(25) for pair in pairs]
    corpus = chat(write("personas.jsonl", "\n".join(map(json.dumps, rows))))
    with pytest.raises(UserError, match=REFUSED):
        share(corpus, record(corpus))


def test_a_stored_chat_run_recognises_its_questions():
    trained = state.trained_text(storage.read_checkpoint(FORMATS / "run-2-lora"))
    own = chat(str(FORMATS / "run-2-lora/colours.jsonl"))
    train, validation = own.conversations("train"), own.conversations("validation")
    assert trained.share_of_exchanges(own.text.exchanges("train"), train.keys) == 1
    assert trained.share_of_exchanges(own.text.exchanges("validation"), validation.keys) is None
