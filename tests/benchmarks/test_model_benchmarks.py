import json

import pytest

from benchmarks import decoding, growth, runner, steps, worker


@pytest.mark.parametrize(
    ("benchmark", "flags", "rows"), [(steps, ["--eager"], 9 + 3), (decoding, [], 5), (growth, [], 6)]
)
def test_each_benchmark_prints_its_table_and_peers_have_our_size(benchmark, flags, rows, monkeypatch, capsys, tmp_path):
    spawn, parameters = runner.run_worker, {}

    def run_worker(python, text):  # a process costs seconds of imports, so only the lightest job gets one
        job = json.loads(text)
        result = spawn(python, text) if job.get("contender") == "plain" else worker.perform(job)
        if "parameters" in result:
            assert parameters.setdefault(str(job["work"]), result["parameters"]) == result["parameters"]
        return result

    monkeypatch.setattr(runner, "run_worker", run_worker)
    monkeypatch.setitem(steps.PYTHONS, "litgpt", tmp_path / "absent")
    benchmark.main(["--quick", "--repeats", "1", *flags])
    output = capsys.readouterr().out
    assert sum(line.startswith(("| GCLM", "| GPT", "| RWKV", "| SpikeWhale")) for line in output.splitlines()) == rows
    assert ("not installed" in output) == (benchmark is steps)
