"""`compare --tune`, `--size` and `--probes`."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.comparison import process
from lm_lightning.comparison.rounds import search
from lm_lightning.comparison.scaling import PowerLaw, match
from tests.comparison.folders import FLAGS, result, sheet, table, write_config
from tests.runs import run, saved


def searched(score):
    bpb = {}
    while (sweep := search(bpb, set())).pending:
        assert not bpb.keys() & set(sweep.pending)
        bpb |= {power: score(power) for power in sweep.pending}
    return sweep


@given(st.integers(-9, 9), st.integers(1, 3))
def test_the_search_widens_until_the_best_rate_has_two_worse_neighbours(best, headroom):
    sweep = searched(lambda power: math.inf if power >= best + headroom else abs(power - best))
    assert sweep.best == best and {best - 1, best + 1} <= sweep.bpb.keys() and len(sweep.bpb) <= abs(best) + 3


def test_the_search_ends_at_its_limit():
    assert (searched(lambda power: -power).best, searched(lambda power: math.inf).best) == (10, None)


def law(multiple, rng, noise=0.005, slope=-0.1, costs=(1e9, 1e10, 1e11)):
    """Runs of a config that needs `multiple` times the cost of the baseline."""
    costs = np.repeat(costs, 3)
    return PowerLaw.fit(costs, 20 * (costs / multiple) ** slope * np.exp(rng.normal(0, noise, len(costs))), costs, 0.05)


def test_the_interval_of_a_match_holds_the_true_multiple_nineteen_times_in_twenty():
    rng = np.random.default_rng(0)
    found = [match(law(2, rng), law(1, rng)) for _ in range(300)]
    assert np.mean([each.low < 2 < each.high for each in found]) >= 0.95
    assert np.median([each.high / each.low for each in found]) < 1.5
    assert {each.verdict for each in found} == {"needs more"}


def test_a_match_is_never_extrapolated_or_made_from_noise():
    rng = np.random.default_rng(0)
    assert "without extrapolating" in match(law(1000, rng), law(1, rng)).verdict
    assert "no clear slope" in match(law(2, rng, slope=0), law(1, rng)).verdict
    assert "too few" in match(law(2, rng, costs=[1e9]), law(1, rng)).verdict
    assert match(law(1, rng), law(1, rng)).verdict == "within noise"


def test_runs_are_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    assert [slot.gpus for slot in process.slots("auto", 2, 2)] == ["3,4", "5,6"]
    assert len(process.slots("auto", 1, 1)) == 5 and len(process.slots("cpu", 1, 1)) == 1


def test_tuning_ranks_fresh_seeds_at_the_best_rate_and_repeats_nothing(configs, started, capsys):
    write_config("a", "GPT", {"optim": {"lr": 0.02, "warmup": 0}}, {"tokenizer": "bytes", "seq_len": 16})
    command = ["compare", "a.yaml", "--tune", "--max_tokens", 512, "--seeds", 2, "--val_every", 99, *FLAGS]
    run(*command, "--dry_run")
    assert "To do: 5 runs" in capsys.readouterr().out and not Path("out").exists()
    run(*command)
    sweep = sheet("sweep")
    (best,) = (row for row in sweep if row["best"] == "True")
    assert best == min(sweep, key=lambda row: float(row["val/bpb"])) and best not in (sweep[0], sweep[-1])
    assert saved(Path("out/runs", started[-1]))["hyper_parameters"]["optim"]["lr"] == float(best["lr"])
    run(*command)
    assert len(started) == len(set(started)) == len(sweep) + 2
    fresh = [result(name)["val/bpb"] for name in started[-2:]]
    assert [name[-1] for name in started[-2:]] == ["1", "2"]
    assert float(table()["a"]["val/bpb"]) == pytest.approx(np.mean(fresh))
    assert "Learning rates" in Path("out/report.html").read_text("utf-8")


def test_a_ladder_with_a_probe_keeps_the_others_when_a_size_cannot_be_met(configs, started):
    write_config("a", "GPT", {}, {"tokenizer": "bytes", "seq_len": 16})
    write_config("b", "Hybrid", {"mixers": ["gclm"], "ffn_width": 40_000}, None)
    Path("parity.yaml").write_text(
        "data: {class_path: lm_lightning.data.StateTracking, "
        "init_args: {seq_len: 16, val_sequences: 4, tokenizer: null}}"
    )
    with pytest.raises(UserError, match="b is left out of 6k: --size 6k cannot be met"):
        run(
            "compare",
            "a.yaml",
            "b.yaml",
            "--size",
            "20k",
            "6k",
            "--max_tokens",
            256,
            "--seeds",
            1,
            "--val_every",
            9,
            "--probe",
            "parity.yaml",
            *FLAGS,
        )
    for size in (6000, 20_000):
        assert result(f"{size // 1000}k/a-seed0")["parameters/non_embedding"] == pytest.approx(size, rel=0.1)
    assert {row["config"] for row in sheet("probes")} == {"a", "b"}
    page = Path("out/report.html").read_text("utf-8")
    assert all(text in page for text in ("Scaling", "Probes", "chance", "Loss by position", "b is left out of 6k"))
