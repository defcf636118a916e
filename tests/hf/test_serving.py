"""docs/serving.md runs as it is written, with a tiny model."""

import json
import re
import shlex

from huggingface_hub import ModelCard
from transformers import pipeline

from tests.finetune.chats import write_chat_model
from tests.hf.llama_cpp import needs_llama_cpp, serving
from tests.runs import FLOAT32, ROOT, run

PAGE = (ROOT / "docs/serving.md").read_text(encoding="utf-8").replace("\\\n", "")
SMALL = ["--model.lora.base", "null", "--model.optim.lr", 0.02, "--data.seq_len", 128, "--data.batch_size", 4]
SHORT = ["--trainer.max_steps", 60, "--val_every", 60, "--sample_tokens", 0, "--trainer.accelerator", "cpu"]


def commands(program):
    return [shlex.split(line) for line in re.findall(rf"^{program} (.*)", PAGE, re.MULTILINE)]


@needs_llama_cpp
def test_a_table_becomes_a_model_that_answers_over_http(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header, row, _ = re.search(r"```csv\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()
    answer = row.split(",")[1]
    rows = [f"Where is card {number}?,{answer}" for number in range(40)]
    (tmp_path / "tickets.csv").write_text("\n".join([header, row, *rows]))

    fit, chat, *exports = commands("lm-lightning")
    run(*fit, "--model.name", write_chat_model(tmp_path / "base"), *SMALL, *SHORT, *FLOAT32)
    capsys.readouterr()
    run(*chat)
    assert capsys.readouterr().out.strip() == answer
    for words in exports:
        run(*words)

    [arguments], [[url, *_, body]] = commands("llama-server"), commands("curl")
    with serving(*arguments) as server:
        [choice] = server.ask(url.partition(":8080")[2], **json.loads(body))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")

    # `transformers serve` needs a web framework. This is how it loads a folder and answers.
    [[_, folder, *_]] = commands("transformers")
    [reply] = pipeline("text-generation", folder, device="cpu")(json.loads(body)["messages"], do_sample=False)
    assert reply["generated_text"][-1]["content"] == answer
    assert "tickets.csv" in ModelCard.load(f"{folder}/README.md").text
