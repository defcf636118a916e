"""Each page of the manual is followed from top to bottom, as a reader would, but at tiny sizes."""

import argparse
import io
import json
import logging
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import zstandard

from lm_lightning.cli import options
from tests.data.hub import document, json_gz, serve_corpora
from tests.finetune.chats import COLOURS, chat_tokenizer, write_colours, write_rows
from tests.models.families import write_model
from tests.runs import ROOT, run, write_corpus
from tests.test_convert import USED, script_weights
from tests.training.loggers.wandb_client import online

PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# A block of code, with the paragraph that leads up to it.
BLOCK = re.compile(r"((?:^(?!```).+\n)*)\n*^```(\w*)\n((?s:.*?))^```", re.MULTILINE)
FILE_NAME = re.compile(r"(?:[Ss]ave \w+ as|[Ww]rite)\s+`([\w/]+\.\w+)`")
COMMAND = re.compile(r"^(?:lm-lightning|(?:python|torchrun .*) -m lm_lightning) .*", re.MULTILINE)

# hf/test_serving.py follows that page, with the servers that it names.
WITH_CODE = [page for page, text in PAGES.items() if "```" in text and page.stem != "serving"]
ONLY_PARSED = [
    "piqa",  # the harness downloads this task's data
    "torchrun",  # two nodes of eight GPUs
]
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
# The most that an option may be, whether a config, a command or a Python example sets it.
LIMITS = {"width": 64, "layers": 1, "heads": 2, "seq_len": 128, "min_seq_len": 32, "val_bytes": 1000}
LIMITS |= {"batch_size": 2, "global_batch_size": 2, "val_check_interval": 2}
LIMITS |= {"max_steps": 2, "least_steps": 2, "max_epochs": 1, "max_seconds": 1}
# What is added to a command that has this word.
EXTRA_FLAGS = {
    "fit": "--trainer.limit_val_batches 1 --sample_tokens 2",
    "validate": "--trainer.limit_val_batches 1",
    "generate": "--max_new_tokens 4",
    "compare": "--seeds 1 --data.val_bytes 1000",
    "--mixtures": "--dry_run",  # comparison/test_mixtures.py trains the dozen runs of a search
    "--size": "--max_tokens 256",
    "--model.init_from": "--data.tokenizer null",
}


def shrunk(text):
    def limited(found):
        return f"{found[1]}{found[2]}{min(int(found[3]), LIMITS[found[1]])}"

    def fewer_tokens(found):  # a larger budget stays larger, so that a run can go on
        return f"{found[1]}{min(int(float(found[2])) // 500, 6000)}"

    text = re.sub(rf"\b({'|'.join(LIMITS)})(: | |=)(\d+)", limited, text)
    text = re.sub(r"\b((?:max_)?tokens:? )(\d[\d.e+]*)", fewer_tokens, text)
    text = re.sub(r"(size:? )[\d.]+[kM]( [\d.]+[kM])*", r"\g<1>16k", text)
    return text.replace("tokenizer: null  # gpt2", "tokenizer: bytes")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    """A folder with tiny configs, tiny models under the names of the Hub's, and the files that a reader would bring."""
    with chdir(folder := tmp_path_factory.mktemp("furnished")):
        for config in ROOT.glob("configs/**/*.yaml"):
            write(config.relative_to(ROOT), shrunk(config.read_text(encoding="utf-8")))
        for name in HUB_MODELS:
            sizes = {"intermediate_size": 64, "max_position_embeddings": 256}
            write_model(name, tokenizer=chat_tokenizer(), pad_token_id=None, **sizes)
        for seed, name in enumerate(["notes", "notes/drafts"]):
            Path(name).mkdir()
            write_corpus(name, seed=seed)
        pages = "".join(json.dumps({"body": document("crawl", n)}) + "\n" for n in range(40))
        write("crawl/2024/pages.jsonl.zst", zstandard.compress(pages.encode()))
        for name in ("web", "code", "maths"):
            write_rows(Path(f"{name}.jsonl"), [{"text": document(name, n)} for n in range(60)])
        for name in ("wiki.txt", "stdlib.py"):
            write(name, document(name, 0, words=200))

        answers = [(f"{n}: {thing}", colour) for n in range(10) for thing, colour in COLOURS.items()]
        table = "".join(f"{question},{answer}\n" for question, answer in answers)
        write("qa.csv", f"question,response\n{table}")
        write("banking77_test.csv", f"text,category\n{table}")
        quiz = [{"question": asked, "choices": "any", "solution": "Look.", "answer": said} for asked, said in answers]
        write_rows(Path("quiz.jsonl"), quiz)
        write_rows(Path("gsm8k.jsonl"), quiz)
        pairs = [{"prompt": asked, "chosen": said, "rejected": "No."} for asked, said in answers]
        write_rows(Path("pairs.jsonl"), pairs)
        polite = [{"instruction": asked, "input": "", "chosen": said, "rejected": "No."} for asked, said in answers]
        write("pairs_polite.json", json.dumps(polite))
        write_colours(Path("chats.jsonl"), count=20)

        torch.save(script_weights(), "model.pt")
        new_ids = {token: 3 + number for number, token in enumerate(USED)}
        torch.save({"used_tokens": USED, "id2new": new_ids, "PAD_ID": 0, "EOS_ID": 2}, "vocab_map.pt")
        run_command("lm-lightning fit --config configs/gclm.yaml")  # what `make train` does
    return folder


@pytest.fixture(scope="module")
def hub():
    with serve_corpora() as hub:
        rows = json_gz({"text": document("c4", n)} for n in range(200))
        configs = [{"config_name": "en", "data_files": [{"split": "train", "path": "en/c4-train.*"}]}]
        hub.publish("allenai/c4", {"en/c4-train.00000-of-00001.json.gz": rows}, configs)
        yield hub


@pytest.fixture
def reader(furnished, hub, tmp_path, monkeypatch, caplog):
    """Work in a copy of that folder, with the Hub and W&B on loopback, and with one line to type into `chat`."""
    caplog.set_level(logging.INFO, "lm_lightning")
    folder = shutil.copytree(furnished, tmp_path / "here")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "stdin", io.StringIO("grass\n"))
    with hub.in_process(), online(folder):
        yield
    for module in folder.glob("*.py"):
        sys.modules.pop(module.stem, None)


class Parsed(Exception):
    pass


def parse_only(words):
    def stop_after(parse):
        def parse_and_stop(*args):
            parse(*args)
            raise Parsed

        return parse_and_stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(options, "parse", stop_after(options.parse))
        patch.setattr(argparse.ArgumentParser, "parse_args", stop_after(argparse.ArgumentParser.parse_args))
        run(*words)


def run_command(line):
    words = shlex.split(re.split(r"lm[-_]lightning ", line, maxsplit=1)[1], comments=True)
    if any(word in line for word in ONLY_PARSED):
        parse_only(words)
    elif any(word.endswith("help") for word in words):
        with pytest.raises(SystemExit, match="0"):
            run(*words)
    else:
        run(*words, *(flag for word in words for flag in EXTRA_FLAGS.get(word, "").split()))


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_a_page_works_from_top_to_bottom(page, reader, capsys, caplog):
    variables = {}
    for lead, language, block in BLOCK.findall(PAGES[page]):
        code = shrunk(block)
        if names := FILE_NAME.findall(lead):
            write(names[-1], code)
        elif language == "python":
            program = compile(code, page.name, "exec")
            if not any(word in code for word in ONLY_PARSED):
                exec(program, variables)
        for line in COMMAND.findall(code.replace("\\\n", "")):
            caplog.clear()
            capsys.readouterr()
            run_command(line)
            assert capsys.readouterr().out.strip() or caplog.text or any(word in line for word in ONLY_PARSED), line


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
