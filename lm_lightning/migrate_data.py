"""Brings the data's part of a checkpoint up to today's format. `data/state.py` describes that format."""

import base64
import struct
from typing import Any

from lm_lightning.errors import require

Stored = dict[str, Any]

KEY, RUN = "lm_lightning", "lm_lightning_run"
DATA_FORMAT = 3


def migrate_data(checkpoint: Stored) -> Stored:
    """The checkpoint, with its corpus's state in today's format."""
    states = {name: data_state(entry, checkpoint) for name, entry in checkpoint.items() if is_data_state(entry)}
    return checkpoint | states


def is_data_state(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.keys() >= {"version", "settings", "sources"}


def data_state(stored: Stored, checkpoint: Stored | None = None) -> Stored:
    """A corpus's state of any release, in today's format. With its checkpoint, more is known of the run's text."""
    version = stored["version"]
    require(version <= DATA_FORMAT, f"The checkpoint's data position has version {version}: upgrade lm_lightning")
    if version == DATA_FORMAT:
        return stored
    checkpoint = checkpoint or {}
    state = {key: value for key, value in stored.items() if key != "chat"} | {"version": DATA_FORMAT}
    if "chat" in stored:
        return state | _chat_state(stored)
    if "revision" in stored["sources"][0]:
        return state | _text_state(stored, checkpoint)
    sources = [source | {"name": "generated"} for source in stored["sources"]]
    return state | {"sources": sources, "pins": {}, "trained": _trained()}


def _text_state(stored: Stored, checkpoint: Stored) -> Stored:
    is_first = stored["version"] == 1
    pins: Stored = {"commits": {each["name"]: each["revision"] for each in stored["sources"] if each["streamed"]}}
    if is_first:
        pins |= {"use_bos": False, "one_document_in": 1, "prefer_large_texts": False}

    sources, sketches, unread = [], [], []
    filters = {name: stored["settings"][name] for name in ("min_chars", "val_bytes")}
    for old in stored["sources"]:
        text = {"name": old["name"], "revision": old["revision"]}
        size = _validation_bytes(checkpoint, old["name"] if len(stored["sources"]) > 1 else None)
        if size is not None:
            text["held_out_bytes"] = size
        if not is_first:  # the first format hashed the options in another way
            text["selection"] = old["selection"]

        source = text | {key: old[key] for key in ("asked_revision", "cursor", "used", "windows") if key in old}
        if is_first and old["streamed"]:
            source["reading"] = "in larger parts and groups"
        sources.append(source)

        if "trained" in old:  # the 8,192 smallest fingerprints of a local source
            data = base64.b64decode(old["trained"]["fingerprints"])
            sketches.append(_sketch(data, 8192))
        if not old.get("trained", {}).get("complete"):
            unread.append(text | filters)

    # These formats did not record the text of the weights that a run started from.
    model = checkpoint.get(RUN, {}).get("config", {}).get("model", {}).get("init_args")
    is_fresh = model is not None and not (model.get("init_from") or model.get("name"))
    trained = _trained(texts=sketches, unread=unread, complete=is_fresh and not unread)
    return {"sources": sources, "pins": pins, "trained": trained}


def _validation_bytes(checkpoint: Stored, source: str | None) -> int | None:
    """The size of a source's validation text, if the run has scored all of it."""
    config = checkpoint.get(RUN, {}).get("config")
    if not config or config["trainer"]["limit_val_batches"] is not None:
        return None
    if config["data"].get("init_args", {}).get("protocol") == "huggingface":  # it leaves some tokens unscored
        return None
    return checkpoint[KEY].get("results", {}).get(f"val/{source}/bytes" if source else "val/bytes")


def _chat_state(stored: Stored) -> Stored:
    chat = stored["chat"]
    keys = chat["trained"]  # the 4,096 smallest keys of the training rows. The rows below them were held out
    commits = {"chat": chat["commit"]} if chat["commit"] else {}
    return {
        "settings": stored["settings"] | {"pack": chat["pack"]},
        "sources": [stored["sources"][0] | {"name": "chat", "reading": chat["digest"]}],
        "pins": {"commits": commits, "today": chat["today"], "held_out_below": min(keys)},
        "trained": _trained(questions=[_sketch(struct.pack(f"<{len(keys)}Q", *keys), 4096)]),
    }


def _trained(**known: Any) -> Stored:
    return {"texts": [], "chats": [], "questions": [], "unread": [], "complete": False} | known


def _sketch(hashes: bytes, capacity: int) -> str:
    """A sketch that is not full leaves nothing out, and today ends with the largest hash to say so."""
    if len(hashes) < 8 * capacity:
        hashes += b"\xff" * 8
    return base64.b64encode(hashes).decode()
