"""Write conversations as text with a Jinja template. Small probe conversations show what the template can write."""

import re
from collections import deque
from typing import Any

from lm_lightning.tokenization.chat.messages import Conversation, Message, Unfit, as_json

# Each part of a probe has a word that shows whether, and where, a template writes it.
SYSTEM: Message = {"role": "system", "content": "Xsystem"}
USER: Message = {"role": "user", "content": "Xquestion"}
ANSWER: Message = {"role": "assistant", "content": "Xanswer"}
THINKER: Message = ANSWER | {"reasoning_content": "Xthought"}
TOOL = {"name": "f", "description": "Xtools", "parameters": {"type": "object", "properties": {}}}

SHORT_ID = re.compile("[A-Za-z0-9]{9}")
"""The only call ids that Mistral's templates accept."""


def tool_round(call_id: str | None = "call00001", calls: int = 1) -> tuple[Message, Message]:
    """A probe's turn that calls a tool, and the tool's result."""
    call: dict[str, Any] = {"type": "function", "function": {"name": "f", "arguments": {"x": "Xcall"}}}
    result = {"role": "tool", "content": "Xresult"}
    if call_id:
        call["id"] = call_id
        result |= {"tool_call_id": call_id, "name": "f"}
    return {"role": "assistant", "content": "", "tool_calls": [call] * calls}, result


class Writer:
    """Renders a template as `apply_chat_template` does.

    Args:
        source: The Jinja template.
        variables: Its special tokens, such as `eos_token`.
        has_tools: Whether the conversations offer tools. Some models have a second template for those that do.
    """

    def __init__(self, source: str, variables: dict[str, Any], has_tools: bool) -> None:
        self._source, self._variables = source, variables
        self._tools = [{"type": "function", "function": TOOL}] if has_tools else None
        self._forms: set[str] = set()  # the other forms of a message's fields that this template needs
        self._drops: set[str] = set()  # the parts of a conversation that the template leaves out or refuses
        caller, result = tool_round()

        self._try_form("content in parts", "Xanswer", USER, ANSWER)
        if has_tools and "Xtools" not in self.probe(USER):
            self._drops.add("tools")
            self._tools = None
        if "Xsystem" not in self.probe(SYSTEM, USER):
            self._drops.add("system messages")
        self._try_form("arguments as JSON", "Xcall", USER, caller)
        if "Xcall" not in self.probe(USER, caller):
            self._drops.add("tool calls")
            caller = ANSWER
        if "Xresult" not in self.probe(USER, caller, result):
            self._drops.add("tool results")
        has_own_results = self._drops.isdisjoint({"tool calls", "tool results"})
        self._needs_ids = has_own_results and "Xresult" not in self.probe(USER, *tool_round(None))
        self._needs_short_ids = self._needs_ids and "Xresult" not in self.probe(USER, *tool_round("call_0123456789"))

    def render(self, conversation: Conversation, ask: bool = False) -> str:
        """The conversation's text. With `ask`, it ends in the generation prompt."""
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = list(map(self._in_form, conversation.messages)) if self._forms else conversation.messages
        options: dict[str, Any] = {"tools": conversation.tools, "add_generation_prompt": ask, **self._variables}
        try:
            return render_jinja_template([messages], chat_template=self._source, **options)[0][0]
        except Exception as error:  # a template can fail in any way
            raise Unfit(f"the chat template refuses it: {' '.join(str(error).split())[:150]}") from error

    def probe(self, *messages: Message) -> str:
        """The text of a probe, or "" if the template refuses it."""
        try:
            return self.render(Conversation(list(messages), self._tools))
        except Unfit:
            return ""

    def adapt(self, conversation: Conversation) -> tuple[Conversation, set[str]]:
        """Rewrite the parts that the template would drop as text, in Qwen's tags. Also return those parts' names."""
        messages, tools, parts = [dict(each) for each in conversation.messages], conversation.tools, set()
        if self._needs_ids:
            self._give_ids(messages)
        for message in messages:
            if "tool calls" in self._drops and message.get("tool_calls"):
                functions = [as_json(call["function"]) for call in message.pop("tool_calls")]
                calls = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
                parts.add("tool calls")
        if "tool results" in self._drops and any(each["role"] == "tool" for each in messages):
            messages = _with_results_from_user(messages)
            parts.add("tool results")
        if "tools" in self._drops and tools:
            listed = "\n".join(["You can call these tools:", "<tools>", *map(as_json, tools), "</tools>"])
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages, tools = [{"role": "system", "content": "\n\n".join([*system, listed])}, *messages], None
            parts.add("tools")
        if "system messages" in self._drops:
            if [each["role"] for each in messages[:2]] == ["system", "user"]:
                messages[:2] = [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
                parts.add("system messages")
            if any(each["role"] == "system" for each in messages):
                raise Unfit("the chat template has no system role")
        return Conversation(messages, tools), parts

    def _try_form(self, form: str, word: str, *messages: Message) -> None:
        """Use a form from here on, if the template writes the word only in that form."""
        if word not in self.probe(*messages):
            self._forms.add(form)
            if word not in self.probe(*messages):
                self._forms.remove(form)

    def _in_form(self, message: Message) -> Message:
        if "content in parts" in self._forms:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if "arguments as JSON" in self._forms and "tool_calls" in message:
            calls = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        return message

    def _give_ids(self, messages: list[Message]) -> None:
        """Give each call an id that the template accepts. A result with no id answers the oldest unanswered call."""
        count, renamed = 0, {}
        waiting: deque[dict[str, Any]] = deque()
        for message in messages:
            if message.get("tool_calls"):
                message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
                for call in message["tool_calls"]:
                    count += 1
                    own = call.get("id")
                    if not own or (self._needs_short_ids and not SHORT_ID.fullmatch(own)):
                        call["id"] = f"call{count:05}"
                    if own:
                        renamed[own] = call
                waiting = deque(message["tool_calls"])
            elif message["role"] == "tool" and waiting:
                call = renamed.get(message.get("tool_call_id"), waiting[0])
                waiting.popleft()
                message["tool_call_id"] = call["id"]
                message.setdefault("name", call["function"]["name"])


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    """Give tool results to the user. Consecutive ones share a turn, because some templates need alternating roles."""
    written: list[Message] = []
    for turn, message in enumerate(messages):
        if message["role"] != "tool":
            written.append(message)
            continue
        text = "\n".join(filter(None, ["<tool_response>", message["content"], "</tool_response>"]))
        if turn and messages[turn - 1]["role"] == "tool":
            written[-1]["content"] += f"\n{text}"
        else:
            written.append({"role": "user", "content": text})
    return written
