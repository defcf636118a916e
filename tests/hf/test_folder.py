import copy
import errno
import json
import textwrap

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lm_lightning import checkpoint, generate
from lm_lightning.errors import UserError
from lm_lightning.hf import LmLightningTokenizer, export
from lm_lightning.models import Pretrained
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer, train_bpe
from tests.hf.exported import reloaded
from tests.models.families import byte_tokenizer, write_model
from tests.models.lively import lively
from tests.models.tiny import LLAMA
from tests.runs import run
from tests.tokenization.examples import PROSE, saved, sentencepiece

TEXT = PROSE[40_000:45_000] + " 你好世界 🌍 , it 's  \n\n"
TOKENIZERS = {
    "bpe": lambda folder: train_bpe([PROSE[:30_000]], 800),
    "sentencepiece": lambda folder: saved(sentencepiece("Prepend"), folder),
    "reduced": lambda folder: ReducedTokenizer(train_bpe([PROSE[:30_000]], 800), range(300, 700, 3)),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_our_models_keep_their_token_ids(kind, tmp_path):
    ours, text = TOKENIZERS[kind](tmp_path), TEXT + "<|endoftext|> </s>"
    _, theirs = reloaded(lively(tokenizer=ours), tmp_path / "out")
    ids = theirs(text).input_ids
    assert ids == ours.encode(text)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos_id)
    assert theirs.decode([*ids, ours.eos_id]) == text + "<|endoftext|>"
    assert theirs.decode([*ids, ours.eos_id], skip_special_tokens=True) == text


@pytest.mark.parametrize("kind", [*TOKENIZERS, "gpt2"])
def test_a_pretrained_model_keeps_its_class_and_ids_and_needs_us_only_if_reduced(kind, tmp_path):
    ours = TOKENIZERS[kind](tmp_path) if kind in TOKENIZERS else load_tokenizer(kind)
    model, theirs = reloaded(lively("Pretrained", ours), tmp_path / "out")
    assert type(model).__name__ == "LlamaForCausalLM"
    assert model.generation_config.eos_token_id == theirs.eos_token_id == ours.eos_id
    assert theirs(TEXT).input_ids == ours.encode(TEXT)
    assert isinstance(theirs, LmLightningTokenizer) == (kind == "reduced")


def test_a_chat_model_comes_out_of_a_checkpoint_with_its_template(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[{{ messages[0].content }}]")
    export(lively("Pretrained", saved(sentencepiece("Metaspace"), tmp_path)), tmp_path / "start")
    model = Pretrained(name=str(tmp_path / "start"))
    checkpoint.save(model, tmp_path / "chat.ckpt")
    theirs, tokenizer = reloaded(checkpoint.load(tmp_path / "chat.ckpt"), tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s>[hi]"
    ids = torch.tensor([[5, 300, 400]])
    assert torch.equal(theirs(ids).logits, model.eval()(ids))


@pytest.mark.parametrize("kind", ["bpe", "reduced"])
def test_the_printed_lines_load_the_right_tokenizer_where_auto_tokenizer_would_not(kind, tmp_path, caplog):
    caplog.set_level("INFO", "lm_lightning")
    ours, names = TOKENIZERS[kind](tmp_path), {}
    export(lively("Pretrained", ours, config=LLAMA | {"model_type": "qwen2"}), tmp_path)
    assert "wrong ids" in caplog.text
    exec(textwrap.dedent(caplog.messages[-1].partition("\n")[2]), names)
    assert names["tokenizer"](TEXT).input_ids == ours.encode(TEXT)


@pytest.mark.parametrize("output", [".", "gclm.ckpt"])
def test_a_used_output_is_left_alone(tmp_path, output):
    checkpoint.save(lively(), tmp_path / "gclm.ckpt")
    before = (tmp_path / "gclm.ckpt").read_bytes()
    with pytest.raises(UserError, match="already exists"):
        run("export", "--ckpt_path", tmp_path / "gclm.ckpt", "--output", tmp_path / output)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_our_model_gets_bos_before_a_prompt_here_and_in_its_export(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    model, fed = lively(tokenizer=load_tokenizer(str(tmp_path))), []
    _, theirs = reloaded(model, tmp_path / "out")
    model.embedding.register_forward_pre_hook(lambda _, args: fed.extend(args[0][0].tolist()))
    list(generate(model, "hi", max_new_tokens=1))
    assert fed == theirs("hi").input_ids == byte_tokenizer().encode("hi")


def test_the_generation_config_and_sentencepiece_file_are_kept_in_a_form_that_transformers_4_reads(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    write_model(source, tokenizer=tokenizer)
    settings = {"eos_token_id": [257, 258], "temperature": 0.6}  # `save_pretrained` would ask for do_sample
    (source / "generation_config.json").write_text(json.dumps(settings))
    (source / "tokenizer.model").write_bytes(b"\x00pieces")
    checkpoint.save(Pretrained(name=str(source)), tmp_path / "model.ckpt")
    run("export", "--ckpt_path", tmp_path / "model.ckpt", "--output", out)
    assert json.loads((out / "generation_config.json").read_text()).items() >= settings.items()
    assert (out / "tokenizer.model").read_bytes() == b"\x00pieces"
    config = json.loads((out / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    assert "<turn>" in transformers.AutoTokenizer.from_pretrained(out).all_special_tokens


LINEAR = {"rope_type": "linear", "factor": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("llama", {"rope_theta": 1e5}),
        (
            "llama",
            {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"type": "llama3", "original_max_position_embeddings": 8}},
        ),
        ("phi", {"rope_theta": 1e5, "partial_rotary_factor": 0.25}),
        ("phi3", {"rope_theta": 1e5, "rope_scaling": LONG, "original_max_position_embeddings": 16}),
        ("gpt_neox", {"rotary_emb_base": 1e5, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 1e5, "rope_local_base_freq": 500, "rope_scaling": LINEAR | {"type": "linear"}}),
    ],
)
def test_rotary_settings_come_out_under_the_keys_of_transformers_4_too(tmp_path, caplog, kind, older):
    source = write_model(tmp_path / "source", kind, **copy.deepcopy(older))
    export(Pretrained(name=source), tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert {key: written.get(key) for key in older} == older and "older spelling" not in caplog.text
    assert ("rope_scaling" in written) == ("rope_scaling" in older) and written["torch_dtype"] == "float32"
    configs = (transformers.AutoConfig.from_pretrained(folder) for folder in (source, tmp_path / "out"))
    assert next(configs).rope_parameters == next(configs).rope_parameters


def test_rotary_settings_that_older_readers_cannot_be_given_are_named(tmp_path, caplog):
    parameters = {name: LINEAR | {"rope_theta": 1e4} for name in ("full_attention", "sliding_attention")}
    export(
        Pretrained(name=write_model(tmp_path / "source", "gemma3_text", rope_parameters=parameters)), tmp_path / "out"
    )
    assert "no older spelling" in caplog.text


@pytest.mark.parametrize("new_tokens", [None, ["<turn>"]])
def test_an_adapter_with_token_rows_says_that_other_runtimes_need_the_merged_model(tmp_path, caplog, story, new_tokens):
    words = ["--model.name", write_model(tmp_path / "source"), "--model.lora.rank", 2, "--data.path", story]
    words += ["--model.new_tokens", json.dumps(new_tokens), "--data.seq_len", 16, "--trainer.max_steps", 1]
    words += ["--trainer.limit_val_batches", 1, "--sample_tokens", 0, "--run_dir", tmp_path / "run"]
    run("fit", "--config", "configs/pretrained.yaml", "--trainer.precision", "32-true", *words)
    run("export", "--ckpt_path", tmp_path / "run", "--output", tmp_path / "out", "--adapter")
    has_rows = any("trainable_tokens" in name for name in load_file(tmp_path / "out/adapter_model.safetensors"))
    assert has_rows == bool(new_tokens) == ("vLLM, export without --adapter" in caplog.text)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["Pretrained", "GPT", "GCLM"])
def test_dtype_casts_the_weights(tmp_path, name, dtype):
    checkpoint.save(lively(name), tmp_path / "model.ckpt")
    run("export", "--ckpt_path", tmp_path / "model.ckpt", "--output", tmp_path / "out", "--dtype", dtype)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == dtype
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {
        getattr(torch, dtype)
    }


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda network: setattr(network.config, "mlp_bias", True), "does not load with .*bias"),
        (lambda network: setattr(network.config, "hidden_act", "tanh"), "does not predict what the model does"),
        (lambda network: network.lm_head.weight.data.fill_(torch.inf), "not finite"),
    ],
)
def test_a_folder_that_would_not_give_the_model_back_is_not_left(tmp_path, spoil, message):
    model = lively("Pretrained")
    spoil(model.network)
    with pytest.raises(UserError, match=message):
        export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_no_half_written_folder(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LmLightningTokenizer, "save_vocabulary", fail)
    with pytest.raises(UserError, match="No space left"):
        export(lively(), tmp_path)
    assert not list(tmp_path.iterdir())
