"""A fork can delete the tools, or any one architecture. `make lint` checks the direction of the imports."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.runs import ROOT

TOOLS = ["comparison", "harness", "hf", "checks", "convert.py"]
ARCHITECTURES = ["gclm.py", "gpt.py", "hybrid", "pretrained", "rwkv", "spikewhale"]
SMALL = ["--model.width", "16", "--model.layers", "2", "--data.tokenizer", "bytes", "--data.seq_len", "16"]

# Imports the libraries once, and then runs each fork's commands in a process that has not seen the package.
DRIVER = """
import gc, json, os, sys, traceback
gc.disable()
import lightning.pytorch.cli, pyarrow.parquet, torch._dynamo, torch.distributed.fsdp, torch.utils.tensorboard
for folder, commands in json.loads(sys.argv[1]).items():
    if os.fork() == 0:
        os.chdir(folder)
        sys.path.insert(0, folder)
        sys.stdout = sys.stderr = open("output.txt", "w", buffering=1)
        try:
            from lm_lightning import __main__ as entry
            assert entry.__file__.startswith(folder)
            for command in commands:
                entry.run(command)
            print("All commands ran")
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def fork_without(folder, paths):
    package = shutil.copytree(ROOT / "lm_lightning", folder / "lm_lightning")
    for path in (package / name for name in paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        index = package / "models/__init__.py"
        lines = index.read_text().splitlines(keepends=True)
        index.write_text("".join(line for line in lines if f"lm_lightning.models.{path.stem} " not in line))
    return str(folder)


@pytest.fixture(scope="module")
def forks(tmp_path_factory, story):
    folder, jobs = tmp_path_factory.mktemp("forks"), {}
    for name, paths in ({"tools": TOOLS} | {name: [f"models/{name}"] for name in ARCHITECTURES}).items():
        config = ROOT / "configs" / ("gpt.yaml" if name == "hybrid" else "hybrid.yaml")
        fit = ["fit", "--config", str(config), *SMALL, "--data.path", str(story), "--trainer.max_steps", "1"]
        jobs[fork_without(folder / name, paths)] = [
            [*fit, "--run_dir", "run", "--sample_tokens", "2", "--trainer.accelerator", "cpu"],
            ["generate", "--ckpt_path", "run", "--prompt", "the", "--max_new_tokens", "2"],
        ]
    subprocess.run([sys.executable, "-c", DRIVER, json.dumps(jobs)], check=True, timeout=600)
    return folder


def test_fit_and_generate_run_without_the_tools_or_without_any_one_architecture(forks):
    for name in ["tools", *ARCHITECTURES]:
        output = (forks / name / "output.txt").read_text()
        assert "All commands ran" in output and (forks / name / "run/result.json").exists(), f"{name}: {output}"
