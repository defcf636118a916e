"""`Pretrained` against `transformers` itself, over model families and kinds of tokenizer."""

import json
import threading
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from torch.testing import assert_close

from lm_lightning import UserError, checkpoint, generate, storage
from lm_lightning.inference.tokens import prompt_ids, stop_ids
from lm_lightning.models import Pretrained
from lm_lightning.optim import OptimSettings
from lm_lightning.optim.build import build_optimizer
from lm_lightning.tokenization import tokenizer_from_state
from tests.models.families import BOS, EOS, assert_equals_transformers, byte_tokenizer, oracle, tiny_config, write_model
from tests.models.losses import loss_of

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 4.0, 16.0, 32.0],
}
ATTENTION = (
    "llama mistral qwen2 qwen3 gemma2 gemma3_text gpt2 gpt_neox gptj opt bloom falcon mpt phi cohere granite olmo2"
)
MIXTURES = "mixtral olmoe qwen3_moe gpt_oss deepseek_v3 granitemoe"
FAMILIES = {name: {} for name in f"{ATTENTION} {MIXTURES}".split()} | {
    "phi3": {"original_max_position_embeddings": 12, "rope_parameters": LONGROPE},  # its cache goes stale at 12 tokens
    "mamba": {},
    "mamba2": {"num_heads": 8},
    "rwkv": {"attention_hidden_size": 32},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
}
TEXT = ["The barge left the lock at nine, with sacks of barley.", "It's the last boat (of 12) today!"]
SPECIALS = ["<unk>", "<s>", "</s>"]
IDS = torch.randint(256, (4, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_ids_loss_and_greedy_text_of_transformers(family, tmp_path, qwen_without_fla):
    assert_equals_transformers(write_model(tmp_path / "source", family, **FAMILIES[family]), tmp_path)


def trained(model, pre_tokenizer, decoder, trainer, template="<s> $A", **options):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    backend.train_from_iterator(TEXT, trainer(vocab_size=90, special_tokens=SPECIALS, show_progress=False, **options))
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def llama():
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(128, 256)), "▁", *map(chr, range(33, 127)), "▁t", "▁th"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab, [("▁", "t"), ("▁t", "h")], add_bos_token=True)


SPACES, WORDS = (pre_tokenizers.Metaspace(), decoders.Metaspace()), pre_tokenizers.Whitespace()
TOKENIZERS = {
    "sentencepiece bpe": llama,
    "unigram": lambda: trained(models.Unigram(), *SPACES, trainers.UnigramTrainer, "</s> $A", unk_token="<unk>"),
    "wordpiece": lambda: trained(
        models.WordPiece(unk_token="<unk>"), WORDS, decoders.WordPiece(), trainers.WordPieceTrainer, "<s> $A </s>"
    ),
    "word level": lambda: trained(models.WordLevel(unk_token="<unk>"), WORDS, None, trainers.WordLevelTrainer, "$A"),
    "word ends": lambda: trained(
        models.BPE(unk_token="<unk>"), WORDS, decoders.BPEDecoder(), trainers.BpeTrainer, end_of_word_suffix="</w>"
    ),
    "python": lambda: transformers.ByT5Tokenizer(extra_ids=0),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer_gives_the_ids_loss_and_greedy_text_of_transformers(kind, tmp_path):
    theirs = TOKENIZERS[kind]()
    special = {"bos_token_id": None, "eos_token_id": theirs.eos_token_id, "pad_token_id": None}
    folder = Path(write_model(tmp_path / "source", tokenizer=theirs, vocab_size=len(theirs), **special))
    # Bytes that are not UTF-8 have no text to compare.
    broken = [token for token in range(len(theirs)) if theirs.decode([token]) in ("", "\ufffd")]
    transformers.GenerationConfig(suppress_tokens=broken or None, **special).save_pretrained(folder)
    ours = assert_equals_transformers(folder, tmp_path, "the barge</s> left 世, it's").tokenizer
    for text in *TEXT, " the  lock\n世界":
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert ours.bos_id == {"unigram": 2, "word level": None, "python": None}.get(kind, 1)
    assert ours.byte_lengths[ours.encode("the barge left")].sum() in (14, 15)  # some count a space before the text
    assert tokenizer_from_state(json.loads(json.dumps(ours.state()))).fingerprint == ours.fingerprint


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_added_tokens_that_only_the_config_names_are_used(tmp_path):
    folder = Path(write_model(tmp_path / "source"))
    edit(folder / "tokenizer_config.json", added_tokens_decoder={"258": {"content": "lock", "special": False}})
    model = assert_equals_transformers(folder, tmp_path)
    assert model.tokenizer.encode("lock") == [258]


def test_added_tokens_past_the_models_vocabulary_are_refused_only_where_they_appear(tmp_path):
    tokenizer = byte_tokenizer("<image>")
    tokenizer.add_tokens(["barge"])
    folder = write_model(tmp_path / "source", tokenizer=tokenizer, vocab_size=258, pad_token_id=None)
    model = assert_equals_transformers(folder, tmp_path)
    assert model.tokenizer.vocab_size == 258
    with pytest.raises(UserError, match="'<image>', which the model has no embedding for"):
        generate(model, "an <image>")
    with pytest.raises(UserError, match="token 259"):
        model.tokenizer.encode("a barge")


def test_a_prompt_has_special_tokens_and_one_bos_but_training_text_has_none(tmp_path):
    model = Pretrained(name=write_model(tmp_path))
    assert prompt_ids(model, "<eos>") == prompt_ids(model, "<bos><eos>") == [BOS, EOS]
    assert len(model.tokenizer.encode("<bos><eos>")) == 10


def test_generation_follows_the_generation_config_to_any_of_its_end_tokens(tmp_path):
    folder = Path(write_model(tmp_path / "source"))
    edit(folder / "generation_config.json", repetition_penalty=5.0, do_sample=True, top_k=3, _from_model_config=False)
    ids, _, unstopped = oracle(folder, "The lock", 8)
    fifth = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=5, do_sample=False)
    last = byte_tokenizer().convert_ids_to_tokens(int(fifth[0, -1]))
    edit(folder / "generation_config.json", eos_token_id=[EOS, int(fifth[0, -1])])
    edit(folder / "tokenizer_config.json", extra_special_tokens=[last])
    assert len(oracle(folder, "The lock", 8)[2]) < len(unstopped)
    assert len(stop_ids(assert_equals_transformers(folder, tmp_path))) == 2


def test_generation_slides_past_the_context_and_leaves_no_thread_or_random_state_behind(tmp_path):
    model = Pretrained(name=write_model(tmp_path, "gpt2", n_positions=8, eos_token_id=None))
    threads, state, lengths = threading.active_count(), torch.get_rng_state(), []
    model.head.register_forward_hook(lambda _, args, output: lengths.append(output.dtype))
    with torch.autocast("cpu"):
        list(generate(model, "The lock", max_new_tokens=20, seed=0))
    assert lengths == [torch.bfloat16] * 20
    next(generate(model, "a", seed=0))
    assert threading.active_count() == threads and torch.equal(state, torch.get_rng_state())


def test_an_error_in_the_familys_generate_reaches_the_caller(tmp_path):
    model = Pretrained(name=write_model(tmp_path))
    model.head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(generate(model, "a"))


def test_a_head_that_the_config_wrongly_calls_tied_stays_separate(tmp_path):
    folder = Path(write_model(tmp_path / "source", tie_word_embeddings=False))
    edit(folder / "config.json", tie_word_embeddings=True)
    model = assert_equals_transformers(folder, tmp_path)
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is False

    stored = storage.read_checkpoint(tmp_path / "model.ckpt")  # the first release stored the config's claim
    stored[storage.KEY]["settings"]["config"]["tie_word_embeddings"] = True
    stored[storage.KEY]["format"] = 1
    storage.write_checkpoint(stored, tmp_path / "old.ckpt")
    assert_close(checkpoint.load(tmp_path / "old.ckpt")(IDS), model(IDS))


def test_casting_to_16_bits_gives_what_loading_in_16_bits_does(tmp_path):
    folder = write_model(tmp_path)
    cast, loaded = Pretrained(name=folder).to(torch.bfloat16), Pretrained(name=folder, dtype="bfloat16")
    assert_close(dict(cast.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)
    assert torch.equal(cast(IDS), loaded(IDS))


def fresh(family, **changes):
    torch.manual_seed(0)
    return Pretrained(name=None, config=tiny_config(family, **FAMILIES[family] | changes).to_dict())


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "jamba"])
def test_a_mixtures_gradient_does_not_depend_on_the_micro_batch(family):
    model, gradients = fresh(family, router_aux_loss_coef=1.0), []
    for size in 4, 2, 1:
        total = sum(loss_of(model, ids[:, :-1], ids[:, 1:])[0] for ids in IDS.split(size))
        gradients.append(torch.autograd.grad(total, list(model.parameters())))
    assert_close(gradients[1:], gradients[:1] * 2, rtol=1e-3, atol=1e-3)


def test_a_mixture_whose_router_loss_fails_in_transformers_still_trains():
    model = Pretrained(name=None, config=tiny_config("deepseek_v4").to_dict())  # its first layers route by hash
    assert loss_of(model, IDS, IDS)[2] == {}


@pytest.mark.parametrize(
    ("family", "changes", "suffix", "group"),
    [
        ("mamba", {}, "A_log", "vector"),
        ("mamba", {}, "conv1d.weight", "kernel"),
        ("mamba", {}, "in_proj.weight", "matrix"),
        ("cohere", {"use_qk_norm": True}, "q_norm.weight", "vector"),
        ("gpt_oss", {}, "experts.down_proj_bias", "vector"),
        ("gpt_oss", {}, "experts.down_proj", "matrix"),
    ],
)
def test_only_linear_maps_decay_and_go_to_muon(family, changes, suffix, group):
    model = fresh(family, **changes)
    assert {model.parameter_group(*pair) for pair in model.named_parameters() if pair[0].endswith(suffix)} == {group}


@pytest.mark.parametrize(
    ("family", "suffix"), [("gpt2", "c_fc.weight"), ("gpt2", "mlp.c_proj.weight"), ("gpt_oss", "gate_up_proj")]
)
def test_muon_steps_a_transposed_matrix_as_torchs_muon_steps_a_linear_layer(family, suffix):
    model = fresh(family)
    weight = next(parameter for name, parameter in model.named_parameters() if name.endswith(suffix))
    weight.grad, start = torch.randn_like(weight), weight.detach().clone()

    def first_map(tensor):
        return tensor.detach().reshape(-1, *weight.shape[-2:])[0].T.clone()

    linear = torch.nn.Parameter(first_map(weight))
    linear.grad = first_map(weight.grad)
    torch.optim.Muon([linear], lr=0.02, weight_decay=0).step()
    settings = OptimSettings(name="muon", weight_decay=0)
    build_optimizer({"matrix": [weight]}, settings, transposed=model.transposed_weights()).step()
    assert (first_map(weight) - linear).norm() < 0.05 * (first_map(start) - linear).norm()
