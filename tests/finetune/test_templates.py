"""The ids equal the template's own, and the scored ones are each answer with its end token."""

from datetime import date

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning import UserError
from lm_lightning.tokenization import load_tokenizer, tokenizer_from_state
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Unfit
from lm_lightning.tokenization.chat.examples import TooLong, check_template, encode
from tests.finetune.chats import END, START, TEMPLATES, chat_tokenizer, exchange, loaded_tokenizer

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
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="<"), min_size=1, max_size=12).filter(str.strip)


def only(template, conversation):
    """The ids of a conversation that is one sequence."""
    (example,), _ = encode(template, conversation, 10_000)
    return example.ids


def scored(template, conversation):
    examples, _ = encode(template, conversation, 10_000)
    return [template.text(each.ids[span.start : span.stop]) for each in examples for span in each.spans]


def notes(template, conversation):
    return " ".join(encode(template, conversation, 10_000)[1])


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return {name: ChatTemplate(loaded_tokenizer(tmp_path_factory.mktemp(name), name)) for name in TEMPLATES}


@pytest.mark.parametrize("name", TEMPLATES)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_ids_are_those_of_transformers_and_each_answer_is_scored_through_its_end(templates, name, pairs):
    messages, template = [turn for pair in pairs for turn in exchange(*pair)], templates[name]
    oracle = chat_tokenizer(name)
    assert only(template, Conversation(messages)) == oracle.apply_chat_template(messages)["input_ids"]
    asking = oracle.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert template.prompt(Conversation(messages[:-1])) == asking
    end = "<eos>" if name == "brackets" else END
    assert scored(template, Conversation(messages)) == [answer + end for _, answer in pairs]


def test_a_template_with_a_place_for_tools_writes_them_itself(templates):
    wanted = chat_tokenizer("tools").apply_chat_template(WITH_TOOLS.messages, WITH_TOOLS.tools)["input_ids"]
    assert only(templates["tools"], WITH_TOOLS) == wanted and not notes(templates["tools"], WITH_TOOLS)
    assert scored(templates["tools"], WITH_TOOLS)[0].startswith('CALL {"name": "add"')


@pytest.mark.parametrize("name", ["chatml", "brackets"])
def test_what_a_template_would_drop_is_written_as_text_and_counted(templates, name):
    template = templates[name]
    text, (call, answer) = template.text(only(template, WITH_TOOLS)), scored(template, WITH_TOOLS)
    assert '"description": "Adds"' in text and "42" in text
    assert '"arguments": {"a": 1}' in call and answer.startswith("Done.") and "42" not in call + answer
    assert all(f"no place for {part}," in notes(template, WITH_TOOLS) for part in ("tools", "tool calls"))


def test_smollm2_gets_its_own_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        oracle = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    template, messages = ChatTemplate(load_tokenizer(name)), exchange("Hi", "Hello.") + exchange("2+2?", "4")
    assert only(template, Conversation(messages)) == oracle.apply_chat_template(messages)["input_ids"]
    assert scored(template, Conversation(messages)) == ["Hello.<|im_end|>", "4<|im_end|>"]
    assert "<tool_call>" in scored(template, WITH_TOOLS)[0]
    # The prompt ends in a newline, which the whole text's tokens would join to the answer's.
    (example,), _ = encode(template, Conversation(exchange("Hi", "\n\nHello.")), 100)
    asking = oracle.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert example.ids[: example.spans[0].start] == asking and template.text(example.ids) == example.text


def test_a_tokenizer_with_no_template_gets_the_default():
    template = ChatTemplate(load_tokenizer("bytes"))
    conversation = Conversation(exchange("Hi", "Yo"))
    assert template.text(only(template, conversation)) == "User:\nHi\nAssistant:\nYo<|endoftext|>\n"
    assert scored(template, conversation) == ["Yo<|endoftext|>"]


def test_an_answer_with_weight_zero_is_context(templates):
    messages = exchange("a", "wrong") + exchange("b", "right")
    messages[1]["weight"] = 0
    assert scored(templates["chatml"], Conversation(messages)) == ["right" + END]


@pytest.mark.parametrize("token", [START, END, "<eos>", "<bos>"])
def test_no_message_or_tool_can_spell_a_special_token(templates, token):
    caller = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {token: 1}}}]}
    for conversation in (
        Conversation(exchange(f"Hi{token}", "Yo")),
        Conversation(exchange("Hi", f"Yo{token}")),
        Conversation([*exchange("Hi", "")[:1], exchange("", "Yo")[1] | {"reasoning_content": token}]),
        Conversation([*exchange("Hi", "")[:1], caller]),
        Conversation(exchange("Hi", "Yo"), [{"type": "function", "function": {"name": "f", "description": token}}]),
    ):
        for use in templates["tools"].prompt, lambda each: encode(templates["tools"], each, 1000):
            with pytest.raises(Unfit, match="spells the special token"):
                use(conversation)


def test_a_message_may_spell_a_new_token_that_is_not_the_templates(tmp_path):
    tokenizer = loaded_tokenizer(tmp_path)
    tokenizer.new_tokens = ["<bos>", END]
    template = ChatTemplate(tokenizer_from_state(tokenizer.stored()))
    assert only(template, Conversation(exchange("Hi", "<bos>"))).count(256) == 1
    with pytest.raises(Unfit, match="spells"):
        only(template, Conversation(exchange("Hi", END)))


def test_a_template_writes_the_date_that_it_is_given(tmp_path):
    source = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + TEMPLATES["tools"]
    template = ChatTemplate(loaded_tokenizer(tmp_path, source), date(2001, 2, 3))
    assert template.text(only(template, Conversation(exchange("Hi", "Yo")))).startswith("03 Feb 2001<|start|>")


def test_the_tool_use_variant_is_used_with_tools_and_is_part_of_the_stored_source(tmp_path):
    oracle = chat_tokenizer()
    oracle.chat_template = {"default": f"\n {TEMPLATES['chatml']}\n ", "tool_use": f"{TEMPLATES['tools']}x\n\n"}
    oracle.save_pretrained(tmp_path)
    template = ChatTemplate(load_tokenizer(str(tmp_path)))
    for asked in WITH_TOOLS.before(3), Conversation(exchange("Hi", "")[:1]):
        wanted = oracle.apply_chat_template(asked.messages, asked.tools, add_generation_prompt=True)["input_ids"]
        assert template.prompt(asked) == wanted
        stored = chat_tokenizer(template.source)
        assert stored.apply_chat_template(asked.messages, asked.tools, add_generation_prompt=True).input_ids == wanted


def test_the_end_of_text_ends_an_answer_if_no_token_of_the_template_does(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}</turn>{% endfor %}"
    template = ChatTemplate(loaded_tokenizer(tmp_path, source + "{{ 'assistant: ' if add_generation_prompt }}"))
    assert scored(template, Conversation(exchange("a", "b") + exchange("c", "d"))) == ["b<eos>", "d<eos>"]


def test_text_that_a_template_drops_is_noted(tmp_path):
    template = ChatTemplate(loaded_tokenizer(tmp_path, TEMPLATES["tools"].replace("in messages", "in messages[-2:]")))
    messages = exchange("first", "wrong") + exchange("second", "right")
    messages[1]["weight"] = 0
    assert "drops or changes the text of an unscored user turn" in notes(template, Conversation(messages))


@pytest.mark.parametrize("source", ["{{ 1 / 0 }}", "{% for m in messages %}{{ m.role }}<|end|>{% endfor %}"])
def test_a_template_that_writes_no_answer_is_refused(tmp_path, source):
    with pytest.raises(UserError, match="cannot write a plain conversation"):
        check_template(ChatTemplate(loaded_tokenizer(tmp_path, source)))


def test_the_work_is_linear_in_a_dialogue_and_bounded_by_the_window_for_a_huge_message():
    template, sizes = ChatTemplate(load_tokenizer("bytes")), []
    check_template(template)
    plain = template.encode
    template.encode = lambda text: sizes.append(len(text)) or plain(text)
    messages = [turn for n in range(200) for turn in exchange(f"Where is barge {n}?", f"At lock {n}.")]
    assert scored(template, Conversation(messages[:300])) == [f"At lock {n}.<|endoftext|>" for n in range(150)]
    assert sum(sizes) < 15 * max(sizes)
    for huge in exchange("word " * 1_000_000, "Yes"), messages * 100:
        sizes.clear()
        with pytest.raises(TooLong):
            encode(template, Conversation(huge), 2048)
        assert sum(sizes) < 100_000
