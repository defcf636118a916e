"""Tiny chat models, templates in the styles of several families, and conversations to teach them."""

import json

from lm_lightning.tokenization import load_tokenizer
from tests.models.families import byte_tokenizer, write_model

START, END = "<|start|>", "<|end|>"
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    # As SmolLM2's: a default system message, and no place for tools.
    "chatml": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + _ASK,
    # As Mistral's: BOS, no generation prompt, and no system role.
    "brackets": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}{{ raise_exception('no such role') }}"
    "{% endif %}{% endfor %}",
    # As Qwen's: it writes tools, calls and results.
    "tools": "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}" + _ASK,
}
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}


def chat_tokenizer(template="chatml"):
    tokenizer = byte_tokenizer(START, END)
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def loaded_tokenizer(folder, template="chatml"):
    chat_tokenizer(template).save_pretrained(folder)
    return load_tokenizer(str(folder))


def write_chat_model(folder, template="chatml"):
    return write_model(folder, tokenizer=chat_tokenizer(template), max_position_embeddings=128, pad_token_id=None)


def exchange(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_colours(path, count=60):
    pairs = [list(COLOURS.items())[number % 4] for number in range(count)]
    return write_rows(
        path, [{"messages": exchange(f"{n}: {thing}", colour)} for n, (thing, colour) in enumerate(pairs)]
    )


def tune(run_dir, base, path, *extra, steps=6):
    """The arguments of a quick `fit` with configs/finetune.yaml."""
    return [
        *("fit", "--config", "configs/finetune.yaml", "--run_dir", run_dir, "--trainer.accelerator", "cpu"),
        *("--model.name", base, "--model.lora.rank", 4, "--model.lora.base", "null", "--model.optim.lr", 0.02),
        *("--data.path", path, "--data.seq_len", 128, "--data.batch_size", 2, "--trainer.max_steps", steps),
        *("--val_every", 3, "--trainer.log_every_n_steps", 1, "--sample_tokens", 6, *extra),
    ]
