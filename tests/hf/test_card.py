"""An exported folder can be published as it is."""

import base64
import io
import json
import re
import zipfile

import huggingface_hub
import pytest
import yaml
from huggingface_hub import ModelCard

from lm_lightning.hf import export
from lm_lightning.models import Pretrained
from lm_lightning.tokenization import load_tokenizer
from tests.data.hub import serve_corpora
from tests.finetune.chats import tune, write_chat_model, write_colours
from tests.models.families import byte_tokenizer, write_model
from tests.models.lively import lively
from tests.runs import result, run, tiny, write_corpus


def section(card, heading):
    """The options in one section of a card."""
    return yaml.safe_load(re.search(rf"^## {heading}$.*?^(`+)yaml\n(.*?)^\1$", card.text, re.M | re.S)[2])


def assert_not_in(folder, word):
    for file in folder.iterdir():
        assert word.encode() not in file.read_bytes(), file.name


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run whose paths are relative, and so look like Hub ids."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("private"))
        write_chat_model(folder / "private/base")
        write_colours(folder / "private/colours.jsonl")
        run(*tune(folder / "run", "private/base", "private/colours.jsonl", "--sample_tokens", 0, steps=3))
    return folder


@pytest.mark.parametrize("is_adapter", [False, True])
def test_the_card_has_the_base_data_settings_and_scores_and_no_file_has_a_path(
    tuned, tmp_path, monkeypatch, is_adapter
):
    if is_adapter:  # it needs its base; the merged model is exported where the paths do not exist
        monkeypatch.chdir(tuned)
    run("export", "--ckpt_path", tuned / "run", "--output", tmp_path, *(["--adapter"] if is_adapter else []))
    card = ModelCard.load(tmp_path / "README.md")
    library = "peft" if is_adapter else "transformers"
    assert card.data.to_dict() == {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lm_lightning"]}
    assert section(card, "Base") == {"started_from": "…/base"}
    assert section(card, "Data")["data.path"] == "…/colours.jsonl"
    assert section(card, "Settings").items() >= {"model.lora.rank": 4, "model.optim.lr": 0.02}.items()
    assert section(card, "Scores")["val/loss"] == pytest.approx(result(tuned / "run")["val/loss"], rel=1e-4)
    assert_not_in(tmp_path, "private")


def test_only_what_came_from_the_hub_is_linked_and_a_name_stays_text(tmp_path):
    name = "``` <img src=x> [a](b)\n# \x1b.txt"
    local = write_corpus(tmp_path).rename(tmp_path / name)
    sources = [{"path": str(local)}, {"path": "HuggingFaceTB/dclm-edu"}]
    with serve_corpora() as hub, hub.in_process():
        mixed = ["--config", "configs/data/mixed.yaml", "--data.sources", json.dumps(sources)]
        small = ["--data.tokenizer", "bytes", "--data.seq_len", 32, "--data.val_bytes", 500]
        run(*tiny(tmp_path / "run", None, *mixed, *small, steps=1))
    run("export", "--ckpt_path", tmp_path / "run", "--output", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.datasets == ["HuggingFaceTB/dclm-edu"] and card.data.base_model is None
    assert [each["path"] for each in section(card, "Data")["data.sources"]] == [f"…/{name}", "HuggingFaceTB/dclm-edu"]
    outside = re.sub(r"^(`{3,})\w+\n.*?^\1$", "", card.text, flags=re.M | re.S)
    assert "img" not in outside and "\x1b" not in card.text
    assert_not_in(tmp_path / "out", tmp_path.name)


def test_a_base_from_the_hub_is_linked(tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--owner--tiny", "0" * 40
    write_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    export(Pretrained(name="owner/tiny"), tmp_path / "out")
    assert ModelCard.load(tmp_path / "out/README.md").data.base_model == "owner/tiny"
    assert_not_in(tmp_path / "out", tmp_path.name)


def test_a_wrapped_tokenizer_forgets_its_folder(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "private")
    export(lively(tokenizer=load_tokenizer(str(tmp_path / "private"))), tmp_path / "out")
    state = json.loads((tmp_path / "out/lm_lightning_tokenizer.json").read_text())
    zipfile.ZipFile(io.BytesIO(base64.b64decode(state["archive"]))).extractall(tmp_path / "out")
    assert_not_in(tmp_path / "out", tmp_path.name)
