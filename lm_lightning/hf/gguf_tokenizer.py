"""Describe a tokenizer and its chat template to llama.cpp, or refuse one to which llama.cpp would give other ids.

A GGUF file holds the tokens and the merges. How text is cut into words is built into llama.cpp, and the file names it.
"""

import json
import logging
import re
from typing import Any

from tokenizers import models, pre_tokenizers

from lm_lightning.errors import UserError, first_few, import_extra, printable
from lm_lightning.inference.tokens import prompt_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization.bpe import BYTE_OF_CHAR, GPT2_PATTERN, MARKS_PATTERN
from lm_lightning.tokenization.chat import ChatTemplate

log = logging.getLogger(__name__)

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
DIGIT = r"\p{N}"
SPLITTERS: dict[tuple[str, ...], str] = {
    (GPT2_PATTERN,): "gpt-2",
    (MARKS_PATTERN,): "gpt-2",  # the same, but for combining marks
    (DIGIT, GPT2_PATTERN): "smollm",
    (QWEN_PATTERN,): "qwen2",
    (LLAMA3_PATTERN,): "llama-bpe",
}
"""llama.cpp's name for each series of patterns that cuts a text into words."""
MARKED_SHARE = 0.001
"""A vocabulary with a larger share of tokens that span a combining mark was made for a script that needs them."""


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise UserError(
            f"cannot write GGUF: {printable(reason)}. "
            "Give --output a folder instead, which transformers loads: see docs/serving.md"
        )


def add_tokenizer(writer: Any, model: LanguageModel) -> None:
    """Give a `GGUFWriter` the vocabulary, the first and last tokens, and the chat template."""
    ours = tokenizer_of(model)
    refuse_unless(
        ours.as_transformers is not None and ours.as_transformers.is_fast,
        f"llama.cpp cannot read the tokenizer {ours.name}. It reads gpt2, bpe:N and bytes, if they are not reduced",
    )
    definition = json.loads(ours.as_transformers.backend_tokenizer.to_str())
    splitter = _splitter(definition, model)
    _check_merging(definition, splitter, model)
    names, kinds = _tokens(definition, model)
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]

    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for any byte-level BPE
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(names)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges or ["never applies"])  # `bytes` has none, and llama.cpp requires one
    _add_markers(writer, model, names)


def _splitter(definition: dict[str, Any], model: LanguageModel) -> str:
    """The name under which llama.cpp cuts text into the same words."""
    name = tokenizer_of(model).name
    splitter = definition["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    refuse_unless(
        definition["model"]["type"] == "BPE" and steps and steps[-1]["type"] == "ByteLevel",
        f"the tokenizer {name} is not a byte-level BPE, and llama.cpp would give some texts other ids",
    )
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    refuse_unless(patterns in SPLITTERS, f"llama.cpp would not cut text into words as the tokenizer {name} does")

    normalizer = definition["normalizer"] or {"normalizers": []}
    changes = {step["type"] for step in normalizer.get("normalizers", [normalizer])}
    refuse_unless(changes <= {"NFC"}, f"the tokenizer {name} normalises text, and llama.cpp would not")
    if changes:
        log.warning("This tokenizer composes accents (Unicode NFC), and llama.cpp does not. Send it text in that form.")
    if patterns == (MARKS_PATTERN,):
        _check_marks(model)
    return SPLITTERS[patterns]


def _patterns(step: dict[str, Any]) -> list[str]:
    """The patterns by which one step of a pre-tokenizer cuts text."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_PATTERN] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
    return ["unknown"]


def _check_marks(model: LanguageModel) -> None:
    """`bpe:N` keeps a combining mark in its word. llama.cpp cuts there, so it never forms a token that spans one."""
    ours, gpt2 = tokenizer_of(model), pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = [ours.token_bytes(token).decode(errors="ignore") for token in range(ours.vocab_size)]
    spanning = [text for text in texts if not text.isascii() and len(gpt2.pre_tokenize_str(text)) > 1]
    refuse_unless(
        len(spanning) <= MARKED_SHARE * ours.vocab_size,
        f"llama.cpp cuts words at combining marks, so it would never form the tokens {first_few(spanning, 3)}",
    )
    log.warning("In llama.cpp, a word with a combining mark, as in Hindi or Thai, may get other ids than in training.")


def _check_merging(definition: dict[str, Any], splitter: str, model: LanguageModel) -> None:
    """Require that a word becomes the same tokens here and in llama.cpp."""
    bpe, name = definition["model"], tokenizer_of(model).name
    refuse_unless(
        not bpe["unk_token"] or bpe["vocab"].keys() >= BYTE_OF_CHAR.keys(),
        f"the tokenizer {name} has an unknown token for some bytes, and llama.cpp would drop them",
    )
    # With `ignore_merges`, a word that is in the vocabulary is that token, even if the merges lead elsewhere.
    if bpe["ignore_merges"] != (splitter == "llama-bpe"):
        merger = models.BPE(bpe["vocab"], [tuple(pair) for pair in bpe["merges"]])
        added = {token["content"] for token in definition["added_tokens"]}
        unreached = [word for word in bpe["vocab"] if word not in added and len(merger.tokenize(word)) > 1]
        refuse_unless(not unreached, f"llama.cpp would give other ids than {name} to {first_few(unreached, 3)}")


def _tokens(definition: dict[str, Any], model: LanguageModel) -> tuple[list[str], list[int]]:
    """The name and the kind of each row of the embedding."""
    kind, ours = import_extra("gguf", "gguf").TokenType, tokenizer_of(model)
    table = {token: (name, kind.NORMAL) for name, token in definition["model"]["vocab"].items()}
    for added in definition["added_tokens"]:
        refuse_unless(
            not (added["lstrip"] or added["rstrip"] or added["single_word"]),
            f"the token {added['content']} depends on the text around it, and in llama.cpp it would not",
        )
        table[added["id"]] = (added["content"], kind.USER_DEFINED if ours.token_bytes(added["id"]) else kind.CONTROL)
    rows = [table.get(token, (f"<unused id {token}>", kind.UNUSED)) for token in range(model.vocab_size)]
    return [name for name, _ in rows], [int(each) for _, each in rows]


def _add_markers(writer: Any, model: LanguageModel, names: list[str]) -> None:
    """Write the tokens that start and end a text, and the chat template, which may name them."""
    ours, chat = tokenizer_of(model), ChatTemplate(tokenizer_of(model))
    is_chat = bool(ours.chat_template or chat.own)
    bos = [] if ours.bos_id is None else [ours.bos_id]
    refuse_unless(prompt_ids(model, "a") == bos + ours.encode("a"), f"{ours.name} adds other tokens to a text than BOS")

    ends = list(dict.fromkeys([*(chat.stop_ids if is_chat else []), *stop_ids(model)]))
    slots = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    refuse_unless(0 < len(ends) <= len(slots), f"the model has {len(ends)} end tokens, and llama.cpp takes 1 to 3")
    for add, token in zip(slots, ends, strict=False):
        add(token)
    writer.add_bos_token_id(start_id(model))
    writer.add_add_eos_token(False)

    if is_chat:
        writer.add_chat_template(_bound(chat, {"bos_token": names[start_id(model)], "eos_token": names[ends[0]]}))
        if bos and chat.written_ids[:1] != bos:  # llama.cpp has one switch for chats and plain prompts
            log.warning(
                f"The chat template writes no BOS, so llama.cpp adds none. Start a plain prompt with {names[bos[0]]}"
            )
            bos = []
    writer.add_add_bos_token(bool(bos))


def _bound(chat: ChatTemplate, given: dict[str, str]) -> str:
    """The template, after a `set` for each of its variables to which llama.cpp would give another value than ours."""
    ours = {"bos_token": ""} | chat.tokenizer.as_transformers.special_tokens_map
    lines = [
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in ours.items()
        if re.search(rf"\b{name}\b", chat.source) and value != given.get(name, "")
    ]
    return "".join(lines) + chat.source
