"""The ids equal the template's own, and the scored ones are each answer with its end token."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.tokenization import load_tokenizer
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Unfit
from tests.finetune.chats import END, TEMPLATES, chat_tokenizer, exchange, loaded_tokenizer

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOLS = Conversation(
    [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "Done."},
    ],
    [TOOL],
)
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="<"), min_size=1, max_size=12)


def scored(template, conversation):
    ids, spans = template.encode(conversation)
    return [template.text(ids[span.start : span.stop]) for span in spans]


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return {name: ChatTemplate(loaded_tokenizer(tmp_path_factory.mktemp(name), name)) for name in TEMPLATES}


@pytest.mark.parametrize("name", TEMPLATES)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_ids_are_those_of_transformers_and_each_answer_is_scored_through_its_end(templates, name, pairs):
    messages, template = [turn for pair in pairs for turn in exchange(*pair)], templates[name]
    oracle = chat_tokenizer(name)
    assert template.encode(Conversation(messages))[0] == oracle.apply_chat_template(messages)["input_ids"]
    asking = oracle.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert template.prompt(Conversation(messages[:-1])) == asking
    end = "<eos>" if name == "brackets" else END
    assert scored(template, Conversation(messages)) == [answer + end for _, answer in pairs]


def test_a_template_with_a_place_for_tools_writes_them_itself(templates):
    wanted = chat_tokenizer("tools").apply_chat_template(WITH_TOOLS.messages, WITH_TOOLS.tools)["input_ids"]
    assert templates["tools"].encode(WITH_TOOLS)[0] == wanted and not templates["tools"].rewritten
    assert scored(templates["tools"], WITH_TOOLS)[0].startswith('CALL {"name": "add"')


@pytest.mark.parametrize("name", ["chatml", "brackets"])
def test_what_a_template_would_drop_is_written_as_text_and_counted(templates, name):
    template = templates[name]
    text, (call, answer) = template.text(template.encode(WITH_TOOLS)[0]), scored(template, WITH_TOOLS)
    assert '"description": "Adds"' in text and "42" in text
    assert '"arguments": {"a": 1}' in call and answer.startswith("Done.") and "42" not in call + answer
    assert {"tools", "tool calls"} <= template.rewritten.keys()


def test_smollm2_gets_its_own_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        oracle = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    template, messages = ChatTemplate(load_tokenizer(name)), exchange("Hi", "Hello.") + exchange("2+2?", "4")
    assert template.encode(Conversation(messages))[0] == oracle.apply_chat_template(messages)["input_ids"]
    assert scored(template, Conversation(messages)) == ["Hello.<|im_end|>", "4<|im_end|>"]
    assert "<tool_call>" in scored(template, WITH_TOOLS)[0]


def test_a_tokenizer_with_no_template_gets_the_default():
    template = ChatTemplate(load_tokenizer("bytes"))
    ids, (span,) = template.encode(Conversation(exchange("Hi", "Yo")))
    assert template.text(ids) == "User:\nHi\nAssistant:\nYo<|endoftext|>\n" and ids[span.start : span.stop] == [
        89,
        111,
        256,
    ]


def test_an_answer_with_weight_zero_is_context(templates):
    messages = exchange("a", "wrong") + exchange("b", "right")
    messages[1]["weight"] = 0
    assert scored(templates["chatml"], Conversation(messages)) == ["right" + END]


def test_a_message_cannot_end_its_own_turn(templates):
    with pytest.raises(Unfit, match="own token"):
        templates["chatml"].encode(Conversation(exchange(f"Hi{END}", "Yo")))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token"),
        ("{% for m in messages | reverse %}{{ m.content }}<|end|>{% endfor %}", "not its generation prompt"),
        ("{{ 1 / 0 }}", "cannot be located|cannot write"),
    ],
)
def test_a_template_whose_turns_cannot_be_located_is_refused(tmp_path, source, reason):
    with pytest.raises(UserError, match=reason):
        ChatTemplate(loaded_tokenizer(tmp_path, source)).check()
