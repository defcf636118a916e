"""Every template in the `trl` wheel, against `apply_chat_template`. Each word of a message starts with `zq`."""

import json
import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from lm_lightning.inference.chat import Assistant
from lm_lightning.tokenization import load_tokenizer
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Unfit, examples

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
MARKER = re.compile(r"<[|\uff5c][^<>\s'{}]{1,40}>|<\w+\|>|<\w+_of_\w+>|</?assistant>|</s>|\[/?[A-Z_]{4,}\]")


def turn(role, word, **more):
    return {"role": role, "content": f"zq{word}" if word else "", **more}


def call(number):
    function = {"name": "zqfunction", "arguments": {"city": f"zqcity{number}"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(number):
    return turn("tool", f"result{number}", tool_call_id=f"abcdefgh{number}", name="zqfunction")


def dialogue(count, **more):
    return [each for n in range(count) for each in (turn("user", f"ask{n}"), turn("assistant", f"say{n}", **more))]


ASK, SAY, *LATER = dialogue(2)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [{"type": "function", "function": {"name": "zqfunction", "description": "zqtool", "parameters": PARAMETERS}}]
SHAPES = {
    "system message": Conversation([turn("system", "rules"), *dialogue(2)]),
    "reasoning": Conversation([ASK, SAY | {"reasoning_content": "zqthought"}, *LATER]),
    "reasoning in the text": Conversation([ASK, SAY | {"content": "<think>\nzqthought\n</think>\n\nzqsay"}, *LATER]),
    "tools": Conversation([ASK, turn("assistant", "", tool_calls=[call(1)]), result(1), SAY, *LATER], TOOLS),
    "text beside a call": Conversation([ASK, turn("assistant", "beside", tool_calls=[call(1)]), result(1), SAY], TOOLS),
    "two calls": Conversation(
        [ASK, turn("assistant", "", tool_calls=[call(1), call(2)]), result(1), result(2), SAY], TOOLS
    ),
    "two answers in a row": Conversation([ASK, SAY, turn("assistant", "again")]),
}
# These templates have a place for only one call in a turn.
LEFT_OUT = {"two calls": ("gptoss", "llama3_1", "llama3_2")}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One tokenizer with the markers of all templates, as ours and as the library's. It merges two newlines."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(MARKER.findall("".join(SOURCES.values()))))])
    library = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")
    library.save_pretrained(folder := tmp_path_factory.mktemp("markers"))
    return load_tokenizer(str(folder)), library


def template_of(pair, name):
    ours, library = pair
    ours.chat_template = library.chat_template = SOURCES[name]
    return ChatTemplate(ours)


def words(value):
    return set(re.findall(r"zq\w+", value if isinstance(value, str) else json.dumps(value)))


def served(library, conversation, ask):
    """The library's text. Templates of vision models need a message's content as a list of parts."""
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in conversation.messages]
    for messages in conversation.messages, in_parts:
        try:
            text = library.apply_chat_template(messages, conversation.tools, add_generation_prompt=ask, tokenize=False)
        except Exception:
            continue
        if "zqask0" in text:
            return text
    return ""


def check(template, library, conversation):
    found, notes = examples.encode(template, conversation, 100_000)
    turns = [n for n, each in enumerate(conversation.messages) if each["role"] == "assistant"]
    answers = [(example.ids, span) for example in found for span in example.spans]
    is_adapted = any(re.search("no place for (tool|system)", note) for note in notes)
    for number, (ids, span) in zip(turns, answers, strict=True):
        message, prompt = conversation.messages[number], served(library, conversation.before(number), ask=True)
        scored = library.decode(ids[span.start : span.stop])
        assert [at for at in span if ids[at] in template.stop_ids] == [span[-1]]
        lost = {message["content"]} if any("beside a tool call" in note for note in notes) else set()
        assert words(message) - lost <= words(scored) <= words(message)
        if re.search(r"<think>\s*\Z", prompt):
            assert scored.count("</think>") == 1 and "<think>" not in scored
        if prompt and not is_adapted:
            assert ids[: span.start] == library.encode(prompt, add_special_tokens=False)
            whole = served(library, conversation.before(number + 1), ask=False)
            if whole.startswith(prompt) and "zqthought" not in scored:
                own = whole.removeprefix(prompt)
                assert own.startswith(scored) or own == library.decode(ids[span.start : span.stop - 1])
    everything = words([conversation.messages, conversation.tools])
    seen = words(" ".join(library.decode(example.ids) for example in found))
    assert seen == everything or (seen < everything and any("drops" in note for note in notes))
    if is_adapted:  # only where the template itself would have lost something
        assert words(served(library, conversation, ask=False)) != everything


@pytest.mark.parametrize("name", SOURCES)
def test_each_answer_follows_the_prompt_that_transformers_gives_and_nothing_is_lost(pair, name):
    template = template_of(pair, name)
    examples.check_template(template)
    for shape, conversation in SHAPES.items():
        try:
            check(template, pair[1], conversation)
        except Unfit:
            assert name.startswith(LEFT_OUT.get(shape, ())), shape


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("llama3_2", ["<|eot_id|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("phi3", ["<|end|>"]),
        ("mistral_nemo", ["<eos>"]),
    ],
)
def test_generation_stops_where_the_models_own_config_does(pair, name, stops):
    assert pair[1].convert_ids_to_tokens(template_of(pair, name).stop_ids) == stops


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "glm4moe", "mistral_nemo", "gemma4", "deepseekv3_v2"])
def test_the_shortcut_for_a_long_dialogue_changes_no_sequence(pair, name, monkeypatch):
    template, messages = template_of(pair, name), [turn("system", "rules"), *SHAPES["tools"].messages, *dialogue(3)]
    messages[-3] = messages[-3] | {"weight": 0}
    conversation = Conversation(messages, TOOLS)
    exact = examples.encode(template, conversation, 100_000)
    monkeypatch.setattr(examples, "LONG_DIALOGUE", 1)
    assert examples.encode(template, conversation, 100_000) == exact


@pytest.mark.parametrize("ids", [(None, None), ("call_Kx81mmZq0", "call_7PQ")])
def test_calls_get_ids_that_mistral_accepts_and_results_keep_their_calls(pair, ids):
    calls = [{"type": "function", "function": call(n)["function"]} | ({"id": ids[n]} if ids[n] else {}) for n in (0, 1)]
    results = [turn("tool", f"result{n}") | ({"tool_call_id": ids[n]} if ids[n] else {}) for n in (0, 1)]
    messages = [ASK, turn("assistant", "", tool_calls=calls), *(results[::-1] if ids[0] else results), SAY]
    (example,), notes = examples.encode(template_of(pair, "mistral_nemo"), Conversation(messages, TOOLS), 100_000)
    called = dict(re.findall(r'zqcity(\d)"}, "id": "(\w{9})"', example.text))
    assert not notes and len(set(called.values())) == 2
    assert dict(re.findall(r'zqresult(\d), "call_id": "(\w{9})"', example.text)) == called


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3", "gptoss", "inkling", "laguna", "smollm2"])
def test_a_model_that_writes_what_it_was_taught_shows_its_answer_and_matches(pair, name):
    template = template_of(pair, name)
    assistant = Assistant(SimpleNamespace(tokenizer=pair[0]))

    def shown(answer):
        (example,), _ = examples.encode(template, Conversation([ASK, answer], TOOLS), 100_000)
        (span,) = example.spans
        return "".join(assistant.pieces(example.ids[span.start : span.stop - 1], example.ids[: span.start]))

    thinker, caller = SAY | {"reasoning_content": "zqthought"}, turn("assistant", "", tool_calls=[call(1)])
    assert shown(SAY) == "zqsay0" and assistant.message(shown(thinker)) == thinker
    for answer, reference in product([SAY, thinker, caller], [SAY, LATER[1], caller]):
        is_same = answer["content"] == reference["content"]
        assert assistant.is_match(shown(answer), Conversation([ASK], TOOLS), reference) == is_same
    assert assistant.prompt(Conversation([ASK, assistant.message(shown(caller)), ASK]))
