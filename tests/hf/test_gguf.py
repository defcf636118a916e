"""A GGUF file gives our ids and our text in llama.cpp, or it is not written."""

import copy
import errno
import json
import sys

import gguf
import pytest
import tokenizers
import torch
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

from lm_lightning import checkpoint, generate
from lm_lightning.errors import UserError
from lm_lightning.hf import export_gguf
from lm_lightning.inference.chat import Assistant
from lm_lightning.inference.generation import Sampling
from lm_lightning.inference.tokens import prompt_ids
from lm_lightning.models import Pretrained
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer, train_bpe
from lm_lightning.tokenization.chat import ChatTemplate, Conversation
from tests.finetune.chats import chat_tokenizer, exchange
from tests.hf.llama_cpp import needs_llama_cpp, serving
from tests.models.families import write_model
from tests.models.lively import lively
from tests.models.tiny import LLAMA
from tests.runs import run
from tests.tokenization.examples import PROSE, byte_level, saved, sentencepiece

TEXT = PROSE[40_000:43_000] + " IT'S 1234567, in 2024:\r\n\r\n\t你好世界 🌍 über  (naïve) it 's\u00a0x  \n\n "
PROMPT = "The value of 12"
NATIVE = {"activation": "swiglu", "bigram_rows": 0, "ffn_width": 64}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_WORDS = TikTokenConverter().pattern


def gpt(tokenizer=None, **changes):
    return lively("GPT", tokenizer, **NATIVE | changes)


def family(kind, tokenizer=None, **changes):
    return lively("Pretrained", tokenizer, config=LLAMA | {"model_type": kind} | copy.deepcopy(changes))


def trained(folder, splitter, normalizer=None, ignore_merges=False):
    """A tokenizer that has learnt its tokens from the words that `splitter` cuts, with one added token."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    library.pre_tokenizer, library.normalizer = splitter, normalizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    library.train_from_iterator([TEXT[-400:]] * 20 + [TEXT], trainer)
    library.add_tokens(["世界 🌍"])
    return saved(library, folder)


def qwen_tokenizer(folder):
    theirs = transformers.Qwen2Tokenizer().backend_tokenizer
    return trained(folder, theirs.pre_tokenizer, theirs.normalizer)


def split_by(folder, pattern, **options):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return trained(folder, pre_tokenizers.Sequence(steps), **options)


def smollm_tokenizer(folder):
    return trained(folder, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]))


MODELS = {
    "gpt-as-qwen3": lambda folder: gpt(train_bpe([PROSE[:30_000], TEXT * 3], 800), head_dim=16, tie_head=False),
    "gpt-as-llama": lambda folder: gpt(qk_norm=False, tie_head=True, rope_theta=500, vocab_size=320),
    "smollm": lambda folder: family(
        "llama",
        smollm_tokenizer(folder),
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0},
    ),
    "llama3": lambda folder: family(
        "llama",
        split_by(folder, LLAMA3_WORDS, ignore_merges=True),
        head_dim=16,
        rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 16, "rope_theta": 100.0},
    ),
    "qwen2": lambda folder: family("qwen2", qwen_tokenizer(folder), tie_word_embeddings=True),
    "qwen3": lambda folder: family("qwen3", qwen_tokenizer(folder), head_dim=16),
}


@torch.no_grad()
def our_log_probabilities(model, prompt, tokens):
    ids = torch.tensor([prompt_ids(model, prompt) + tokens])
    return model(ids)[0, -len(tokens) - 1 : -1].log_softmax(-1)


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_our_ids_and_probabilities(name, tmp_path):
    model = MODELS[name](tmp_path)
    export_gguf(model, tmp_path / "model.gguf")
    # A random model writes broken UTF-8, for which the server reports no probabilities. So ask for one token each time.
    with serving("--model", tmp_path / "model.gguf") as server:
        assert server.ids(TEXT) == model.tokenizer.encode(TEXT)
        ids, steps = prompt_ids(model, PROMPT), []
        for _ in range(8):
            forced = {"grammar": "root ::= [a-z]+", "n_probs": model.vocab_size}
            [step] = server.ask("/completion", prompt=ids, n_predict=1, temperature=0, **forced)[
                "completion_probabilities"
            ]
            steps.append([each["logprob"] for each in sorted(step["top_logprobs"], key=lambda each: each["id"])])
            ids.append(step["top_logprobs"][0]["id"])
    ours = our_log_probabilities(model, PROMPT, ids[-8:])
    torch.testing.assert_close(torch.tensor(steps), ours, atol=1e-3, rtol=0)
    assert ids[-8:] == ours.argmax(-1).tolist()


@pytest.fixture(scope="module")
def storyteller(tmp_path_factory, story):
    """A trained GPT with `bpe:N`, whose text is valid UTF-8."""
    run_dir = tmp_path_factory.mktemp("storyteller")
    words = ["--model.activation", "swiglu", "--model.width", 32, "--model.ffn_width", 64, "--model.layers", 1]
    words += ["--data.path", story, "--data.tokenizer", "bpe:300", "--data.reduce_vocab", "false", "--data.seq_len", 32]
    words += ["--trainer.max_steps", 20, "--sample_tokens", 0, "--trainer.precision", "32-true"]
    run("fit", "--config", "configs/gpt.yaml", "--run_dir", run_dir, "--trainer.accelerator", "cpu", *words)
    return run_dir


@needs_llama_cpp
@pytest.mark.parametrize(
    ("dtype", "stored", "error"),
    [("float32", "F32", 1e-4), ("float16", "F16", 0.01), ("bfloat16", "BF16", 0.05), ("q8_0", "Q8_0", 0.1)],
)
def test_a_trained_run_goes_on_with_our_greedy_text_in_every_type(storyteller, tmp_path, dtype, stored, error):
    path, model = tmp_path / "model.gguf", checkpoint.load(storyteller)
    run("export", "--ckpt_path", storyteller, "--output", path, "--dtype", dtype)
    kinds = {(len(tensor.shape), tensor.tensor_type.name) for tensor in gguf.GGUFReader(path).tensors}
    assert kinds == {(1, "F32"), (2, stored)}
    assert str(storyteller.parent).encode() not in path.read_bytes()
    with serving("--model", path) as server:
        answer = server.greedy("the cat", 12)
    theirs = torch.tensor([step["logprob"] for step in answer["completion_probabilities"]])
    ours = our_log_probabilities(model, "the cat", answer["tokens"]).max(-1).values
    torch.testing.assert_close(theirs, ours, atol=error, rtol=0)
    if dtype == "float32":
        assert answer["content"] == "".join(generate(model, "the cat", max_new_tokens=12, temperature=0))


@needs_llama_cpp
@pytest.mark.parametrize(
    "template",
    [
        "brackets",  # it writes BOS itself
        "chatml",  # it writes none, though the tokenizer adds one to a text
        "\n{% for m in messages %}{{ eos_token + m.content }}<|end|>{% endfor %}",  # EOS does not end the turn
    ],
)
def test_a_chat_gets_our_prompt_and_stops_at_each_of_our_end_tokens(template, tmp_path):
    source = write_model(tmp_path / "source", tokenizer=chat_tokenizer(template))
    run("export", "--name", source, "--output", tmp_path / "model.gguf")
    chat, messages = ChatTemplate(Pretrained(name=source).tokenizer), exchange("hi", "yes") + exchange("so", "")[:1]
    with serving("--model", tmp_path / "model.gguf") as server:
        assert server.ids(server.ask("/apply-template", messages=messages)["prompt"]) == chat.prompt(
            Conversation(messages)
        )
        for end in {*chat.stop_ids, chat.tokenizer.eos_id}:
            answer = server.ask("/completion", prompt="a", n_predict=4, logit_bias=[[end, 100]])
            assert (answer["stop_type"], answer["content"]) == ("eos", "")


@needs_llama_cpp
def test_our_default_chat_template_works_in_llama_cpp(storyteller, tmp_path):
    assistant, messages = Assistant(checkpoint.load(storyteller)), exchange("cat", "")[:1]
    export_gguf(assistant.model, tmp_path / "model.gguf")
    with serving("--model", tmp_path / "model.gguf") as server:
        answer = server.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6)
    [ours] = assistant.answers([Conversation(messages)], Sampling(temperature=0, max_new_tokens=6))
    assert answer["usage"]["prompt_tokens"] == len(assistant.prompt(Conversation(messages)))
    assert answer["choices"][0]["message"]["content"].strip() == ours.strip()


def edited(folder, **parts):
    library = byte_level()
    for name, part in parts.items():
        setattr(library, name, part)
    return saved(library, folder)


def with_stripping_token(folder):
    library = byte_level()
    library.add_tokens([AddedToken("<mask>", lstrip=True)])
    return saved(library, folder)


def with_unreachable_word(folder):
    definition = json.loads(byte_level().to_str())
    definition["model"]["ignore_merges"] = True
    definition["model"]["vocab"]["zqzq"] = len(definition["model"]["vocab"])
    return saved(tokenizers.Tokenizer.from_str(json.dumps(definition)), folder)


ADDS_EOS = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
REFUSED = {
    "is a GCLM": lambda folder: lively(),
    "trained with --model.activation swiglu": lambda folder: gpt(activation="relu2"),
    "--data.reduce_vocab false": lambda folder: gpt(ReducedTokenizer(load_tokenizer("bytes"), [97])),
    r"bytes \(reduced\)": lambda folder: family("llama", ReducedTokenizer(load_tokenizer("bytes"), [97])),
    "is a mistral": lambda folder: family("mistral"),
    "activation gelu": lambda folder: family("llama", hidden_act="gelu"),
    "yarn": lambda folder: family("qwen2", rope_parameters={"rope_type": "yarn", "factor": 2.0}),
    "sliding window": lambda folder: family("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "attention biases": lambda folder: family("qwen3", attention_bias=True),
    "own head_dim": lambda folder: Pretrained(name=write_model(folder, "qwen2", head_dim=16)),
    "not a byte-level BPE": lambda folder: gpt(saved(sentencepiece("Metaspace"), folder)),
    "would not cut": lambda folder: gpt(split_by(folder, r"\S+|\s+")),
    "not cut text": lambda folder: gpt(saved(byte_level(add_prefix_space=True), folder)),
    "normalises": lambda folder: gpt(edited(folder, normalizer=normalizers.Lowercase())),
    "other tokens to a text": lambda folder: family("llama", edited(folder, post_processor=ADDS_EOS)),
    "<mask> depends": lambda folder: gpt(with_stripping_token(folder)),
    "other ids .* zqzq": lambda folder: gpt(with_unreachable_word(folder)),
    "combining marks": lambda folder: gpt(train_bpe(["यह किताब हिंदी में है " * 20], 290)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_llama_cpp_would_run_differently_is_refused_with_the_way_that_works(reason, tmp_path):
    with pytest.raises(UserError, match=f"{reason}.*Give --output a folder"):
        export_gguf(REFUSED[reason](tmp_path), tmp_path / "out/model.gguf")
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_exact_is_said(tmp_path, caplog):
    export_gguf(family("qwen2", qwen_tokenizer(tmp_path)), tmp_path / "model.gguf", "q8_0")
    assert "NFC" in caplog.text and "float16 holds model.layers.0.mlp.down_proj" in caplog.text


@pytest.mark.parametrize(("value", "dtype"), [(torch.nan, "float32"), (1e5, "float16")])
def test_weights_that_the_type_cannot_hold_are_refused(tmp_path, value, dtype):
    model = gpt()
    model.head.weight.data[0, 0] = value
    with pytest.raises(UserError, match="not finite"):
        export_gguf(model, tmp_path / "model.gguf", dtype)


def test_bad_options_are_refused_before_the_model_is_read(tmp_path, monkeypatch):
    def refused(message, output, *options):
        with pytest.raises(UserError, match=message):
            run("export", "--output", tmp_path / output, *(options or ("--ckpt_path", "absent")))

    (tmp_path / "used.gguf").write_text("mine")
    refused("already exists", "used.gguf")
    refused("already exists", ".")
    refused("leave out --adapter", "new.gguf", "--ckpt_path", "absent", "--adapter")
    refused("ends in .gguf", "folder", "--ckpt_path", "absent", "--dtype", "q8_0")
    transformers.GPT2Config().save_pretrained(tmp_path / "no_weights")
    refused("is a gpt2", "new.gguf", "--name", tmp_path / "no_weights")
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused('"gguf" extra', "new.gguf")
    assert (tmp_path / "used.gguf").read_text() == "mine" and len(list(tmp_path.iterdir())) == 2


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", fail)
    with pytest.raises(UserError, match="No space left"):
        export_gguf(gpt(), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
