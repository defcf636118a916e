import json
import os
from pathlib import Path

import huggingface_hub as hub
import lightning as L
import pytest
import torch
import transformers
from huggingface_hub.utils import httpx
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lm_lightning import UserError, generate, load, storage
from lm_lightning.__main__ import run
from lm_lightning.checkpoint import save
from lm_lightning.models import Cache, Pretrained
from lm_lightning.models.pretrained import loading
from tests.models.losses import loss_of
from tests.models.tiny import LLAMA, tiny

OLMOE = LLAMA | {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}
GEMMA = LLAMA | {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4}
REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "homemade"

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        os.environ["HOMEMADE_RAN"] = "yes"
"""
FORMATS = Path(__file__).parents[1] / "formats" / "models_v1"
IDS = torch.randint(257, (2, 13), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama with tied weights and a tokenizer, as `save_pretrained` leaves it."""
    tiny("Pretrained", 264, config=LLAMA | {"tie_word_embeddings": True}).network.save_pretrained(tmp_path)
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_trains_like_its_network(model):
    """The library shifts the labels itself, and adds its own router loss."""
    model.eval()
    assert_close(model(IDS), model.network(IDS).logits)
    expected = model.network(IDS, labels=IDS).loss
    found = loss_of(model, IDS[:, :-1], IDS[:, 1:])[0] / IDS[:, 1:].numel()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)))


@pytest.mark.parametrize(
    ("config", "scale", "cap"),
    [
        (LLAMA, 1, None),
        (GPT2, 1, None),
        (GEMMA, 1, 2),
        (LLAMA | {"model_type": "granite", "logits_scaling": 3.0}, 1 / 3, None),
        (LLAMA | {"model_type": "cohere", "logit_scale": 0.25}, 0.25, None),
        ({"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, 1, None),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_chunked_loss_and_the_cache_give_the_models_own_numbers(config, scale, cap):
    model = tiny("Pretrained", config=config | {"initializer_range": 0.1})
    assert model.has_linear_head() and not model.has_weights and len(model.blocks) == 2
    assert (model.logit_scale, model.logit_softcap) == (pytest.approx(scale), cap)
    assert_trains_like_its_network(model)
    cache = Cache()
    with torch.no_grad():
        pieces = [model(piece, cache) for piece in IDS.split([10, 1, 1, 1], 1)]
        assert_close(torch.cat(pieces, 1), model(IDS), atol=1e-4, rtol=1e-4)


def test_a_head_of_another_form_still_gives_the_models_own_logits(monkeypatch):
    plain = transformers.LlamaForCausalLM.forward

    def forward(self, input_ids, labels=None, **options):
        output = plain(self, input_ids, **options)
        output.logits = output.logits.clamp(max=0.1)
        if labels is not None:
            output["loss"] = self.loss_function(output.logits, labels, self.vocab_size)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    model = tiny("Pretrained")
    assert not model.has_linear_head()
    assert model.parameter_groups()["head"] == [model.network.lm_head.weight]
    assert_trains_like_its_network(model)


def test_distilgpt2_has_its_own_loss_and_tokenizer():
    try:
        model = Pretrained(name="distilbert/distilgpt2")
    except UserError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip(str(error))
    ids = torch.tensor([model.tokenizer.encode("The quick brown fox jumps over the lazy dog.")])
    assert model.has_weights and not model.training and model.max_len == 1024
    with torch.no_grad():
        assert_close(loss_of(model, ids[:, :-1], ids[:, 1:])[1].mean(), model.network(ids, labels=ids).loss)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_router_loss_is_trained_on_and_kept_out_of_the_nats(recompute):
    model = tiny("Pretrained", config=OLMOE, activation_checkpointing=recompute)
    model.accelerate()
    inputs, targets = IDS[:, :-1], IDS[:, 1:]
    total, nats, means = loss_of(model, inputs, targets)
    each = [model.network(row[None], output_router_logits=True).aux_loss for row in inputs]
    assert_close(means["router_loss"], sum(each) / 2)
    assert_close(total, nats.sum() + 0.05 * targets.numel() * means["router_loss"])
    assert_close(nats, nn.functional.cross_entropy(model(inputs).mT, targets, reduction="none"))

    routers = [block.mlp.gate.weight for block in model.blocks]
    with torch.no_grad():  # every token leans one way, and the first two experts take them all
        model.network.get_input_embeddings().weight += 1
        for router in routers:
            router[:2] += 0.05
    collapsed = loss_of(model, inputs, targets)[2]["router_loss"]
    assert collapsed > 1.3 * means["router_loss"]
    assert all(grad.any() for grad in torch.autograd.grad(collapsed, routers))
    assert loss_of(model.eval(), inputs, targets)[2] == {}


def test_idle_experts_are_not_counted_as_active():
    counts = tiny("Pretrained", config=OLMOE).parameter_counts()
    assert counts["total"] - counts["active"] == 2 * 2 * 3 * 32 * 48  # layers, idle experts, matrices


def test_idle_experts_count_the_same_in_four_bits():
    model = tiny("Pretrained", config=OLMOE, lora={"rank": 2, "base": "nf4"})
    dense = model.idle_parameters()
    model.adapt()
    assert model.idle_parameters() == dense + dense // 64  # with a scale for each 64 weights


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_of_the_first_release_continues_with_each_parameters_own_moments(optimizer):
    """That release had Mamba's A_log in the group `matrix`. The stored sums are of each parameter's first moment."""
    path, found = FORMATS / f"mamba_{optimizer}.ckpt", {}
    model, expected = load(path), json.loads((FORMATS / "mamba_moments.json").read_text())[optimizer]

    class Moments(L.Callback):
        def on_train_start(self, trainer, model):
            for name, parameter in model.named_parameters():
                if state := trainer.optimizers[0].state.get(parameter):
                    found[name] = state.get("exp_avg", state.get("momentum")).abs().sum().item()

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = L.Trainer(accelerator="cpu", max_steps=4, callbacks=[Moments()], **options)
    trainer.fit(model, DataLoader([(IDS[:, :8] % 8, IDS[:, 1:9] % 8)] * 2, None), ckpt_path=path)
    if optimizer == "muon":  # AdamW takes over A_log, and cannot use Muon's momentum
        expected = {name: value for name, value in expected.items() if not name.endswith("A_log")}
    assert found == pytest.approx(expected, rel=1e-5, abs=0) and trainer.global_step == 4


def test_a_folder_loads_quietly_and_its_checkpoint_needs_nothing_else(folder, capfd):
    capfd.readouterr()
    tokenizer, context = Pretrained.bundled_tokenizer({"name": str(folder)})
    model = Pretrained(name=str(folder), vocab_size=tokenizer.vocab_size, seq_len=16)
    assert capfd.readouterr() == ("", "")
    assert (context, model.vocab_size, model.tokenizer.fingerprint) == (128, 264, tokenizer.fingerprint)
    assert set(model.parameter_groups()) == {"embedding", "matrix", "vector"}
    assert_close(model(IDS), transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)
    for file in folder.iterdir():
        file.unlink()

    save(model, folder / "model.ckpt")
    loaded = load(folder / "model.ckpt")
    assert loaded.head.weight is loaded.network.get_input_embeddings().weight
    assert loaded.settings() == model.settings() | {"config": loaded.settings()["config"]}
    assert_close(loaded(IDS), model(IDS))
    assert Pretrained.from_settings(model.settings() | {"vocab_size": tokenizer.vocab_size}).vocab_size == 264
    assert list(generate(loaded, "a", max_new_tokens=20, seed=0)) == list(
        generate(model, "a", max_new_tokens=20, seed=0)
    )


def test_the_command_line_scores_fine_tunes_and_goes_on_from_a_checkpoint(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "text.txt").write_text("".join(f"{n} is followed by {n + 1}.\n" for n in range(300)))
    flags = ["--config", "configs/pretrained.yaml", "--data.path", "text.txt", "--data.seq_len", "32"]
    named = [*flags, "--model.name", str(folder)]

    def fit(run_dir, steps, *more):
        run(["fit", *more, "--run_dir", run_dir, "--trainer.max_steps", steps, "--model.optim.lr", "0.01"])
        return json.loads((folder / run_dir / "result.json").read_text())["val/loss"]

    run(["validate", *named, "--output", "before.json"])
    losses = [
        json.loads((folder / "before.json").read_text())["val/loss"],
        fit("a", "4", *named),
        fit("a", "8", *named),
    ]
    losses.append(fit("b", "4", *flags, "--model.init_from", "a/checkpoints/last.ckpt"))
    assert losses == sorted(set(losses), reverse=True)
    with pytest.raises(UserError, match="tokenizer bytes does not fit"):
        fit("c", "1", *named, "--data.tokenizer", "bytes")
    fit("d", "1", *flags, "--model.name", "null", "--model.config", json.dumps(LLAMA), "--data.tokenizer", "bytes")
    assert load("d/checkpoints/last.ckpt").tokenizer.name == "bytes"


def test_dtype_and_attention_are_honoured_and_stored(folder):
    save(Pretrained(name=str(folder), dtype="bfloat16", attn_implementation="eager"), folder / "model.ckpt")
    network = load(folder / "model.ckpt").network
    assert (network.dtype, network.config._attn_implementation) == (torch.bfloat16, "eager")


def test_fresh_weights_take_the_architecture_and_any_vocabulary(folder):
    settings = {"name": str(folder), "fresh_weights": True, "config": {"num_hidden_layers": 3}}
    model = Pretrained(vocab_size=300, **settings)
    assert Pretrained.bundled_tokenizer(settings) is None and model.tokenizer is None and not model.has_weights
    assert model.training and len(model.blocks) == 3 and model(IDS).shape == (2, 13, 300)


def test_remote_code_runs_only_when_the_user_asks(folder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.syspath_prepend(folder / "modules")
    monkeypatch.setenv("HOMEMADE_RAN", "no")
    (folder / "homemade.py").write_text(REMOTE_CODE)
    code = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
    edit_config(folder, model_type="homemade", auto_map=code)
    with pytest.raises(UserError, match="trust_remote_code true"):
        Pretrained(name=str(folder))
    assert os.environ["HOMEMADE_RAN"] == "no"

    model = Pretrained(name=str(folder), trust_remote_code=True)
    assert os.environ.pop("HOMEMADE_RAN") == "yes"
    save(model, folder / "model.ckpt")
    with pytest.raises(UserError, match=r"--model lm_lightning\.models\.pretrained\.RemoteCode"):
        load(folder / "model.ckpt")
    checkpoint = storage.read_checkpoint(folder / "model.ckpt")
    settings = checkpoint[storage.KEY]["settings"]
    settings["config"]["model_type"], settings["trust_remote_code"] = "llama", False
    assert type(Pretrained.from_settings(settings).network) is transformers.LlamaForCausalLM
    assert "HOMEMADE_RAN" not in os.environ
    assert_close(load(folder / "model.ckpt", "lm_lightning.models.pretrained.RemoteCode")(IDS), model(IDS))


def test_a_checkpoint_cannot_ask_for_a_kernel_or_reach_the_hub(monkeypatch):
    settings = tiny("Pretrained").settings() | {"name": "some/model", "attn_implementation": "some/kernel"}
    settings["config"] |= {"attn_implementation": "some/kernel", "experts_implementation": "some/kernel"}
    plain, seen = loading.fresh_model, []

    def watched(config, **options):
        seen.append((hub.is_offline_mode(), config._attn_implementation, config._experts_implementation))
        return plain(config, **options)

    monkeypatch.setattr(loading, "fresh_model", watched)
    monkeypatch.setattr(loading, "hub_file", lambda *_: pytest.fail("the name was looked up"))
    assert Pretrained.from_settings(settings).network.config._attn_implementation == "sdpa"
    assert seen == [(True, None, None)]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub.errors.GatedRepoError, "some/model is gated.*hf auth login"),
        (hub.errors.RepositoryNotFoundError, "There is no model 'some/model'"),
        (hub.errors.HfHubHTTPError, "Cannot fetch some/model from the Hub.*local folder"),
    ],
)
def test_a_model_that_the_hub_will_not_give_is_explained(monkeypatch, error, message):
    def refuse(url):
        raise error("refused", response=httpx.Response(503, request=httpx.Request("HEAD", url)))

    monkeypatch.setattr(hub, "get_hf_file_metadata", refuse)
    with pytest.raises(UserError, match=message):
        Pretrained.bundled_tokenizer({"name": "some/model"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 50257}, "a tokenizer of 50257 ids does not fit"),
        ({"seq_len": 129}, "longer than this model's 128 positions"),
        ({"config": {"num_hiden_layers": 1}}, "no setting 'num_hiden_layers'"),
        ({"config": {"num_hidden_layers": 3}}, r"no weights that fit model\.layers\.2"),
        ({"config": {"intermediate_size": 8}}, r"no weights that fit model\.layers\.0\.mlp"),
        ({"config": {"vocab_size": 100}}, "has 257 ids, and does not fit"),
        ({"config": GPT2}, "--model.name null"),
        ({"attn_implementation": "psychic"}, "psychic"),
        ({"dtype": "int8"}, "dtype is one of"),
        ({"name": "./no/such/folder"}, "not a folder with a config.json"),
        ({"name": None}, "no model_type"),
        ({"name": None, "config": {"model_type": "t5"}}, "no causal language model of the type 't5'"),
        ({"name": None, "config": LLAMA | {"num_attention_heads": 5}}, "attention heads"),
        ({"name": None, "config": {"model_type": "bert", "hidden_size": 24, "vocab_size": 20}}, "later tokens"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, settings, message):
    with pytest.raises(UserError, match=message) as caught:
        Pretrained(**{"name": str(folder)} | settings)
    assert "\n" not in str(caught.value)


def test_damaged_weights_are_refused(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    with pytest.raises(UserError, match=r"The weights of .* cannot be loaded"):
        Pretrained(name=str(folder))


def test_an_attention_that_needs_a_gpu_is_kept_and_not_run_while_loading(monkeypatch):
    def needs_gpu(*_, **__):
        raise RuntimeError("not on a CPU")

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "needs_gpu", needs_gpu)
    model = tiny("Pretrained", attn_implementation="needs_gpu")
    with pytest.raises(RuntimeError, match="not on a CPU"):
        model(IDS)


def test_a_vision_tower_is_frozen_and_all_else_gets_a_gradient():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = LLAMA | {"model_type": "gemma3_text", "head_dim": 8}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision | {"image_size": 64}}
    model = tiny("Pretrained", config=config | {"mm_tokens_per_image": 4})
    loss_of(model, IDS[:, :-1], IDS[:, 1:])[0].backward()
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (parameter.grad is not None) == ("language_model" in name), name
