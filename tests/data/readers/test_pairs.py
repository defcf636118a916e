"""Rows of a file as preference pairs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.data.readers.conversations import ColumnUse
from lm_lightning.data.readers.pairs import read_pairs
from lm_lightning.tokenization.chat import Unfit
from tests.data.readers.test_conversations import save
from tests.finetune.chats import exchange

GOOD, BAD = exchange("Hi", "Hello"), exchange("Hi", "Go")
ANSWERS = {"chosen": "Hello", "rejected": "Go"}
SHAREGPT = {"chosen": {"from": "gpt", "value": "Hello"}, "rejected": {"from": "gpt", "value": "Go"}}


def read(path, columns=(None, None, None)):
    found = read_pairs(path, path.name, columns, None, use=ColumnUse())
    return [str(each) if isinstance(each, Unfit) else (each.messages, each.rejected.messages) for each in found]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi"} | ANSWERS,
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "Hi", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
        {"conversations": [{"from": "human", "value": "Hi"}]} | SHAREGPT,
        {"instruction": "Hi", "input": "", "output": "Hello"} | ANSWERS,
        {"system": "", "Question": "Hi", "Chosen_Response": "Hello", "Rejected_Response": "Go"},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello", "rejected": "\n\nHuman: Hi\n\nAssistant: Go"},
        {"prompt": "\n\nHuman: Hi\n\nAssistant:"} | ANSWERS,
    ],
)
def test_every_layout_gives_the_same_pair(tmp_path, row, suffix):
    assert read(save(tmp_path, [row] * 2, suffix)) == [(GOOD, BAD)] * 2


@given(st.lists(st.text('ab ü,"\n[{', min_size=1).map(lambda text: f"x{text}x"), min_size=3, max_size=3, unique=True))
def test_a_tables_named_columns_are_read_as_they_stand(tmp_path_factory, texts):
    path = save(tmp_path_factory.mktemp("table"), [dict(zip(("ask", "a", "b"), texts, strict=True))] * 2, "csv")
    assert read(path, ("ask", "b", "a")) == [(exchange(texts[0], texts[2]), exchange(texts[0], texts[1]))] * 2


def test_an_answer_in_json_that_has_a_role_and_no_content_stays_text(tmp_path):
    answer = '{"name": "Bo", "role": "user"}'
    row = {"prompt": "Hi", "chosen": answer, "rejected": "Go"}
    assert read(save(tmp_path, [row])) == [(exchange("Hi", answer), BAD)]


def test_answers_inside_the_prompt_are_only_context(tmp_path):
    row = {"system": "Be kind.", "history": [["One", "Two"]], "instruction": "Hi", "input": "there"} | ANSWERS
    [(chosen, rejected)] = read(save(tmp_path, [row]))
    assert [each["content"] for each in chosen] == ["Be kind.", "One", "Two", "Hi\n\nthere", "Hello"]
    assert chosen[:-1] == rejected[:-1] and [each.get("weight") for each in chosen[2::2]] == [0, None]


def test_each_unusable_row_gives_its_reason(tmp_path):
    rows = {
        "the two answers are the same": {"prompt": "Hi", "chosen": "Go", "rejected": "Go"},
        "an answer is missing or empty": {"prompt": "Hi", "chosen": "Hello", "rejected": None},
        "no column rejected": {"prompt": "Hi", "chosen": "Hello"},
        "chosen is not valid JSON": {"prompt": "Hi", "chosen": str(GOOD[1:]), "rejected": str(BAD[1:])},
        "no prompt": {"prompt": " "} | ANSWERS,
        "the two answers have different prompts": {"chosen": GOOD, "rejected": exchange("Bye", "Go")},
        "the prompt already ends in an answer": {"messages": GOOD} | ANSWERS,
    }
    assert read(save(tmp_path, list(rows.values()))) == list(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "completion": "Hello"}, r"(?s)no preference pairs.*prompt, completion.*finetune\.yaml"),
        (ANSWERS, "a row needs a prompt"),
        ({"question": "Hi", "choices": ["Yes", "No"]} | ANSWERS, "would ignore choices"),
    ],
)
def test_a_file_without_whole_pairs_is_refused(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path, [row] * 2))
