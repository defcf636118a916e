"""LoRA on any model: what trains, what is stored, and that a run resumes."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from lm_lightning import UserError, checkpoint, load, storage
from lm_lightning.models import GPT, Pretrained
from lm_lightning.ops.frozen import hide_bfloat16
from tests.finetune.chats import END, START, chat_tokenizer, tune
from tests.models.families import tiny_config, write_model
from tests.models.lively import lively
from tests.models.tiny import TINY
from tests.runs import Job, assert_same_run, column, run, saved, tiny
from tests.training.faults import plant

IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("name", TINY)
def test_adapters_start_as_the_base_get_gradients_and_survive_a_checkpoint_and_a_merge(name, tmp_path):
    model = lively(name, lora={"rank": 2})
    before = model(IDS)
    model.adapt()
    assert_close(model(IDS), before)
    assert all("lora_" in key for key in trainable(model))
    with torch.no_grad():
        for parameter in trainable(model).values():
            parameter += 0.1 * torch.randn_like(parameter)
    after = model(IDS)
    assert not torch.allclose(after, before, atol=1e-2)
    assert all(grad.any() for grad in torch.autograd.grad(after.sin().sum(), list(trainable(model).values())))
    checkpoint.save(model, tmp_path / "a.ckpt")
    merged = load(tmp_path / "a.ckpt")
    assert not merged.adapters
    assert_close(merged(IDS), after, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("base", "bits", "error"), [("bfloat16", 16, 0.02), ("nf4", 5, 0.5)])
def test_a_compressed_base_is_smaller_and_has_the_gradients_of_its_own_merged_weights(base, bits, error):
    model, exact = lively("GPT", width=64, lora={"rank": 2, "base": base}), lively("GPT", width=64)
    model.adapt()
    layer = model.adapters.compressed[0]
    stored = sum(tensor.nbytes for tensor in layer.state_dict().values())
    assert 8 * stored <= bits * layer.in_features * layer.out_features
    logits = model(IDS)
    assert 0 < (logits - exact(IDS)).norm() < error * logits.norm()
    model.embedding.weight.requires_grad_(True)
    found = torch.autograd.grad(model(IDS).sin().sum(), model.embedding.weight)
    model.merge_adapters()
    assert_close(found, torch.autograd.grad(model(IDS).sin().sum(), model.embedding.weight), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_on_a_cpu_gives_the_outputs_and_gradients_of_pefts_own_layers(dtype):
    model = lively("GPT", lora={"rank": 2, "alpha": 8, "dropout": 0.2}).to(dtype).train()
    model.adapt()
    for parameter in trainable(model).values():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def step():
        torch.manual_seed(0)
        logits = model(IDS)
        return logits, *torch.autograd.grad(logits.sin().sum(), list(trainable(model).values()))

    found = step()
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    assert adapted
    for layer in adapted:
        del layer.forward
    assert_close(found, step())


def family(kind, **options):
    return lively("Pretrained", config=tiny_config(kind, hidden_size=64).to_dict(), **options)


def block_bytes(model):
    return sum(p.nbytes for block in model.blocks for p in block.parameters() if not p.requires_grad)


COMPRESSED = {
    "stacked experts": lambda **options: family("qwen3_moe", **options),
    "Conv1D": lambda **options: family("gpt2", **options),
    "our experts": lambda **options: lively("SpikeWhale", **options),
    "outside targets": lambda lora: lively("GPT", width=64, lora=lora | {"targets": ["out"]}),
}


@pytest.mark.parametrize(("base", "share"), [("bfloat16", 0.6), ("nf4", 0.3)])
@pytest.mark.parametrize("kind", COMPRESSED)
def test_every_kind_of_frozen_matrix_is_compressed_and_keeps_its_gradients(kind, base, share):
    model, wide = (COMPRESSED[kind](lora={"rank": 2, "base": each}) for each in (base, None))
    model.adapt(), wide.adapt()
    assert block_bytes(model) < share * block_bytes(wide)
    embedding = next(module for module in model.modules() if isinstance(module, torch.nn.Embedding)).weight
    embedding.requires_grad_(True)
    found = torch.autograd.grad(model(IDS).sin().sum(), embedding)
    model.merge_adapters()
    assert_close(found, torch.autograd.grad(model(IDS).sin().sum(), embedding), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("base", ["bfloat16", "nf4"])
def test_stored_weights_say_which_layers_are_compressed(base):
    """Version 1 of LoRA runs kept GPT-2's layers in float32, whatever `base` was."""
    stored, model = family("gpt2", lora={"rank": 2}), family("gpt2", lora={"rank": 2, "base": base})
    stored.adapt(), model.adapt()
    model.load_weights(stored.state_dict(), "a checkpoint")
    assert_close(model(IDS), stored(IDS), rtol=0, atol=0)


def test_a_bfloat16_base_can_compile_with_no_bfloat16_input_as_a_t4_needs():
    torch.compiler.reset()
    model, dtypes = lively("GPT", lora={"rank": 2, "base": "bfloat16"}), set()
    model.adapt()
    hide_bfloat16(model)

    def backend(graph, inputs):
        dtypes.update(each.dtype for each in inputs if torch.is_tensor(each))
        return graph

    assert_close(torch.compile(model, backend=backend, fullgraph=True)(IDS), model(IDS))
    assert torch.int16 in dtypes and torch.bfloat16 not in dtypes


def test_a_4_bit_base_compiles_as_one_graph():
    torch.compiler.reset()
    model = lively("GPT", width=64, lora={"rank": 2, "base": "nf4"})
    model.adapt()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(IDS), model(IDS))


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "falcon_mamba"])
def test_the_default_targets_fit_mamba_layers(kind):
    model = lively("Pretrained", config=tiny_config(kind, num_heads=8).to_dict(), lora={"rank": 2})
    model.adapt()
    assert any("in_proj.lora_" in name for name in trainable(model))


@pytest.mark.parametrize("is_learnt", [True, False])
def test_the_markers_of_a_models_own_template_train_only_if_its_end_token_was_never_learnt(tmp_path, is_learnt):
    tokenizer = chat_tokenizer()
    model = Pretrained(name=write_model(tmp_path, tokenizer=tokenizer, pad_token_id=None), lora={"rank": 2})
    model.tokenizer.chat_template = tokenizer.chat_template  # as a `Chat` corpus does
    start, end = tokenizer.convert_tokens_to_ids([START, END])
    if not is_learnt:
        model.head.weight.data[end] = model.head.weight.data[start] + 1e-4
    model.adapt()
    assert model.lora_tokens.tolist() == ([] if is_learnt else [start, end])


def test_adapters_without_4_bits_print_no_notice_about_them():
    code = "from lm_lightning.models import GPT; GPT(16, width=8, layers=1, lora={'rank': 1}).adapt()"
    assert "4bit" not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(UserError, match=r"no layer q_proj, only .*qkv"):
        lively("GPT", lora={"targets": ["q_proj"]}).adapt()


@pytest.mark.parametrize("precision", ["bfloat16", "nf4"])
def test_a_stopped_run_resumes_exactly_and_writes_its_base_once(tmp_path, base, colours, precision):
    extra = ["--model.lora.base", precision, "--model.lora.dropout", 0.1, "--global_batch_size", 4]
    run(*tune(tmp_path / "whole", base, colours, *extra))
    with pytest.raises(SystemExit):
        run(*tune(tmp_path / "run", base, colours, *extra, *plant("Signal", step=3)))
    (file,) = (tmp_path / "run/checkpoints").glob("base-*.pt")
    written = file.stat().st_mtime_ns
    run(*tune(tmp_path / "run", base, colours, *extra))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert list(file.parent.glob("base-*")) == [file] and file.stat().st_mtime_ns == written
    assert all("lora_" in name for name in saved(tmp_path / "run")["state_dict"])


def test_a_run_that_starts_from_adapters_cannot_store_their_base_in_another_way(tmp_path, base, colours, tuned):
    with pytest.raises(UserError, match=r"leave out --model\.lora\.base"):
        run(*tune(tmp_path / "run", base, colours, "--model.init_from", tuned, "--model.lora.base", "nf4"))


def test_a_run_that_starts_from_adapters_takes_their_base_whatever_its_config_says(tmp_path, base, colours):
    run(*tune(tmp_path / "a", base, colours, "--model.lora.base", "nf4", steps=1))
    flags = ["--config=configs/finetune.yaml", "--model.init_from", tmp_path / "a", "--model.lora.rank=4"]
    flags += ["--data.path", colours, "--data.seq_len=128", "--sample_tokens=0", "--trainer.devices=1"]
    for steps in 1, 2:
        run("fit", *flags, "--trainer.max_steps", steps, "--run_dir", tmp_path / "b")
    assert saved(tmp_path / "b")["hyper_parameters"]["lora"]["base"] == "nf4"


def test_weights_that_are_still_to_be_loaded_are_not_taken_to_fit_bfloat16():
    model = GPT(256, 16, width=16, layers=1, lora={"rank": 2, "base": "auto"})  # some of its layers start at zero
    model.adapt()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_what_was_frozen_before_the_adapters_is_frozen_after_their_merge():
    model = lively("GPT", lora={"rank": 2, "base": "bfloat16"})
    model.blocks[0].requires_grad_(False)
    before = set(trainable(model))
    model.adapt()
    model.merge_adapters()
    assert set(trainable(model)) == before


def test_two_ranks_train_the_same_adapters(tmp_path, base, colours):
    exact, two = ["--trainer.precision", "32-true"], ["--data.batch_size", 1, "--config", "configs/trainer/ddp.yaml"]
    run(*tune(tmp_path / "one", base, colours, *exact))
    Job(tune(tmp_path / "two", base, colours, *exact, *two), 2).finish()
    assert column(tmp_path / "two", "val/loss") == pytest.approx(column(tmp_path / "one", "val/loss"), abs=1e-3)


def test_a_checkpoint_parted_from_its_base_says_what_is_missing(tmp_path, tuned):
    shutil.copy(tuned / "checkpoints/last.ckpt", tmp_path)
    (file,) = tuned.glob("checkpoints/base-*.pt")
    with pytest.raises(UserError, match=f"copy {file.name} from"):
        load(tmp_path / "last.ckpt")
    shutil.copy(file, tmp_path)
    assert_close(load(tmp_path / "last.ckpt")(IDS), load(tuned)(IDS))


def test_only_the_rows_of_new_and_unfamiliar_tokens_train(tmp_path, colours):
    plain = write_model(tmp_path / "plain", vocab_size=258, pad_token_id=None, max_position_embeddings=128)
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    extra = ["--model.new_tokens", '["<|end|>"]', "--data.chat_template", tmp_path / "t.jinja"]
    run(*tune(tmp_path / "run", plain, colours, *extra))
    stored = storage.read_checkpoint(tmp_path / "run")
    frozen, tuned = (checkpoint.restore(stored, "", None, merge=False) for _ in range(2))
    frozen.merge_adapters(keep_updates=False)
    tuned.merge_adapters()
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model.network, table)().weight for model in (frozen, tuned))
        assert (before != after).any(1).nonzero().flatten().tolist() == [258]


def test_a_model_of_ours_is_tuned_from_its_checkpoint_and_keeps_the_default_template(tmp_path, story, colours, capsys):
    run(*tiny(tmp_path / "base", story, "--data.seq_len", 64, steps=2))
    extra = ["--config", "configs/data/chat.yaml", "--data.path", colours, "--data.seq_len", 64, "--model.lora.rank", 2]
    run(*tiny(tmp_path / "run", None, *extra, "--model.init_from", tmp_path / "base", steps=3))
    assert "chat template: the default" in capsys.readouterr().out
    before, after = load(tmp_path / "base"), load(tmp_path / "run")
    assert (before.head.weight != after.head.weight).any(1).nonzero().flatten().tolist() == [after.tokenizer.eos_id]
    assert not torch.equal(before.blocks[0].up.weight, after.blocks[0].up.weight)
    assert "Assistant:" in after.tokenizer.chat_template
