"""Small corpora whose text says where it is from, and ways to read them as several ranks would."""

import json
import random
import re
import threading
from itertools import islice
from pathlib import Path

import torch

from lm_lightning.data.loaders import Rank
from lm_lightning.data.windows import Cursor
from tests.data.hub import document

SEPARATOR = 256


def prose(seed, lines=100):
    """Lines of about 60 random letters, which share nothing with those of another seed."""
    choose = random.Random(seed).choices
    return "".join(" ".join("".join(choose("abcdefghijklmnop", k=5)) for _ in range(10)) + "\n" for _ in range(lines))


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def write_records(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def write_folder(folder, files, rows, tag="doc"):
    for file in range(files):
        write_records(folder / f"{file}.jsonl", [document(tag, file * rows + row) for row in range(rows)])
    return str(folder)


def as_rank(corpus, index, count):
    corpus._rank = lambda: Rank(index, count)
    return corpus


def rows_of(batch):
    assert torch.equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    return torch.cat([batch["inputs"], batch["targets"][:, -1:]], 1).tolist()


def windows(corpus, batches):
    return [row for batch in islice(corpus.train_dataloader(), batches) for row in rows_of(batch)]


def text_of(ids):
    return bytes(ord("|") if token == SEPARATOR else token for token in ids).decode(errors="replace")


def one_pass(corpus, source=0):
    """The text of a source's shards, with | for the separator."""
    return "".join(text_of(run.tolist()) for _, run, _ in corpus.text.orders[source].shards(Cursor()))


def numbers(text, tag):
    return [int(number) for number in re.findall(rf"<{tag} (\d+)>", text)]


def settle():
    """Wait until no data thread is running."""
    while threads := [thread for thread in threading.enumerate() if thread.name == "lm_lightning data"]:
        threads[0].join()
