"""The part of the step from checkpoint format 2 to 3 that concerns `Pretrained`."""

from typing import Any

Stored = dict[str, Any]
KEY = "lm_lightning"


def pretrained_2_to_3(stored: Stored) -> None:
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


def _group_of(name: str, ndim: int) -> str:
    """What `Pretrained.parameter_group` gave in format 3, as far as a name and a shape tell it."""
    *_, owner, leaf = name.split(".")
    if "bias" in leaf or "norm" in owner:
        return "vector"
    if "conv" in leaf or ndim > 3:
        return "kernel"
    return "matrix" if leaf.endswith(("weight", "proj", "fn")) or "expert" in name else "vector"
