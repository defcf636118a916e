import errno
import json
import textwrap

import pytest
import torch

from lm_lightning import checkpoint
from lm_lightning.cli.commands.export import main
from lm_lightning.errors import UserError
from lm_lightning.hf import LmLightningTokenizer, export
from lm_lightning.models import Pretrained
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer, train_bpe
from tests.hf.exported import reloaded
from tests.models.lively import lively
from tests.models.tiny import LLAMA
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
        main(["--ckpt_path", str(tmp_path / "gclm.ckpt"), "--output", str(tmp_path / output)])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_full_disk_leaves_no_half_written_folder(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LmLightningTokenizer, "save_vocabulary", fail)
    with pytest.raises(UserError, match="No space left"):
        export(lively(), tmp_path)
    assert not list(tmp_path.iterdir())
