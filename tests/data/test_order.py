import io
import pickle
import tempfile
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lm_lightning.data import FineWeb, LocalText, MixedStream, Source
from lm_lightning.data.loaders import Rank
from lm_lightning.data.text.mixture import schedule
from lm_lightning.data.text.order import Group
from lm_lightning.data.windows import Cursor
from lm_lightning.errors import UserError
from tests.data.corpora import SEPARATOR, as_rank, numbers, one_pass, rows_of, text_of, windows, write_folder

pytestmark = pytest.mark.usefixtures("small_parts")
shared_fixtures = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}
SETTINGS = {"tokenizer": "bytes", "seq_len": 200, "shuffle_documents": 25}


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


legs = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(0, 2), st.booleans(), st.integers(1, 8))


@settings(max_examples=10, **shared_fixtures)
@given(legs=st.lists(legs, min_size=2, max_size=3), seed=st.integers(0, 5), cap=st.sampled_from([None, 33]))
def test_windows_are_the_same_for_any_ranks_workers_batch_size_cache_and_restart(hub, tmp_path, legs, seed, cap):
    if not (tmp_path / "text").exists():
        write_folder(tmp_path / "text", files=3, rows=12)
    sources = [Source(str(tmp_path / "text"), 2), Source("HuggingFaceFW/finephrase", 1, config="math")]

    def corpus(**options):
        made = MixedStream(sources, max_documents=cap, **SETTINGS, **options)
        made.seed = seed
        return made

    seen, state = [], None
    for ranks, batch_size, workers, cold, steps in legs:
        cache = {"cache_dir": tempfile.mkdtemp(dir=tmp_path), "cache_gb": 1e-9} if cold else {}
        corpora = [as_rank(corpus(batch_size=batch_size, num_workers=workers, **cache), r, ranks) for r in range(ranks)]
        for each in corpora if state else []:
            each.load_state_dict(state)
        for batches in islice(zip(*(each.train_dataloader() for each in corpora), strict=True), steps):
            seen += [row for batch in batches for row in rows_of(batch)]
        state = stored(corpora[0].state_dict())
        assert all(each.state_dict() == state for each in corpora)
    assert seen == windows(corpus(batch_size=1, num_workers=0), len(seen))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(1, 12), st.integers(0, 100))
def test_a_group_is_a_ring_in_which_no_token_is_a_target_twice(lengths, seq_len, seed):
    total = sum(lengths)
    group = Group(
        np.split(np.arange(total), np.cumsum(lengths)[:-1]), seq_len, np.random.default_rng(seed), Cursor(), Cursor()
    )
    rows = [row.tolist() for row in group.windows(0, len(group))]
    assert all(row == [(row[0] + step) % total for step in range(seq_len + 1)] for row in rows)
    targets = [token for row in rows for token in row[1:]]
    assert total - seq_len < len(set(targets)) == len(targets)


@pytest.mark.parametrize("files", [1, 3, 16])
def test_a_pass_covers_the_corpus_once(tmp_path, files):
    corpus = LocalText(
        write_folder(tmp_path / "text", files, 96 // files), **SETTINGS | {"seq_len": 16, "batch_size": 1}
    )
    text = one_pass(corpus)
    assert sorted(numbers(text, "doc") + numbers("".join(corpus.held_out_text()), "doc")) == list(range(96))

    rows = windows(corpus, corpus.train_windows)
    tokens = Counter(SEPARATOR if byte == ord("|") else byte for byte in text.encode())
    targets = Counter(token for row in rows for token in row[1:])
    assert targets <= tokens
    assert tokens.total() - targets.total() < 16 * 4  # under a window for each group of 25 documents
    assert rows[:5] != windows(corpus, 5)
    assert corpus.bookmark.position[0].cursor == Cursor(passes=1) and corpus.bookmark.position[0].used == 5


def test_the_seed_changes_the_order_and_not_the_held_out_text(tmp_path, monkeypatch):
    path = write_folder(tmp_path / "text", 3, 30)
    first, second = LocalText(path, **SETTINGS), LocalText(path, **SETTINGS)
    second.seed = 7
    expected = windows(second, 2)
    assert windows(first, 2) != expected
    assert list(first.held_out_text()) == list(second.held_out_text())
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert windows(LocalText(path, **SETTINGS), 2) == expected


def test_windows_are_shuffled_across_as_many_documents_as_asked(hub):
    def spread(width):
        corpus = FineWeb(**SETTINGS | {"shuffle_documents": width})
        return {number // 20 for row in windows(corpus, 2) for number in numbers(text_of(row), "web")}  # row groups

    assert len(spread(10)) <= 2
    assert len(spread(10_000)) > 6


@given(st.lists(st.floats(0.001, 10), min_size=1, max_size=5), st.lists(st.integers(1, 400), min_size=1, max_size=6))
def test_shares_hold_to_a_few_windows_however_the_schedule_is_cut(weights, counts):
    weights = np.array(weights) / sum(weights)
    taken, dealt = np.zeros(len(weights), int), []
    for count in counts:
        sources = schedule(weights, len(dealt), count)
        taken += np.bincount(sources, minlength=len(weights))
        dealt += sources.tolist()
        assert np.abs(taken - weights * len(dealt)).max() <= max(1, len(weights) / 2)
    assert dealt == schedule(weights, 0, len(dealt)).tolist()


def test_weights_are_shares_of_tokens_and_a_small_source_repeats(tmp_path, caplog):
    small, large = write_folder(tmp_path / "small", 1, 6, "small"), write_folder(tmp_path / "large", 4, 60, "large")
    corpus = MixedStream([{"path": small, "weight": 3}, {"path": large, "weight": 7}], **SETTINGS)
    tokens = Counter()
    with caplog.at_level("INFO"):
        for batch in islice(corpus.train_dataloader(), 15):
            for source, row in zip(batch["source"].tolist(), rows_of(batch), strict=True):
                assert not numbers(text_of(row), corpus.source_names[1 - source])
                tokens[corpus.source_names[source]] += len(row) - 1
        corpus.teardown("fit")
    assert tokens["small"] / tokens.total() == pytest.approx(0.3, abs=0.01)
    assert "small repeats: it has been read 4 times" in caplog.text
    assert f"small was read in full {36 // corpus.text.orders[0].build()} times" in caplog.text
    assert "large" not in caplog.text


@pytest.mark.parametrize("cap", [{"max_documents": 47}, {"max_tokens": 5000}])
def test_a_cap_keeps_the_same_text_in_every_pass_and_for_every_seed(hub, cap):
    corpus, other = FineWeb(batch_size=1, **SETTINGS, **cap), FineWeb(**SETTINGS, **cap)
    other.seed = 3
    text = one_pass(corpus)
    assert text == one_pass(other)
    assert (
        text.count("|") == 47
        if "max_documents" in cap
        else sum(len(r) for _, r, _ in corpus.text.orders[0].shards(Cursor())) == 5000
    )
    seen = {number for row in windows(corpus, 3 * corpus.train_windows) for number in numbers(text_of(row), "web")}
    assert corpus.bookmark.position[0].cursor.passes == 3
    assert len(seen) > 20 and seen <= set(numbers(text, "web"))


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_live_loader_follows_a_rewind_and_a_new_batch_size(tmp_path, monkeypatch, prefetch):
    path = write_folder(tmp_path / "text", 2, 40)
    expected = windows(LocalText(path, batch_size=4, **SETTINGS), 4)
    corpus = LocalText(path, batch_size=4, **SETTINGS)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    corpus._rank = lambda: Rank(on_gpu=prefetch)
    random_state = torch.get_rng_state()
    loader = iter(corpus.train_dataloader())
    assert rows_of(next(loader)) == expected[:4]
    snapshot = corpus.state_dict()
    assert rows_of(next(loader)) == expected[4:8]
    corpus.load_state_dict(snapshot)
    assert rows_of(next(loader)) == expected[4:8]
    corpus.batch_size = 2
    assert rows_of(next(loader)) == expected[8:10]
    assert corpus.state_dict()["sources"][0]["windows"] == 10
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_for_a_gpu_are_pinned(tmp_path):
    corpus = LocalText(write_folder(tmp_path / "text", 1, 40), **SETTINGS)
    corpus._rank = lambda: Rank(on_gpu=True)
    assert all(tensor.is_pinned() for tensor in next(iter(corpus.train_dataloader())).values())


def test_a_corpus_in_use_can_be_sent_to_a_spawned_process(hub):
    corpus = MixedStream(**SETTINGS)
    windows(corpus, 2)
    assert windows(pickle.loads(pickle.dumps(corpus)), 2) == windows(corpus, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": "bpe:270"}, "tokenizer"),
        ({"seq_len": 100}, r"seq_len .*200 then, 100 now"),
        ({"insert_separator": "none"}, "insert_separator"),
        ({"column": "text"}, "column"),
        ({}, "text of .*text is not"),
    ],
)
def test_a_position_is_refused_by_name_for_other_text_or_settings(tmp_path, change, message):
    path = write_folder(tmp_path / "text", 2, 20)
    state = LocalText(path, **SETTINGS).state_dict()
    if not change:
        write_folder(tmp_path / "text", 1, 20, "new")
    with pytest.raises(UserError, match=message):
        LocalText(path, **SETTINGS | change).load_state_dict(state)


def test_a_position_holds_for_a_copy_of_the_text_elsewhere(tmp_path):
    corpus, moved = (LocalText(write_folder(tmp_path / name, 2, 20), **SETTINGS) for name in ("here", "there"))
    windows(corpus, 2)
    moved.load_state_dict(corpus.state_dict())
    assert windows(moved, 2) == windows(corpus, 2)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "is empty"),
        ([{"weight": 1}], "give a path"),
        ([{"path": "a", "wieght": 1}], "any of weight, config"),
        ([{"path": "a", "weight": "half"}], "must be a number"),
        ([{"path": "a", "weight": 0}], "above 0"),
        ([{"path": "a", "config": 2024}], "in quotes"),
        ([{"path": "a", "min_score": 3}], "score_column"),
    ],
)
def test_a_faulty_entry_of_a_mixture_is_named(sources, message):
    with pytest.raises(UserError, match=message):
        MixedStream(sources)
