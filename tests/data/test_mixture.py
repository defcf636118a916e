import heapq
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.data import LocalText, MixedStream, Source
from lm_lightning.data.text.mixture import Mixture, phases_of
from lm_lightning.errors import UserError
from tests.data.corpora import as_rank, prose, rows_of, windows, write
from tests.runs import assert_same_run, result, run, saved

SETTINGS = {"tokenizer": "bytes", "seq_len": 50, "min_chars": 0, "val_bytes": 500, "insert_separator": "after"}
WEIGHTS = st.sampled_from([0, 1, 2, 9]) | st.floats(0.001, 10)
SCHEDULES = st.builds(lambda first, later: later | {0: first}, WEIGHTS, st.dictionaries(st.integers(1, 3000), WEIGHTS))


@pytest.fixture
def texts(small_parts, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        write(name, prose(seed))


def mixed(weights, **options):
    return MixedStream([{"path": name, "weight": weight} for name, weight in weights.items()], **SETTINGS | options)


def by_source(corpus, batches):
    rows = {name: [] for name in corpus.source_names}
    for batch in islice(corpus.train_dataloader(), batches):
        for source, row in zip(batch["source"].tolist(), rows_of(batch), strict=True):
            rows[corpus.source_names[source]].append(row)
    return rows


def one_at_a_time(schedules, seq_len, start, count):
    """The obvious version: a queue of the sources by when each is due, which starts again when the shares change."""
    dealt, shares = [], None
    for window in range(start, start + count):
        weights = [each[max(tokens for tokens in each if tokens <= window * seq_len)] for each in schedules]
        if shares != [weight / sum(weights) for weight in weights]:
            shares = [weight / sum(weights) for weight in weights]
            queue = sorted((0.5 / share, source, 0) for source, share in enumerate(shares) if share)
        _, source, taken = heapq.heappop(queue)
        heapq.heappush(queue, ((taken + 1.5) / shares[source], source, taken + 1))
        dealt.append(source)
    return dealt


@given(st.lists(SCHEDULES, max_size=4), st.integers(0, 200), st.lists(st.integers(1, 150), min_size=1, max_size=5))
def test_a_window_has_the_same_source_however_the_run_is_cut(schedules, start, counts):
    schedules = [
        {0: 1},
        *({10 * (tokens // 10): weight for tokens, weight in sorted(each.items())} for each in schedules),
    ]
    mixture = Mixture(phases_of([Source("text", each) for each in schedules]), 10, start)
    dealt = []
    for count in counts:
        dealt += mixture.sources(len(dealt), count).tolist()
    assert dealt == one_at_a_time(schedules, 10, start, len(dealt))


@given(st.lists(st.floats(0.001, 10), min_size=2, max_size=6), st.integers(0, 10**10))
def test_the_order_far_into_a_run_does_not_depend_on_where_a_batch_starts(weights, first):
    mixture = Mixture(phases_of([Source("text", weight) for weight in weights]), 1024)
    assert mixture.sources(first, 40).tolist() == [mixture.sources(first + n, 1)[0] for n in range(40)]


def test_a_phase_does_not_make_up_for_the_one_before():
    mixture = Mixture(phases_of([Source("a", {0: 9, 99_995: 1, 200_000: 0}), Source("b")]), 10)
    assert np.bincount(mixture.sources(0, 10_000)).tolist() == [9000, 1000]
    assert mixture.sources(10_000, 6).tolist() == [0, 1] * 3
    assert mixture.tokens_of_each(300_000) == [140_000, 160_000]
    assert [mixture.windows_to_read(0, windows) for windows in (900, 9500, 10**6)] == [1000, 11_000, 20_000]


def test_changing_weights_give_the_same_windows_on_any_ranks_and_after_a_resume(texts):
    weights = {"a": {0: 1, 1000: 0, 2100: 3}, "b": {"0": 0, "5e2": 1}}
    expected = windows(mixed(weights, batch_size=60), 1)
    ranks = [windows(as_rank(mixed(weights, batch_size=1), index, 2), 30) for index in range(2)]
    assert [row for pair in zip(*ranks, strict=True) for row in pair] == expected

    first, resumed = mixed(weights, batch_size=5), mixed(weights, batch_size=9)
    before = windows(first, 3)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert before + windows(resumed, 5) == expected
    assert "100% a" in first.summary() and "then 50% from token 500, 0% from token 1,000, 75% from" in first.summary()
    assert mixed({"a": {0: 2, 70: 4}, "b": {0: 1, 70: 2}}).identity() == mixed({"a": 2, "b": 1}).identity()


@pytest.mark.parametrize("weight", [{}, {5: 1}, {0: -1}, {0: 1, -5: 1}, {0: "much"}, {"soon": 1}, {0: 1, 9: 0}, 0])
def test_a_bad_weight_is_refused(texts, weight):
    with pytest.raises(UserError, match="weight"):
        mixed({"a": weight}).check("fit")


def test_a_branch_goes_on_in_the_sources_that_it_keeps_wherever_they_stand(texts):
    whole = by_source(mixed({"a": 1, "b": 1}), 20)
    parent = mixed({"a": 9, "b": 1})
    before = by_source(parent, 5)
    weights = {"c": {0: 5, 1000: 1, 2800: 0}, "b": 1}  # the branch starts at token 2,000
    branch = mixed(weights)
    assert branch.bookmark.branch(parent.state_dict())
    after = by_source(branch, 3)
    assert Counter({name: len(rows) for name, rows in after.items()}) == {"c": 8, "b": 16}
    assert before["b"] + after["b"] == whole["b"][:20]
    assert branch.bookmark.trained_text.share_of_documents([prose(0)[:3000]]) == 1

    resumed, second = mixed(weights), mixed({"b": 1})
    resumed.load_state_dict(branch.state_dict())
    assert second.bookmark.branch(branch.state_dict())
    assert windows(resumed, 2) == windows(second, 2) == whole["b"][20:36]

    assert not mixed({"a": 9, "b": 1}).bookmark.branch(parent.state_dict())
    with pytest.raises(UserError, match="min_chars is not what the run was started with"):
        mixed(weights, min_chars=5).bookmark.branch(parent.state_dict())
    with pytest.raises(UserError, match=r"shares is not .* branch with --ckpt_path"):
        mixed({"a": 1, "b": 1}).load_state_dict(parent.state_dict())


def test_a_run_on_one_text_anneals_on_a_mixture_and_the_branch_resumes_exactly(texts):
    def fit(run_dir, corpus, steps, *flags):
        model = ["--model", "GPT", "--model.width", 16, "--model.layers", 1, "--model.optim.schedule", "constant"]
        data = [f"--data.{name}={value}" for name, value in SETTINGS.items()]
        run("fit", *model, "--data", corpus, *data, "--trainer.max_steps", steps, "--run_dir", run_dir, *quiet, *flags)

    quiet = ["--sample_tokens", 0, "--val_every", 2, "--trainer.log_every_n_steps", 1, "--model.optim.warmup", 1]
    fit("base", LocalText.__name__, 2, "--data.path", "a")
    anneal = ["--ckpt_path", "base", "--data.sources", "[{path: b, weight: {0: 3, 2000: 1}}, {path: a}]"]
    fit("whole", "MixedStream", 6, *anneal)
    for steps in 4, 6:
        fit("broken", "MixedStream", steps, *anneal)
    assert_same_run("broken", "whole")
    checkpoint = saved("whole")
    assert [source["windows"] for source in checkpoint["MixedStream"]["sources"]] == [18 + 4, 6 + 4]
    assert checkpoint["optimizer_states"][0]["state"][0]["step"] == 6
    run("validate", "--ckpt_path", "whole", "--output", "scores.json")
    assert json.loads(Path("scores.json").read_text())["val/b/bytes"] == result("whole")["val/b/bytes"]

    later = ["--ckpt_path", "whole", "--data.sources", "[{path: c}]"]
    with pytest.raises(UserError, match="of the validation set old is also training text"):
        fit("leaky", "MixedStream", 7, *later, "--data.validation_sets", "{old: a}")
    with pytest.raises(UserError, match=r"data\.tokenizer was bytes and is now gpt2"):
        fit("other", "MixedStream", 7, *later, "--data.tokenizer", "gpt2")
    with pytest.raises(UserError, match="the branch has nothing to train on"):
        fit("short", "MixedStream", 6, *later)
    fit("later", "MixedStream", 7, *later)
    assert "val/a/bpb" in result("whole") and "val/a/bpb" not in result("later")
