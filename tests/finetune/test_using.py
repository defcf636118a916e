"""A tuned model answers and stops: in `chat`, in `generate --prompts`, in the samples, and after each export."""

import io
import json
import logging

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from lm_lightning import UserError, checkpoint, hf, load
from lm_lightning.inference.chat import Assistant
from lm_lightning.inference.generation import Completion, Sampling, complete, draw_tokens
from lm_lightning.tokenization.chat import Conversation
from tests.finetune.chats import COLOURS, exchange, tune
from tests.models.lively import lively
from tests.models.tiny import TINY
from tests.runs import result, run

QUESTIONS = {f"{20 + number}: {thing}": colour for number, (thing, colour) in enumerate(COLOURS.items())}
GREEDY = ["--temperature", 0]


def test_with_a_prompt_standard_output_is_the_answer_alone(tuned, capsys):
    for question, colour in QUESTIONS.items():
        run("chat", "--ckpt_path", tuned, "--prompt", question, *GREEDY)
        assert capsys.readouterr().out == f"{colour}\n"


def test_chat_keeps_the_conversation_until_a_new_one_starts(tuned, monkeypatch, capsys):
    asked, stream = [], Assistant.stream
    monkeypatch.setattr(Assistant, "stream", lambda self, *args: asked.append(args[0]) or stream(self, *args))
    monkeypatch.setattr("sys.stdin", io.StringIO("20: grass\n\nmore\n/new\n21: snow\n/exit\nunread\n"))
    run("chat", "--ckpt_path", tuned, "--max_new_tokens", 8, *GREEDY)
    first, _, third = asked
    assert asked[1].messages == [*exchange("20: grass", "green"), {"role": "user", "content": "more"}]
    assert len(first.messages) == len(third.messages) == 1 and capsys.readouterr().out.endswith("white\n")


def test_a_file_of_prompts_gives_json_lines_in_order_and_the_exact_match(tuned, tmp_path, caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    rows = [f"{question},{colour}" for question, colour in (QUESTIONS | {"24: grass": "blue"}).items()]
    (tmp_path / "test.csv").write_text("\n".join(["question,answer", *rows]))
    output = ["--output", tmp_path / "out.jsonl", "--num_samples", 2, "--allow_trained_text"]
    run("generate", "--ckpt_path", tuned, "--prompts", tmp_path / "test.csv", *output, *GREEDY)
    found = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["text"] for row in found[::2]] == [*QUESTIONS.values(), "green"] and all(r["stopped"] for r in found)
    assert "Exact match: 8 of 10" in caplog.text
    with pytest.raises(UserError, match="would overwrite the prompts"):
        run("generate", "--ckpt_path", tuned, "--prompts", tmp_path / "test.csv", "--output", tmp_path / "test.csv")


@pytest.mark.parametrize("name", TINY)
def test_a_batch_decodes_as_one_prompt_at_a_time_does(name):
    model, sampling = lively(name), Sampling(12, temperature=0)
    prompts = [list(range(40, 40 + length)) for length in (5, 1, 27, 3, 25, 5)]  # some outgrow the window
    rows = [Completion(prompt, sampling) for prompt in prompts]
    complete(model, rows, batch_size=4)
    assert [row.tokens for row in rows] == [list(draw_tokens(model, [Completion(each, sampling)])) for each in prompts]


def test_samples_are_answers_beside_references_in_the_terminal_and_in_tensorboard(tmp_path, base, colours, capsys):
    run(*tune(tmp_path / "run", base, colours, steps=3))
    shown = capsys.readouterr().out
    assert all(shown.count(f"\n{label:<9} ") == 3 for label in ("Prompt", "Reference")) and "lm_lightning chat" in shown
    assert b"Reference" in b"".join(path.read_bytes() for path in (tmp_path / "run").glob("events.out.*"))


def test_validate_repeats_the_runs_score_and_knows_what_it_trained_on(tuned, colours, tmp_path):
    run("validate", "--ckpt_path", tuned, "--output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["val/loss"] == pytest.approx(
        result(tuned)["val/loss"], abs=1e-4
    )
    with pytest.raises(UserError, match="train"):
        run("validate", "--ckpt_path", tuned, "--data.validation_path", colours)


def answers(pipeline):
    asked = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [each[0]["generated_text"][-1]["content"] for each in pipeline(asked, do_sample=False, max_new_tokens=20)]


def test_the_merged_model_and_the_adapter_give_the_same_answers_in_transformers(tuned, base, tmp_path, caplog):
    run("export", "--ckpt_path", tuned, "--output", tmp_path / "merged")
    assert answers(transformers.pipeline("text-generation", str(tmp_path / "merged"))) == list(QUESTIONS.values())
    run("export", "--ckpt_path", tuned, "--output", adapter := tmp_path / "adapter", "--adapter")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.load_adapter(str(adapter))
    assert "The base model has other end tokens" in caplog.text
    model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    assert answers(transformers.pipeline("text-generation", model, tokenizer=str(adapter))) == list(QUESTIONS.values())
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    assert_close(adapted(ids := torch.arange(9)[None]).logits, load(tuned)(ids), atol=1e-3, rtol=1e-3)


def test_a_model_without_lora_has_no_adapter_to_export(tmp_path):
    checkpoint.save(lively("GPT"), tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="leave out --adapter"):
        run("export", "--ckpt_path", tmp_path / "model.ckpt", "--output", tmp_path / "out", "--adapter")


@pytest.mark.parametrize(("qk_norm", "kind"), [(False, "LlamaForCausalLM"), (True, "Qwen3ForCausalLM")])
def test_a_gpt_with_suitable_options_is_a_native_model_with_its_template(tmp_path, qk_norm, kind):
    model = lively("GPT", activation="swiglu", qk_norm=qk_norm, bigram_rows=0, seq_len=64)
    assistant, messages = Assistant(model), exchange("Hi", "")[:1]
    hf.export(model, tmp_path)
    assert (
        "lm_lightning" not in (tmp_path / "config.json").read_text() + (tmp_path / "tokenizer_config.json").read_text()
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages, add_generation_prompt=True)
    assert type(network).__name__ == kind and ids["input_ids"] == assistant.prompt(Conversation(messages))
    assert_close(network(ids := torch.tensor([ids["input_ids"]])).logits, model(ids), atol=1e-3, rtol=1e-3)
