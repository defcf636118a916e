"""From files of conversations to windows."""

import hashlib
import json
import random
import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.batch import IGNORE
from lm_lightning.data import Chat
from lm_lightning.data.chat.packing import pack
from lm_lightning.data.readers.conversations import read_conversations
from lm_lightning.tokenization.chat import Conversation
from tests.data.corpora import as_rank
from tests.finetune.chats import exchange, write_colours, write_rows
from tests.runs import ROOT, run

HELLO = exchange("Hi\n\nthere", "Hello")


def read(path, columns=(None, None)):
    return list(read_conversations(path, path.name, columns, None))


def chat(path, **options):
    return Chat(str(path), **{"tokenizer": "bytes", "seq_len": 96, "batch_size": 2} | options)


def texts(corpus, split):
    found = corpus.conversations(split)
    return [corpus.template.text(found[index][0].tolist()) for index in range(len(found))]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": HELLO},
        {"Messages": [{"Role": "User", "content": [{"type": "text", "text": "Hi\n\nthere"}]}, HELLO[1]]},
        {"conversations": [{"from": "human", "value": "Hi\n\nthere"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "there", "output": "Hello"},
        {"prompt": "Hi\n\nthere", "completion": "Hello"},
        {"prompt": HELLO[:1], "completion": HELLO[1:]},
    ],
    ids=["openai", "parts", "sharegpt", "alpaca", "pair", "pair of lists"],
)
def test_every_layout_gives_the_same_conversation(tmp_path, row, suffix):
    path = tmp_path / f"chats.{suffix}"
    if suffix == "parquet":
        if "Messages" in row:
            row = {"Messages": HELLO}  # a column has one type
        pq.write_table(pa.Table.from_pylist([row, row]), path)
    else:
        path.write_text(json.dumps([row, row], indent=1)) if suffix == "json" else write_rows(path, [row, row])
    assert read(path) == [Conversation(HELLO)] * 2


@pytest.mark.parametrize(
    "content", ["Text,Label\nHi,7\nYo,8\n", "\ufeffMy export\n\ntext;label\r\nHi;7\r\n;\r\nYo;8\r\n"]
)
def test_two_named_columns_of_a_table(tmp_path, content):
    (path := tmp_path / "table.csv").write_text(content, encoding="utf-8", newline="")
    assert read(path, ("text", "label")) == [Conversation(exchange("Hi", "7")), Conversation(exchange("Yo", "8"))]
    with pytest.raises(UserError, match=r"columns are text, label: choose with --data\.prompt_column"):
        read(path)


def test_openai_and_sharegpt_tool_calls_are_the_same(tmp_path):
    call, tool = {"name": "add", "arguments": {"a": 1.5}}, {"name": "add", "parameters": {"maxItems": 2}}
    openai = [{"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"a": 1.5}'}}]}]
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": json.dumps(call)}]
    rows = [
        {"messages": [{"role": "user", "content": "Hi"}, *openai], "tools": [{"type": "function", "function": tool}]},
        {"conversations": sharegpt, "tools": json.dumps([tool])},
    ]
    write_rows(path := tmp_path / "tools.jsonl", rows)
    first, second = read(path)
    assert first == second and first.messages[1]["tool_calls"][0]["function"] == call
    assert first.tools[0]["function"] == tool


def test_a_broken_record_is_named(tmp_path):
    write_rows(
        path := tmp_path / "a.jsonl", [{"messages": HELLO}, {"messages": [{"role": "narrator", "content": "x"}]}]
    )
    corpus = chat(path, validation_path=write_colours(tmp_path / "b.jsonl", 1))
    assert re.search(r"left out of train: 1: a message's role is not .*a\.jsonl, record 2\)", corpus.summary())


def test_a_cache_file_of_version_1_is_built_again(tmp_path):
    path, cache = write_colours(tmp_path / "a.jsonl"), tmp_path / "cache"
    wanted = list(chat(path, cache_dir=str(cache)).held_out_text())
    (file,) = (each for each in cache.glob("*/chats/*") if not each.suffix)
    file.write_bytes((ROOT / "tests/formats/chats_v1.npz").read_bytes())
    assert list(chat(path, cache_dir=str(cache)).held_out_text()) == wanted


@pytest.mark.parametrize("bad", ["", "x" * 500, "x " * 3000])
def test_one_unusable_row_never_takes_the_place_of_the_validation_rows(tmp_path, bad):
    rows = [exchange(f"q{n}", f"a{n}") for n in range(25)]
    first = chat(write_rows(tmp_path / "a.jsonl", [{"messages": row} for row in rows]), val_bytes=1000)
    ((question, _),) = first.text.exchanges("validation")
    rows[int(question[1:])][1]["content"] = bad
    corpus = chat(write_rows(tmp_path / "b.jsonl", [{"messages": row} for row in rows]), val_bytes=1000)
    assert [len(corpus.conversations(split)) for split in ("train", "validation")] == [23, 1]
    assert sum(corpus.conversations("train").left_out.values()) == 1


def test_what_is_left_out_is_counted_and_nothing_is_cut(tmp_path):
    rows = [exchange(f"q{n}", "a") for n in range(20)] + [exchange(f"long{n}", "a" * 200) for n in range(3)]
    rows += [exchange("blank", " "), HELLO[:1], HELLO[1:]]
    held = write_rows(tmp_path / "held.jsonl", [{"messages": exchange("Q3", "b")}])
    corpus = chat(write_rows(tmp_path / "a.jsonl", [{"messages": row} for row in rows]), validation_path=held)
    assert corpus.conversations("train").left_out == {
        "longer than 96 tokens": 3,
        "no answer to score": 2,
        "no prompt": 1,
        "the same prompt is held out": 1,
    }
    assert len(corpus.conversations("train")) == 19 and "columns read: messages" in corpus.summary()
    assert f"3: longer than 96 tokens ({tmp_path / 'a.jsonl'}, records 21, 22, 23)" in corpus.summary()
    assert "--data.seq_len 225 would fit the longest" in " ".join(corpus.warnings())
    with pytest.raises(UserError, match=r"No train conversation .* is left"):
        chat(tmp_path / "a.jsonl", seq_len=8).check("fit")


def test_the_held_out_split_has_no_prompt_of_the_training_split_in_any_order(tmp_path):
    rows = [{"prompt": f"{case}{n}", "completion": f"a{copy}"} for n in range(60) for copy, case in enumerate("qqQ")]
    corpus = chat(write_rows(tmp_path / "a.jsonl", rows))
    train, held = ({text.split("\n")[1].lower() for text in texts(corpus, split)} for split in ("train", "validation"))
    assert held and not train & held and len(train | held) == 60
    random.Random(0).shuffle(rows)
    assert sorted(texts(chat(write_rows(tmp_path / "b.jsonl", rows)), "validation")) == sorted(
        texts(corpus, "validation")
    )


def test_a_row_that_cannot_be_used_is_named_and_the_others_are_kept(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "a", "id": n} for n in range(30)]
    rows[3]["prompt"], rows[7]["completion"] = "<|endoftext|>", "half a pair: \ud83d"
    path, held = write_rows(tmp_path / "a.jsonl", rows), write_colours(tmp_path / "b.jsonl", 1)
    for _ in ("built", "cached"):
        corpus = chat(path, validation_path=held)
        train = corpus.conversations("train")
        assert train.left_out_records["a message spells the special token <|endoftext|>"] == {path: [4]}
        assert train.conversations + sum(train.left_out.values()) == 30 and "not read: id" in corpus.summary()


def answered(corpus, split):
    """Each scored answer's prompt, as ids."""
    sequences = (corpus.conversations(split)[index] for index in range(len(corpus.conversations(split))))
    starts = ((ids, np.flatnonzero(is_scored[1:] > is_scored[:-1]) + 1) for ids, is_scored in sequences)
    return {ids[:start].tobytes() for ids, found in starts for start in found}


def jobs(corpus, split):
    return {job for before, _ in corpus.text.exchanges(split) for job in re.findall(r"job (\d+)", before)}


def job(n, steps):
    return [turn for step in range(steps) for turn in exchange(f"Step {step} of job {n}?", f"{n}.{step}")]


SHARING = {
    "unrolled": lambda n: [job(n, steps) for steps in (1, 2, 3)],
    "branches": lambda n: [job(n, 1) + exchange(word, f"{word} {n}") for word in ("Why?", "How?")],
    "sliding": lambda n: [job(n, 4)[start : start + 4] for start in (0, 2, 4)],
    "system messages": lambda n: [
        [{"role": "system", "content": rule}, *job(n, 1)] for rule in ("Be kind", "Be brief")
    ],
    "a greeting": lambda n: [HELLO + job(n, steps) for steps in (0, 1, 2)],
}


@pytest.mark.parametrize("kind", SHARING)
def test_rows_that_share_a_dialogue_or_a_question_fall_on_one_side(tmp_path, kind):
    rows = [{"messages": messages} for n in range(100) for messages in SHARING[kind](n)]
    corpus = chat(write_rows(tmp_path / "a.jsonl", rows), seq_len=256)
    trained, held = jobs(corpus, "train"), jobs(corpus, "validation")
    assert 3 <= len(held) <= 10 and not held & trained and len(held | trained) == 100
    assert not answered(corpus, "train") & answered(corpus, "validation")
    random.Random(0).shuffle(rows)
    assert jobs(chat(write_rows(tmp_path / "b.jsonl", rows), seq_len=256), "validation") == held


DIALOGUES = st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=3), min_size=1, max_size=30)


@settings(max_examples=25)
@given(DIALOGUES, st.none() | DIALOGUES)
def test_no_held_out_answer_is_trained_on_after_the_same_turns(tmp_path_factory, training, held_out):
    def write(dialogues):
        rows = [{"messages": [turn for word in each for turn in exchange(word, word.upper())]} for each in dialogues]
        return write_rows(tmp_path_factory.mktemp("split") / "a.jsonl", rows)

    corpus = chat(write(training), validation_path=held_out and write(held_out))
    splits = corpus.text.prepared.splits.values()
    assert sum(each.conversations + sum(each.left_out.values()) for each in splits) == len(training + (held_out or []))
    if all(len(corpus.text.prepared.splits[name]) for name in ("train", "validation")):
        assert not answered(corpus, "train") & answered(corpus, "validation")


def test_single_exchanges_are_held_out_by_the_hash_of_the_prompt_but_a_huge_group_is_not(tmp_path):
    def key(prompt):
        return hashlib.sha256(json.dumps([prompt.casefold().split()]).encode()).digest()

    huge, *prompts = sorted((f"Question {n}" for n in range(101)), key=key)
    rows = [{"prompt": prompt, "completion": f"a{n}"} for n, prompt in enumerate(prompts[::-1] + [huge] * 100)]
    corpus = chat(write_rows(tmp_path / "a.jsonl", rows))
    assert [before for before, _ in corpus.text.exchanges("validation")] == prompts[:10]


@pytest.mark.parametrize("packed", [True, False])
def test_a_pass_scores_each_answer_once_and_nothing_else(colours, packed):
    corpus = chat(colours, pack=packed, batch_size=1)
    corpus.setup("fit")
    answers = []
    for batch in islice(corpus.train_dataloader(), corpus.train_windows):
        inputs, targets = batch["inputs"][0], batch["targets"][0]
        is_scored = targets[:-1] != IGNORE
        assert targets[-1] == IGNORE and (targets[:-1][is_scored] == inputs[1:][is_scored]).all()
        answers += corpus.template.text(targets[targets != IGNORE].tolist()).split("<|endoftext|>")[:-1]
        assert ("documents" in batch) == packed
    assert sorted(answers) == sorted(
        text.split("\n")[3].removesuffix("<|endoftext|>") for text in texts(corpus, "train")
    )


def test_windows_do_not_depend_on_ranks_or_batches(colours):
    def rows(corpus, batches):
        corpus.setup("fit")
        return [row for batch in islice(corpus.train_dataloader(), batches) for row in batch["inputs"].tolist()]

    alone = rows(chat(colours, batch_size=4), 20)
    halves = [rows(as_rank(chat(colours, batch_size=1), rank, 2), 40) for rank in range(2)]
    assert [row for pair in zip(*halves, strict=True) for row in pair] == alone


@given(st.lists(st.integers(1, 50), max_size=80), st.integers(0, 9))
def test_packing_places_each_conversation_once_and_whole(lengths, seed):
    windows = pack(np.array(lengths, np.int64), 50, np.random.default_rng(seed))
    assert sorted(index for window in windows for index in window) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in window) <= 50 for window in windows)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("gsm8k_train_head.jsonl", ()), ("sharegpt_glaive.json", ()), ("banking77_test.csv", ("text", "category"))],
)
def test_real_files_are_packed_with_under_three_percent_of_padding(shared, name, columns):
    corpus = Chat(str(shared / "data/finetune" / name), None, *columns, seq_len=2048, max_documents=600)
    assert len(corpus.conversations("train").ids) > 0.97 * 2048 * (corpus.train_windows - 1)


def test_a_damaged_cache_is_rebuilt_and_a_changed_file_is_refused_on_resume(tmp_path):
    path, cache = write_colours(tmp_path / "a.jsonl"), str(tmp_path / "cache")
    state, before = (first := chat(path, cache_dir=cache)).state_dict(), texts(first, "train")
    (stored,) = (file for file in (tmp_path / "cache").glob("*/chats/*") if file.is_file() and file.stat().st_size)
    stored.write_bytes(stored.read_bytes()[:-40])
    assert texts(chat(path, cache_dir=cache), "train") == before
    write_colours(tmp_path / "a.jsonl", 61)
    with pytest.raises(UserError, match=r"is not what the run was started on.*init_from"):
        chat(path, cache_dir=cache).load_state_dict(state)


def test_exchanges_are_each_scored_answer_and_the_message_before_it(tmp_path):
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    messages = [*exchange("a", "wrong"), *exchange("b", ""), {"role": "tool", "content": "1"}, HELLO[1]]
    messages[1]["weight"], messages[3]["tool_calls"] = 0, [call]
    path, held = write_rows(tmp_path / "a.jsonl", [{"messages": messages}]), write_colours(tmp_path / "b.jsonl", 1)
    for _ in ("built", "cached"):
        corpus = chat(path, validation_path=held, seq_len=512)
        assert list(corpus.text.exchanges("train")) == [("b", json.dumps(call["function"])), ("1", "Hello")]
        assert list(corpus.text.exchanges("validation")) == [("0: grass", "green")] and not list(
            corpus.text.exchanges("test")
        )


def test_inspect_marks_the_scored_tokens(colours, capsys):
    run(
        "inspect",
        "--config",
        "configs/gpt.yaml",
        "--config",
        "configs/data/chat.yaml",
        "--data.path",
        colours,
        "--data.tokenizer",
        "bytes",
    )
    shown = capsys.readouterr().out
    assert any(f"Assistant:\n[[{colour}<|endoftext|>]]" in shown for colour in ("green", "white", "black", "red"))
