import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import lm_lightning
from lm_lightning import checkpoint
from lm_lightning.errors import UserError
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization import load_tokenizer
from tests.hf.exported import reloaded
from tests.models.lively import lively
from tests.models.tiny import TINY
from tests.runs import run

IDS = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0))


class Net(LanguageModel):
    """A user's model, with no cache, a tied head, and constants that are in no file."""

    def __init__(self, vocab_size, **kwargs):
        super().__init__(vocab_size, **kwargs)
        self.embedding, self.head, self.blocks = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size), []
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.linspace(1, 2, 8), persistent=False)
        self.shift = torch.arange(8.0)

    def hidden(self, ids, cache=None):
        return self.embedding(ids).cumsum(1) * self.scale + self.shift


@pytest.fixture(scope="module")
def gclm(tmp_path_factory):
    model = lively()
    return model, *reloaded(model, tmp_path_factory.mktemp("gclm"))


@pytest.mark.parametrize("name", TINY)
def test_every_architecture_has_equal_logits_and_greedy_text_after_export(name, tmp_path):
    model = lively(name, vocab_size=260)  # three ids that stand for nothing
    theirs, tokenizer = reloaded(model, tmp_path)
    assert torch.equal(theirs(IDS).logits, model(IDS))

    count = 12 if name == "Pretrained" else 45  # ours slide past their window of 32
    ids = theirs.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=count)[0, 4:]
    assert ids.max() <= 256
    ours = lm_lightning.generate(model, "Once", max_new_tokens=count, temperature=0)
    assert "".join(model.tokenizer.decode_stream(ids)) == "".join(ours) != ""


def test_padding_on_either_side_changes_no_logit(gclm):
    model, theirs, _ = gclm
    mask = torch.ones_like(IDS)
    mask[0, :5] = mask[1, -3:] = 0
    logits = theirs(IDS, attention_mask=mask).logits
    for row, real in enumerate(mask.bool()):
        torch.testing.assert_close(logits[row, real], model(IDS[row, real][None])[0])


def test_labels_are_shifted_as_in_transformers(gclm):
    model, theirs, _ = gclm
    expected = -model(IDS).log_softmax(2)[:, :-1].gather(2, IDS[:, 1:, None]).mean()
    torch.testing.assert_close(theirs(IDS, labels=IDS).loss, expected)


def test_a_padded_batch_generates_what_each_prompt_does_alone(gclm):
    _, theirs, tokenizer = gclm
    prompts = ["a", "a longer one", "b"]
    together = theirs.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=8)
    for row, prompt in zip(together, prompts, strict=True):
        alone = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
        assert torch.equal(row[-8:], alone[0, -8:])


def test_beam_search_scores_its_beams_as_the_model_does(gclm):
    model, theirs, _ = gclm
    options = {"num_return_sequences": 3, "length_penalty": 0, "output_scores": True, "return_dict_in_generate": True}
    found = theirs.generate(IDS[:1], max_new_tokens=6, num_beams=3, **options)
    log_p = model(found.sequences).log_softmax(2)[:, 11:-1].gather(2, found.sequences[:, 12:, None])
    torch.testing.assert_close(found.sequences_scores, log_p.sum((1, 2)), atol=1e-4, rtol=0)


def test_a_pipeline_samples_from_the_folder(gclm):
    texts = pipeline("text-generation", gclm[1].name_or_path)("Once", max_new_tokens=9, num_return_sequences=2)
    assert len({text["generated_text"] for text in texts}) == 2
    assert all(text["generated_text"].startswith("Once") for text in texts)


def test_a_users_class_loads_only_when_the_user_names_it(tmp_path, caplog):
    caplog.set_level("INFO", "lm_lightning")
    model, folder, name = Net(257, seq_len=16), tmp_path / "net", f"{__name__}.Net"
    model.tokenizer = load_tokenizer("bytes")
    checkpoint.save(model, tmp_path / "net.ckpt")
    run("export", "--ckpt_path", tmp_path / "net.ckpt", "--output", folder, "--model", name)
    assert f"model={name!r}" in caplog.text

    theirs = AutoModelForCausalLM.from_pretrained(folder, model=name)
    assert torch.equal(theirs(IDS).logits, model(IDS))
    assert theirs.model.head.weight is theirs.model.embedding.weight
    assert theirs.generate(IDS, min_new_tokens=9, max_new_tokens=9).shape == (3, 21)

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model": name}))
    with pytest.raises(UserError, match="not one of this package's models"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_a_missing_weight_is_refused_and_not_made_up(tmp_path):
    reloaded(lively(), tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.head.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"do not fit GCLM: model\.head\.bias"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_loaded_folder_can_be_saved_again(gclm, tmp_path):
    model, theirs, tokenizer = gclm
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS))
    assert AutoTokenizer.from_pretrained(tmp_path).encode("hi") == [104, 105]


def test_a_folder_of_format_1_still_loads():
    folder = Path(__file__).parents[1] / "formats/export_v1"
    expected = json.loads((folder / "expected.json").read_text())
    inputs = AutoTokenizer.from_pretrained(folder)(expected["text"], return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits[0, -1]
    assert logits.tolist() == pytest.approx(expected["last_logits"], abs=1e-5)
