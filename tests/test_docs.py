"""The manual's commands are accepted as written, and those that need no network run, on a small budget."""

import argparse
import logging
import re
import shlex
import shutil

import pytest

from lm_lightning.cli import options
from tests.runs import ROOT, run, tiny, write_corpus
from tests.training.loggers.wandb_client import online

PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These need a service, or files that the page has the reader write. Each has tests of its own.
ONLY_PARSED = r"^(harness|dashboard|convert|compare)|fineweb|mixed|gpt_124m|pretrained|my\.Net|init_from|crawl/"
ONLY_PARSED += r"|finetune|^chat|--prompts|--size|recall"
OWN_TESTS = ("extending", "objectives")  # test_check.py and test_objectives.py run these pages
SMALL = ["--data.tokenizer", "bytes", "--data.seq_len", "32", "--data.batch_size", "2"]
SHORT = ["--global_batch_size", "2", "--max_tokens", "128", "--trainer.limit_val_batches", "1", "--sample_tokens", "2"]


def commands():
    for path, text in PAGES.items():
        blocks = re.findall(r"^```(?:sh|bash)\n(.*?)^```", text.replace("\\\n", ""), re.MULTILINE | re.DOTALL)
        lines = re.findall(r"(?:-m lm_lightning|^lm-lightning) (.*)", "".join(blocks), re.MULTILINE)
        for number, line in enumerate(lines if path.stem not in OWN_TESTS else []):
            yield pytest.param(shlex.split(line, comments=True), id=f"{path.stem}-{number}")


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    """A folder with the files that the commands name."""
    folder = tmp_path_factory.mktemp("furnished")
    for name in ("notes", "my_books"):
        (folder / name).mkdir()
        story = write_corpus(folder / name)
    for seed, split in enumerate(("train", "valid", "test"), 1):
        write_corpus(folder, seed=seed).rename(folder / f"wiki.{split}.raw")
    run(*tiny(folder / "trained", story, steps=2))
    return folder


@pytest.fixture
def here(furnished, tmp_path, caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    with online(shutil.copytree(furnished, tmp_path / "here")), pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        yield patch


class Parsed(Exception):
    pass


def stop_after(parse):
    def parse_and_stop(*args):
        parse(*args)
        raise Parsed

    return parse_and_stop


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_in_the_manual_works(words, here, capsys, caplog):
    words = ["trained/checkpoints/best.ckpt" if re.fullmatch(r"CKPT|.*\.ckpt", word) else word for word in words]
    if re.search(ONLY_PARSED, " ".join(words)):
        here.setattr(options, "parse", stop_after(options.parse))
        here.setattr(argparse.ArgumentParser, "parse_args", stop_after(argparse.ArgumentParser.parse_args))
        with pytest.raises(Parsed):
            run(*words)
        return
    extra = {"fit": SMALL + SHORT, "inspect": SMALL, "check": SMALL}.get(words[0], [])
    run(*words, *extra, *(["--data.path", "."] if "configs/data/wikitext.yaml" in words else []))
    assert capsys.readouterr().out.strip() or caplog.text


def test_every_link_has_its_page_and_heading():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.exists(), f"{path.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{path.name} links to {name}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{path.name})" in PAGES[ROOT / "README.md"] for path in ROOT.glob("docs/*.md"))
