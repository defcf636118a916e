"""The text that a model should write for one answer, after the prompt that asks for it."""

import re
from dataclasses import dataclass
from os.path import commonprefix

from lm_lightning.tokenization.chat.messages import Conversation, Message, Unfit, thought_and_content
from lm_lightning.tokenization.chat.template import ChatTemplate
from lm_lightning.tokenization.chat.writer import ANSWER, USER, Writer

OPEN_THOUGHT = re.compile(r"(?P<bracket>[<\[])(?P<name>[\w:]*(?:think|thought)\w*[>\]])(?P<gap>\s*)\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Written:
    prompt: str
    answer: str  # up to its stop token
    ending: str  # the stop token, and whatever the template writes after it
    has_plain_thought: bool = False  # the template had no place for the reasoning


def write_answer(template: ChatTemplate, writer: Writer, asked: Conversation, answer: Message) -> Written:
    """Write an answer as the template writes a last turn, so that it can follow the prompt for `asked`."""
    prompt = writer.render(asked, ask=True)
    thought, content = thought_and_content(answer)
    forms = [answer]
    if content != answer["content"]:  # most templates that have a place for reasoning read it from its own field
        forms.insert(0, answer | {"content": content, "reasoning_content": thought})

    # Some templates rewrite the earlier turns once an answer follows them, so the whole text does not start with the
    # prompt. The answer is then rendered after a single short question, and cut from that text.
    probe = asked.with_messages([USER])
    for context in asked, probe:
        start = prompt if context is asked else writer.render(probe, ask=True)
        for form in forms:
            try:
                text = writer.render(context.followed_by(form))
            except Unfit:
                continue
            if text.startswith(start) and bool(_open_thought(start)) == bool(_open_thought(prompt)):
                body, ending = _split_at_stop(template, answer, text[len(start) :])
                if _holds(body, answer):
                    return Written(prompt, body, ending)
    return _write_thought_apart(template, writer, prompt, probe, answer)


def _write_thought_apart(
    template: ChatTemplate, writer: Writer, prompt: str, probe: Conversation, answer: Message
) -> Written:
    """Render the answer without its reasoning, and put the reasoning in front of it as text.

    This is for a template that drops reasoning, or whose prompt opens a thinking block that its answers lack.
    """
    thought, content = thought_and_content(answer)
    bare = {key: value for key, value in answer.items() if key != "reasoning_content"} | {"content": content}
    start, text = writer.render(probe, ask=True), writer.render(probe.followed_by(bare))
    heading = writer.render(probe.followed_by(ANSWER)).partition("Xanswer")[0]  # all that precedes a plain answer
    cut = len(commonprefix([heading, text]))  # noqa: RUF071, as these are not paths
    if cut < len(heading) and text.startswith(start):  # a tool call has a heading of its own
        cut = len(start)
    lead = text[len(start) : cut] if text.startswith(start) else ""

    opened = _open_thought(prompt)
    if opened:
        lead = f"{thought}{opened['gap']}{opened['bracket']}/{opened['name']}{opened['gap'] * 2}"
    elif thought:
        lead += f"<think>\n{thought}\n</think>\n"
    body, ending = _split_at_stop(template, answer, lead + text[cut:])
    if not _holds(body, answer):
        raise Unfit("the chat template drops or changes part of an answer")
    return Written(prompt, body, ending, has_plain_thought=bool(thought) and not opened)


def _open_thought(prompt: str) -> re.Match[str] | None:
    """The tag, such as `<think>`, with which the prompt ends."""
    return OPEN_THOUGHT.search(prompt[-80:])


def _split_at_stop(template: ChatTemplate, answer: Message, text: str) -> tuple[str, str]:
    """Cut a turn where generation would stop. A turn that the template leaves open gets a stop token."""
    places = [text.index(template.names[stop]) for stop in template.stop_ids if template.names[stop] in text]
    if places:
        return text[: min(places)], text[min(places) :]
    stop = template.call_stop if answer.get("tool_calls") else template.answer_stop
    return text.removesuffix(template.plain_ending), template.names[stop]


def _holds(text: str, answer: Message) -> bool:
    """Whether the text has the answer's reasoning, and then its calls or else its content."""
    thought, content = thought_and_content(answer)
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    text, position = without_spaces(text), 0
    for part in map(without_spaces, [thought, *(names or [content])]):
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True


def without_spaces(text: str) -> str:
    """Text in the form in which it is compared, because templates trim and indent messages."""
    return "".join(text.split())
