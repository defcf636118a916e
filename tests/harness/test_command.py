import json

import datasets
import lm_eval
import pytest
import yaml
from lm_eval import evaluator

from lm_lightning import checkpoint
from lm_lightning.errors import UserError
from lm_lightning.harness import tasks
from tests.models.lively import lively
from tests.runs import run

CLOZE = {"doc_to_text": "{{context}}", "doc_to_target": "{{' ' + continuation}}"}
KINDS = {
    "cloze": CLOZE | {"output_type": "loglikelihood"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{context}}"},
    "writing": CLOZE | {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 4}},
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "{{[sol1, sol2]}}",
        "doc_to_target": "label",
    },
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # seconds of listing packages
    monkeypatch.chdir(tmp_path)


def write_task(folder, name, data):
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | KINDS[name]))


def test_a_uniform_byte_model_scores_eight_bits_per_byte(tmp_path, capsys):
    model = lively()
    model.head.weight.data.zero_()
    model.head.bias.data.zero_()[256] = -100
    checkpoint.save(model, "uniform.ckpt")
    texts = ["é" * 50, "short", "left out"]
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"context": text}) for text in texts))
    write_task(tmp_path, "rolling", tmp_path / "texts.jsonl")
    command = ["--ckpt_path", "uniform.ckpt", "--tasks", "rolling", "--include_path", ".", "--limit", "2"]
    run("harness", *command, "--output", "scores.json")
    results = json.loads((tmp_path / "scores.json").read_text())
    assert results["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(8)
    assert results["n-samples"]["rolling"] == {"original": 3, "effective": 2}
    assert "bits_per_byte" in capsys.readouterr().out
    with pytest.raises(UserError, match="already exists"):
        run("harness", *command, "--output", "scores.json")


def test_distilgpt2_scores_what_the_harnesss_own_back_end_gives(shared, tmp_path):
    from lm_eval.models.huggingface import HFLM

    from lm_lightning.harness import HarnessLM
    from lm_lightning.models import Pretrained

    for name in KINDS:
        source = shared / "data/eval" / ("piqa_valid.jsonl" if name == "choice" else "lambada_openai_test.jsonl")
        write_task(tmp_path, name, source)
    name, sizes = "distilbert/distilgpt2", {"batch_size": 2, "max_length": 64}  # which cuts contexts, and rolls
    options = {"tasks": list(KINDS), "task_manager": tasks.find_tasks(list(KINDS), tmp_path), "bootstrap_iters": 0}
    ours, theirs = (
        lm_eval.simple_evaluate(model, limit=3, **options)["samples"]
        for model in (HarnessLM(Pretrained(name=name), **sizes), HFLM(name, device="cpu", dtype="float32", **sizes))
    )
    for task in KINDS:
        for one, other in zip(ours[task], theirs[task], strict=True):
            for answer, expected in zip(one["filtered_resps"], other["filtered_resps"], strict=True):
                assert answer == (expected if task == "writing" else pytest.approx(expected, abs=2e-3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks", "clozy"], "no task 'clozy'. Did you mean cloze"),
        (["--tasks", ","], "--tasks is empty"),
        (["--tasks", "cloze"], "cannot load cloze.*missing.jsonl"),
        (["--tasks", "cloze", "--include_path", "nowhere"], "nowhere is not a folder"),
        (["--tasks", "cloze", "--device", "abacus"], "--device abacus"),
        (["--tasks", "cloze", "--limit", "0"], "limit must be above 0"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, arguments, message):
    build = tasks.TaskManager.__init__  # the harness's own list takes many seconds to read
    monkeypatch.setattr(tasks.TaskManager, "__init__", lambda *a, **k: build(*a, **k | {"include_defaults": False}))
    checkpoint.save(lively(), "gclm.ckpt")
    write_task(tmp_path, "cloze", tmp_path / "missing.jsonl")
    with pytest.raises(UserError, match=message):
        run("harness", "--ckpt_path", "gclm.ckpt", "--include_path", ".", *arguments)
