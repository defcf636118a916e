"""`generate --prompts`: from a file of prompts to JSON lines."""

import json
import logging
import math
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lm_lightning import storage
from lm_lightning.data import leaks, state
from lm_lightning.data.fingerprints import prompt_keys
from lm_lightning.data.readers import RECORDS, format_of, open_text
from lm_lightning.data.readers.conversations import Columns, read_conversations
from lm_lightning.errors import UserError, require
from lm_lightning.inference.chat import Assistant
from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.generation import Completion, Sampling, complete
from lm_lightning.inference.tokens import prompt_ids, start_id, tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization.chat import Conversation, Message, Unfit, message_text

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    conversation: Conversation
    answer: Message | None = None

    @property
    def reference(self) -> str:
        return message_text(self.answer) if self.answer else ""

    def is_met_by(self, text: str, assistant: Assistant | None) -> bool:
        if assistant and self.answer:
            return assistant.is_match(text, self.conversation, self.answer)
        return text.strip() == self.reference.strip()

    @property
    def is_plain(self) -> bool:
        return len(self.conversation.messages) == 1 and not self.conversation.tools


def read(name: str, columns: Columns, encoding: str | None) -> list[Prompt]:
    """The lines of a text file that are not blank, or the rows of any other. A last answer becomes the reference."""
    path, prompts = Path(name).expanduser(), []
    require(path.exists() and not path.is_dir(), f"there is no file of prompts at {name}")
    if format_of(path) not in RECORDS:
        require(not any(columns), f"{name} is plain text and has no columns: name it .csv or .jsonl if it is a table")
        with open_text(path, encoding) as file:
            lines = file.read().split("\n")
        prompts = [Prompt(Conversation([{"role": "user", "content": line}])) for line in lines if line.strip()]
    else:
        for number, row in enumerate(read_conversations(path, name, columns, encoding, needs_response=False), 1):
            if isinstance(row, Unfit):  # skipping it would put the output out of step with the file
                raise UserError(f"{name}, record {number}: {row}. Fix that record, or remove it")
            last = row.messages[-1]
            is_answered = last["role"] == "assistant"
            prompts.append(Prompt(row.before(-1), last) if is_answered else Prompt(row))
    require(prompts, f"{name} has no prompts")
    return prompts


def write_texts(
    model: LanguageModel,
    assistant: Assistant | None,
    prompts: list[Prompt],
    sampling: Sampling,
    batch_size: int,
    samples: int,
    output: str | None,
) -> list[bool]:
    """Write a JSON line for each prompt and sample, in the file's order. With no assistant, continue the raw text.

    Returns, for each text that has a reference, whether it matches.
    """
    ids = [_encode(model, assistant, prompt, number) for number, prompt in enumerate(prompts, 1)]
    window = context_window(model) or math.inf
    if long := sum(len(each) > window for each in ids):
        log.warning(f"{long:,} prompts are longer than {window:,} tokens, and the model reads only their ends.")
    decode = assistant.pieces if assistant else tokenizer_of(model).decode_stream
    completions = [Completion(each, sampling, number) for each in ids for number in range(samples)]
    rows = []
    # The output is opened first, so that a path that cannot be written fails before the work.
    with storage.replacing(output) if output else nullcontext() as file, torch.inference_mode():
        complete(model, completions, batch_size)
        for count, done in enumerate(completions):
            index = count // samples
            prompt, messages = prompts[index], prompts[index].conversation.messages
            row: dict[str, Any] = {"index": index, "sample": done.number}
            row |= {"prompt": messages[0]["content"]} if prompt.is_plain else {"messages": messages}
            row |= {"text": "".join(decode(done.tokens, done.prompt)), "stopped": done.has_stopped}
            if prompt.reference:
                row["reference"] = prompt.reference
            rows.append(row)
            if file:
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            else:  # a terminal would obey some characters, and an encoding other than UTF-8 lacks some
                print(json.dumps(row, ensure_ascii=sys.stdout.isatty() or sys.stdout.encoding.lower() != "utf-8"))
    if output:
        log.info(f"Wrote {len(rows):,} texts to {output}")
    if cut := sum(not row["stopped"] for row in rows):
        log.info(f"{cut:,} of {len(rows):,} texts were cut off at --max_new_tokens {sampling.max_new_tokens}")
    return [prompts[row["index"]].is_met_by(row["text"], assistant) for row in rows if "reference" in row]


def report_matches(prompts: list[Prompt], matches: list[bool], checkpoint: dict[str, Any], allow: bool) -> None:
    """Log the exact match, unless the checkpoint was trained on these answers."""
    if not matches:
        return
    exchanges = [(message_text(each.conversation.messages[-1]), each.reference) for each in prompts if each.reference]
    keys = [prompt_keys(each.conversation.messages)[-1] for each in prompts if each.reference]
    share = state.trained_text(checkpoint).share_of_exchanges(exchanges, keys)
    if leaks.is_refused(share) and not allow:
        log.warning(f"No exact match is given, as about {share:.0%} of this file was trained on. {leaks.ANYWAY}")
        return
    score = f"Exact match: {sum(matches):,} of {len(matches):,} ({sum(matches) / len(matches):.1%})"
    warning = leaks.mark(share)
    log.info(f"{score}. {warning}" if warning else score)


def _encode(model: LanguageModel, assistant: Assistant | None, prompt: Prompt, number: int) -> list[int]:
    try:
        if assistant:
            return assistant.prompt(prompt.conversation)
        require(prompt.is_plain, "it is a conversation, which needs --chat")
        return prompt_ids(model, prompt.conversation.messages[0]["content"]) or [start_id(model)]
    except UserError as error:
        raise UserError(f"prompt {number}: {error}") from None
