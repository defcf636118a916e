import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from benchmarks import decoding, fast_paths, gpu, growth, runner, steps, worker


@pytest.mark.parametrize(
    ("benchmark", "flags", "rows"), [(steps, ["--eager"], 11 + 3), (decoding, [], 7 + 1), (growth, [], 6), (gpu, [], 0)]
)
def test_each_benchmark_prints_its_table_and_peers_have_our_size(benchmark, flags, rows, monkeypatch, capsys, tmp_path):
    spawn, parameters = runner.Worker, {}

    def start(job):  # a process costs seconds of imports, so only the lightest job gets one
        if job.get("contender") == "plain":
            started = spawn(job)
            started.wait_until_ready()
            started.take_turn()
        else:
            started = SimpleNamespace(result=worker.perform(json.loads(json.dumps(job, default=asdict))))
        started.wait_until_ready = lambda: None
        if size := started.result.get("parameters"):
            assert parameters.setdefault(str(job["work"]), size) == size
        return started

    monkeypatch.setattr(runner, "Worker", start)
    monkeypatch.setattr("builtins.input", lambda: "")
    monkeypatch.setitem(steps.PYTHONS, "litgpt", tmp_path / "absent")
    benchmark.main(["--quick", "--repeats", "1", "--device", "cpu", *flags])
    output = capsys.readouterr().out
    assert (
        sum(line.startswith(("| GCLM", "| GPT", "| RWKV", "| SpikeWhale", "| Hybrid")) for line in output.splitlines())
        == rows
    )
    assert ("not installed" in output) == (benchmark in (steps, gpu))
    assert benchmark is not gpu or (output.count("| tokens/s |"), output.count("| times as fast as")) == (8, 3)


def test_each_fast_path_is_compared_with_a_plain_form_that_has_the_same_gradients(capsys):
    fast_paths.main(["--quick", "--repeats", "1", "--device", "cpu"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    replaced = {row[0].strip("| ") for row in rows if row[4] != row[5].strip(" |")}  # the operation counts differ
    assert len(rows) == 5 and replaced == set(fast_paths.CASES)


def test_a_worker_that_fails_ends_the_benchmark_with_its_error():
    options = runner.parse([], None, [])
    with pytest.raises(SystemExit, match="no_such_task"):
        runner.finished(runner.measure(options, "no_such_task", [{}]))


def test_a_shipped_config_is_timed_in_whole_steps(story, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda: "")
    flags = [f"--config={runner.ROOT}/configs/gpt.yaml", f"--data.path={story}", "--data.tokenizer=bytes"]
    job = {"checkout": str(runner.ROOT), "flags": [*flags, "--model.width=16", "--data.seq_len=16"]}
    job |= {"task": "config_steps", "device": "cpu", "threads": None, "repeats": 2, "steps_per_turn": 1}
    result = worker.perform(job)
    assert result["tokens"] == 8 * 16 and len(result["seconds"]) == 2
