"""A stored run continues: exactly if its text reads the same, and never with held-out text on the wrong side."""

import hashlib
import json
import zipfile
from itertools import islice
from pathlib import Path

import pytest

from lm_lightning import UserError
from lm_lightning.data import Chat, FineWeb, LocalText, MixedStream, Recall
from lm_lightning.data.leaks import check_held_out
from lm_lightning.data.state import trained_text
from lm_lightning.migrate import data_state
from lm_lightning.tokenization import load_tokenizer
from tests.data.corpora import prose, windows, write, write_folder, write_records
from tests.finetune.chats import exchange, write_colours, write_rows
from tests.runs import ROOT

FORMATS = ROOT / "tests/formats"
SETTINGS = {"tokenizer": "bytes", "seq_len": 16}


@pytest.fixture(autouse=True)
def scratch(small_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_release_1(corpus, streamed=False):
    """The state that release 1 wrote at this corpus's position."""
    state = corpus.state_dict()
    kept = ("name", "revision", "selection", "cursor", "used", "windows")
    sources = [{key: source[key] for key in kept} | {"streamed": streamed} for source in state["sources"]]
    return {"version": 1, "settings": state["settings"] | {"bos": None}, "sources": sources}


def after_scoring(state, size):
    """The state as it loads from the checkpoint of a run that scored `size` bytes of validation text."""
    run = {"config": {"trainer": {"limit_val_batches": None}, "data": {"class_path": "lm_lightning.data.LocalText"}}}
    migrated = data_state(state, {"lm_lightning": {"results": {"val/bytes": size}}, "lm_lightning_run": run})
    assert data_state(migrated) == migrated
    return migrated


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_position_goes_on_with_the_same_windows(version, caplog):
    saved = json.loads((FORMATS / f"data_position_v{version}.json").read_text())
    path, state = write_records(Path("a.jsonl"), saved["documents"]), saved["state"]
    for _ in ("stored", "stored again"):
        corpus = LocalText(path, **saved["options"])
        corpus.load_state_dict(state)
        state = corpus.state_dict()
        assert windows(corpus, 2) == saved["next_windows"] and not caplog.text


def test_a_run_of_release_1_keeps_its_many_held_out_notes_and_gets_no_bos():
    notes = [f"# Note\n{prose(number, 3)}" for number in range(30)]
    path = write_records(Path("notes.jsonl"), [*notes, prose(100, 400), prose(101, 400)])
    state, tokenizer = as_release_1(LocalText(path, **SETTINGS)), load_tokenizer("bytes")
    tokenizer.bos_id = 1
    for _ in ("stored", "stored again"):
        corpus = LocalText(path, seq_len=16)
        corpus.adopt(tokenizer, None)
        corpus.load_state_dict(state)
        assert sum(text in notes for text in corpus.held_out_text()) > 20
        for loader in (islice(corpus.train_dataloader(), 5), corpus.val_dataloader()):
            assert not any((batch["inputs"] == 1).any() for batch in loader)
        state = corpus.state_dict()


def test_a_stored_run_is_refused_if_other_text_would_be_held_out():
    path = write_folder(Path("text"), 1, 40)
    state, size = as_release_1(LocalText(path, **SETTINGS)), len("".join(LocalText(path).held_out_text()).encode())
    LocalText(path, **SETTINGS).load_state_dict(after_scoring(state, size))
    with pytest.raises(UserError, match=r"could move between training and validation.*init_from"):
        LocalText(path, **SETTINGS).load_state_dict(after_scoring(state, size + 1))


def test_text_that_is_now_cut_in_other_places_starts_its_next_pass_and_says_so_once(monkeypatch, caplog):
    path = write("book.txt", prose(0, 200))
    corpus = LocalText(path, **SETTINGS)
    windows(corpus, 2)
    state = corpus.state_dict()
    monkeypatch.setattr("lm_lightning.data.sources.local.PART_BYTES", 5000)
    resumed = LocalText(path, cache_dir="upgraded", **SETTINGS)
    resumed.load_state_dict(state)
    resumed.load_state_dict(state)
    (position,) = resumed.bookmark.position
    assert (position.cursor.passes, position.used, position.windows) == (1, 0, 16)
    assert caplog.text.count("book.txt now reads differently") == 1


def test_a_stream_of_release_1_starts_its_next_pass_if_it_holds_out_the_same_text(hub, caplog):
    first, corpus = (FineWeb(val_bytes=600, **SETTINGS) for _ in range(2))
    state, size = as_release_1(first, streamed=True), len("".join(first.held_out_text()).encode())
    corpus.load_state_dict(after_scoring(state, size))
    assert corpus.bookmark.position[0].cursor.passes == 1 and "its next pass starts here" in caplog.text


def test_a_stream_of_release_1_whose_large_files_now_give_other_validation_text_is_refused(hub):
    with zipfile.ZipFile(FORMATS / "stream_v1.zip") as archive:
        files = {name.removeprefix("dataset/"): archive.read(name) for name in archive.namelist() if "dataset/" in name}
        run = json.loads(archive.read("run.json"))
    hub.publish("me/stored", files)
    assert list(FineWeb("me/stored", "default", **run["options"]).held_out_text()) != run["held_out"]
    for state in (run["state"], after_scoring(run["state"], len("".join(run["held_out"]).encode()))):
        with pytest.raises(UserError, match="init_from"):
            FineWeb("me/stored", **run["options"]).load_state_dict(state)


def test_a_stored_chat_run_is_scored_only_on_answers_that_it_did_not_train_on(caplog):
    def key(messages):
        prompts = json.dumps([each["content"].casefold().split() for each in messages[::2]])
        return int.from_bytes(hashlib.sha256(prompts.encode()).digest()[:7], "big")

    dialogues = [exchange(f"Job {n}?", f"{n}.0") + exchange(f"And then, in job {n}?", f"{n}.1") for n in range(100)]
    rows = sorted((dialogue[:end] for dialogue in dialogues for end in (2, 4)), key=key)
    path = write_rows(Path("a.jsonl"), [{"messages": row} for row in rows])
    untrained = {row[-1]["content"] for row in rows[:10]} - {each["content"] for row in rows[10:] for each in row}
    chat = {"digest": "before any answer was masked", "pack": True, "commit": None, "today": "2026-01-01"}
    state = {"version": 2, "settings": {}, "sources": [{"cursor": {}, "used": 0, "windows": 3}]}
    state["chat"] = chat | {"trained": list(map(key, rows[10:]))}
    stored = trained_text({"Chat": state})
    for _ in ("stored", "stored again"):
        corpus = Chat(path, tokenizer="bytes", seq_len=256)
        corpus.load_state_dict(state)
        assert untrained and {answer for _, answer in corpus.text.exchanges("validation")} == untrained
        assert corpus.bookmark.position[0].windows == corpus.train_windows and caplog.text.count("next pass") == 1
        state = corpus.state_dict()

    later_turns = write_rows(Path("b.jsonl"), [{"messages": row} for row in rows[10:] if len(row) == 4])
    with pytest.raises(UserError, match="is also training text of these weights"):  # a new run holds out other rows
        check_held_out(Chat(later_turns, tokenizer="bytes", seq_len=256), "validation", stored)


def test_a_stored_run_of_a_probe_has_the_pins_that_export_reads():
    state = {"version": 2, "settings": {}, "sources": [{"cursor": {}, "used": 0, "windows": 3}]}
    assert data_state(state)["pins"]["commits"] == Recall().state_dict()["pins"]["commits"]


def test_a_state_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(UserError, match="upgrade lm_lightning"):
        Recall().load_state_dict(Recall().state_dict() | {"version": 99})


def test_the_identity_of_every_kind_of_corpus_follows_its_text_and_not_its_path():
    def mixture(first, weight=1, **options):
        return MixedStream([{"path": first, "weight": weight}, {"path": "b"}], **SETTINGS | options)

    def chat(path, **options):
        return Chat(path, **{"tokenizer": "bytes", "seq_len": 96} | options)

    for name, tag in (("a", "a"), ("copy", "a"), ("b", "b"), ("other", "c")):
        write_folder(Path(name), 1, 20, tag)
    for name, rows in (("chats", 30), ("same", 30), ("more", 31)):
        write_colours(Path(f"{name}.jsonl"), rows)
    assert mixture("a").identity() == mixture("copy", batch_size=3).identity()
    assert chat("chats.jsonl").identity() == chat("same.jsonl", batch_size=3).identity()

    corpora = [mixture("a"), mixture("other"), mixture("a", 2), mixture("a", stride=8), mixture("a", val_bytes=200)]
    corpora += [chat("chats.jsonl"), chat("more.jsonl"), chat("chats.jsonl", pack=False)]
    corpora += [Recall(), Recall(8), Recall(val_sequences=9)]
    assert len({json.dumps(corpus.identity()) for corpus in corpora}) == len(corpora)
