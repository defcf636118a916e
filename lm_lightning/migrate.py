"""Brings what earlier releases stored up to today's formats. No other module knows an old format.

Each public function takes a stored dict and returns today's form of it. It leaves its argument and the file unchanged.
To change a format, raise its number, add a step here, and keep a small file of the old format in `tests/formats/`.
"""

import base64
import copy
import struct
from typing import Any

from lm_lightning.errors import require

Stored = dict[str, Any]

KEY = "lm_lightning"
"""The model's part of a checkpoint, beside Lightning's own keys."""
RUN = "lm_lightning_run"
"""The part of a checkpoint that our callbacks write."""
FORMAT = 3  # of a checkpoint
DATA_FORMAT = 3  # of a corpus's state in a checkpoint
COMPARISON_FORMAT = 3


def checkpoint(stored: Stored, origin: object = "the checkpoint") -> Stored:
    """A checkpoint of any release, in today's format. The result shares its tensors with `stored`."""
    number = stored[KEY]["format"]
    require(
        number <= FORMAT, f"{origin} has checkpoint format {number}, and this version reads up to {FORMAT}: upgrade it"
    )
    if number == FORMAT:
        return stored
    migrated = _copy_containers(stored)
    for step in (_checkpoint_1_to_2, _checkpoint_2_to_3)[number - 1 :]:
        step(migrated)
    migrated[KEY]["format"] = FORMAT
    return migrated


def _checkpoint_1_to_2(stored: Stored) -> None:
    if "optimizer_states" in stored:
        stored["lr_schedulers"] = stored["lr_schedulers"] or [{"last_epoch": stored["global_step"]}]
        for group in stored["optimizer_states"][0]["param_groups"]:
            if "momentum" in group:  # Muon's
                group.setdefault("transposed", [False] * len(group["params"]))
    stored[KEY].setdefault("compiles", False)  # format 1 compiled only when told to


def _checkpoint_2_to_3(stored: Stored) -> None:
    model = stored[KEY]
    if model["tokenizer"] and model["settings"].get("new_tokens"):
        model["tokenizer"].setdefault("new_tokens", model["settings"]["new_tokens"])
    if "totals" in model:
        model["totals"].setdefault("latest", {})
        recent = model["totals"]["recent"]
        if "" in recent:  # the sums of the text. Their second entry, the scored tokens, was every loss's denominator
            recent.setdefault("/", [recent[""][1]] * 3)
    _pretrained_2_to_3(stored)
    if "config" in stored.get(RUN, {}):  # `fit` wrote it
        run, objective = stored[RUN], {"class_path": "lm_lightning.objectives.NextToken"}
        run["config"] = {"objective": objective, "optimizer": None, "lr_scheduler": None} | run["config"]
        run.setdefault("merged", 1)
        run.setdefault("hardware", [])
    stored.update({name: data_state(entry, stored) for name, entry in stored.items() if is_data_state(entry)})


def _copy_containers(value: Any) -> Any:
    """Copy dicts and lists at every depth, and share everything else, such as tensors."""
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    if isinstance(value, dict):
        value = copy.copy(value)  # keeps the `_metadata` attribute of a state dict
        value.update({key: _copy_containers(item) for key, item in value.items()})
    return value


# Hugging Face models


def _pretrained_2_to_3(stored: Stored) -> None:
    settings = stored[KEY]["settings"]
    if not {"fresh_weights", "config"} <= settings.keys():  # a subclass has these too, under another class path
        return
    config = settings["config"]
    text = config.get("text_config") or config
    special_ids = {name: text.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    settings.setdefault("generation_config", special_ids)
    if settings.pop("rules", 1) == 2:
        return

    # Release 1 kept a config's claim that the head is tied to the embedding, even if their weights differ.
    weights = stored.get("state_dict", {})
    tables = [table for table in weights.values() if table.ndim == 2 and len(table) == settings["vocab_size"]]
    if len(tables) == 2 and not tables[0].nan_to_num().equal(tables[1].nan_to_num()):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    for optimizer in stored.get("optimizer_states", []):
        if "name" in optimizer["param_groups"][0]:  # else it is the user's own optimiser
            _regroup(optimizer, weights)


def _regroup(optimizer: Stored, weights: Stored) -> None:
    """Release 1 had every parameter with several dimensions in `matrix`. Move those that are not linear maps.

    The optimiser stores no names. But each group lists its parameters in the order of the state dict, so a weight
    belongs to the group whose next parameter has its shape. A buffer or a frozen weight belongs to none.
    """
    state, groups = optimizer["state"], {group["name"]: group for group in optimizer["param_groups"]}
    waiting = {name: list(group["params"]) for name, group in groups.items()}

    def is_next(group: str, shape: tuple[int, ...]) -> bool:
        moments = state.get(waiting[group][0], {})
        for key in moments.keys() & {"exp_avg", "momentum", "state1"}:  # of AdamW, Muon and 8-bit AdamW
            return moments[key].shape == shape
        return (group == "vector") == (sum(size > 1 for size in shape) < 2)  # it has never had a gradient

    regrouped: dict[str, list[int]] = {}
    moved = []
    for name, weight in weights.items():
        old = next((group for group in waiting if waiting[group] and is_next(group, weight.shape)), None)
        if old:
            new = _group_of(name, weight.ndim) if old == "matrix" else old
            regrouped.setdefault(new, []).append(waiting[old].pop(0))
            if new != old:
                moved.append(regrouped[new][-1])
    if not moved:
        return
    if "momentum" in groups["matrix"]:  # AdamW cannot use Muon's state, so it starts afresh for these
        optimizer["state"] = {index: moments for index, moments in state.items() if index not in moved}
    optimizer["param_groups"] = [
        groups.get(name, groups["vector"]) | {"name": name, "params": indices} for name, indices in regrouped.items()
    ]
    for group in optimizer["param_groups"]:
        if "transposed" in group:
            group["transposed"] = [False] * len(group["params"])


def _group_of(name: str, ndim: int) -> str:
    """What `Pretrained.parameter_group` gave in format 3, as far as a name and a shape tell it."""
    *_, owner, leaf = name.split(".")
    if "bias" in leaf or "norm" in owner:
        return "vector"
    if "conv" in leaf or ndim > 3:
        return "kernel"
    return "matrix" if leaf.endswith(("weight", "proj", "fn")) or "expert" in name else "vector"


# A corpus's state, which `data/state.py` describes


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
    return state | {"sources": sources, "pins": {"commits": {}}, "trained": _trained()}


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
    if not config["data"]["class_path"].startswith("lm_lightning.data."):  # it may score windows of its own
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


# Tokenizers, and the small files of runs and comparisons


def tokenizer(stored: Stored) -> Stored:
    """A tokenizer's state, from a checkpoint or an export. The keys added here are no part of its fingerprint."""
    if stored["kind"] != "huggingface":
        return stored
    return {"bos_id": None, "archive": None, "model_vocab_size": None} | stored


def wandb_marker(stored: Stored) -> Stored:
    """A run folder's wandb.json."""
    if stored["format"] != 1:
        return stored
    return stored | {"format": 2, "offline": True, "sweep_run": {}}


def run_precision(run: Stored, device: str, default: str) -> Stored:
    """A run's record with its precision. Releases 1 and 2 recorded none, and chose float32 on every CPU.

    This is no step of `checkpoint`, because those files do not say on which kind of device they were trained.
    """
    chosen = run["config"]["trainer"]["precision"]
    return {"precision": chosen or ("32-true" if device == "cpu" else default)} | run


def run_marker(stored: Stored, config: Stored) -> Stored:
    """run.json. In release 1, only the run's config said where the run was."""
    return {"path": config["run_dir"]} | stored


def comparison(stored: Stored, origin: object) -> Stored:
    """comparison.json."""
    number = stored["format"]
    require(number <= COMPARISON_FORMAT, f"{origin} was written by a newer lm_lightning: upgrade to resume it")
    if number == COMPARISON_FORMAT:
        return stored

    def of_config(settings: Stored, shared: Stored) -> Stored:
        then = {"objective.class_path": "lm_lightning.objectives.NextToken", "the validation sets": {}}
        settings = then | shared | settings
        if settings.get("the text's version") == "":  # these formats left it empty for conversations
            del settings["the text's version"]
        if number == 1 and settings.get("model.compile") is False:  # the default, which has since become "auto"
            del settings["model.compile"]
        return {"settings": settings, "code": {}}

    # These releases gave every config the first one's data, batch and devices, and equal tokens with any tokenizer.
    trainer = ("accumulate_grad_batches", "limit_val_batches", "accelerator", "devices", "num_nodes", "precision")
    rounds = {"": stored} | stored.get("rounds", {})  # the round that has no label was the top level
    return {
        "format": COMPARISON_FORMAT,
        "cpu_precision": "32-true",
        "from_first": ["data", "max_tokens", "global_batch_size", *(f"trainer.{name}" for name in trainer)],
        "rounds": {
            label: {name: of_config(settings, each["shared"]) for name, settings in each["configs"].items()}
            for label, each in rounds.items()
        },
    }
