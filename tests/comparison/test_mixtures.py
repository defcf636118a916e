import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

from lm_lightning import UserError
from lm_lightning.comparison.mixtures import Law, draw, predict_unseen
from tests.data.corpora import prose, write
from tests.runs import result, run


def test_the_law_ranks_the_unseen_runs_of_regmix(shared):
    def table(name):
        return pd.read_csv(shared / "data/regmix" / f"{name}.csv", index_col=0)

    shares, losses = table("train_mixture_1m").to_numpy(), table("train_pile_loss_1m")
    web = list(losses).index("metric/the_pile_pile_cc_val_loss")
    chosen = np.random.default_rng(0).permutation(len(shares))[:378].reshape(7, 54)  # the fewest for 17 sources
    laws = [Law.fit(shares[runs], losses.to_numpy()[runs]) for runs in chosen]
    for size, least_web, least_mean in ("1m", 0.93, 0.8), ("60m", 0.93, 0.8), ("1B", 0.85, 0.55):
        measured = table(f"test_pile_loss_{size}").to_numpy()
        predictions = [law.predict(table(f"test_mixture_{size}").to_numpy()) for law in laws]
        assert np.median([stats.spearmanr(each[:, web], measured[:, web])[0] for each in predictions]) > least_web
        assert np.median([stats.spearmanr(each.mean(1), measured.mean(1))[0] for each in predictions]) > least_mean


@pytest.mark.parametrize("seed", range(6))
def test_no_mixture_within_the_caps_is_predicted_to_beat_the_proposal(seed):
    rng, caps = np.random.default_rng(seed), np.array([1, 0.5, 0.2, 0.05])
    drawn = draw(np.array([0.7, 0.1, 0.1, 0.1]), caps, 15)
    assert (drawn <= caps).all() and np.allclose(drawn.sum(1), 1, atol=1e-3) and len(np.unique(drawn, axis=0)) == 15
    assert (draw(np.array([0.7, 0.1, 0.1, 0.1]), caps, 20)[:15] == drawn).all()

    truth = Law(rng.normal(-0.2, 1, (5, 2)))
    best = Law.fit(drawn, truth.predict(drawn)).best(caps, drawn)
    rivals = 0.001 + 0.996 * rng.dirichlet([0.5] * 4, 20_000)
    rivals = rivals[(rivals <= caps).all(1)]
    assert (best <= caps).all() and truth.predict(best).mean() <= truth.predict(rivals).mean(1).min() + 1e-3


def test_a_run_has_no_part_in_its_own_prediction():
    shares, scores = draw(np.ones(3) / 3, np.ones(3), 12), np.random.default_rng(0).normal(size=(12, 1))
    before = predict_unseen(shares, scores)
    scores[4] += 100
    assert np.isclose(predict_unseen(shares, scores), before).flatten().tolist() == [run == 4 for run in range(12)]


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Letters and digits as sources. The target is letters, of which the config has few."""
    monkeypatch.chdir(tmp_path)
    write("letters.txt", prose(0, 20))
    write("digits.txt", prose(1, 100).translate(str.maketrans("abcdefghijklmnop", "0123456789+-*/=%")))
    sources = [{"path": "letters.txt", "weight": 1}, {"path": "digits.txt", "weight": 19, "name": "sums"}]
    data = {"sources": sources, "tokenizer": "bytes", "seq_len": 32, "val_bytes": 100}
    data["validation_sets"] = {"target": write("target.txt", prose(2, 4))}
    model = {"width": 16, "layers": 1, "optim": {"lr": 0.05, "warmup": 0}}
    config = {
        "model": {"class_path": "lm_lightning.models.GPT", "init_args": model},
        "data": {"class_path": "lm_lightning.data.MixedStream", "init_args": data},
    }
    write("mix.yaml", json.dumps(config | {"max_tokens": 2048, "sample_tokens": 0}))

    def search(*flags, budget="--max_tokens"):
        run("compare", "mix.yaml", "--output", "out", budget, 2048, "--val_every", 99, "--seeds", 1, *flags)

    return search


def test_the_search_proposes_as_much_of_the_target_as_the_cap_allows(search, started, capsys):
    search("--mixtures", 9, "--max_passes", 1)
    assert len(started) == 9 + 2 and not any(name.endswith("seed0") for name in started[9:])
    output = " ".join(capsys.readouterr().out.split())
    assert "Rank correlation" in output and "<svg" in Path("out/report.html").read_text("utf-8")
    letters, sums = yaml.safe_load(Path("out/mixture.yaml").read_text())["data"]["init_args"]["sources"]
    cap = 1101 // 32 * 32 / 2048  # the windows of letters.txt without its held-out end
    assert letters["weight"] == pytest.approx(cap, abs=1e-3) and sums["name"] == "sums"
    drawn = pd.read_csv("out/mixtures.csv")
    assert len(drawn) == 9 and drawn["share/letters"].max() <= letters["weight"]

    run("fit", "--config", "mix.yaml", "--config", "out/mixture.yaml", "--seed_everything", 1, "--run_dir", "again")
    (proposed,) = Path("out/runs/test").glob("proposed-*-seed1")
    assert result("again")["val/target/bpb"] == result(proposed)["val/target/bpb"]
    assert result(proposed)["val/target/bpb"] < result("out/runs/test/own-seed1")["val/target/bpb"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mixtures", 8], "2 sources needs --mixtures 9 or more"),
        (["--mixtures", 9, "--max_passes", 0.1], "leaves no choice of weights"),
        (["--mixtures", 9, "--data.validation_sets", "null"], "some target text"),
        (["--mixtures", 9, "--data.sources", "[{path: letters.txt}]"], "two or more"),
    ],
)
def test_a_search_that_could_show_nothing_is_refused_before_any_run(search, flags, message):
    with pytest.raises(UserError, match=message):
        search(*flags)
    assert not Path("out").exists()


def test_a_search_on_a_budget_of_time_is_refused(search):
    with pytest.raises(UserError, match="budget in tokens"):
        search("--mixtures", 9, budget="--max_seconds")
