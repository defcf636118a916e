"""Brings what earlier releases stored up to today's formats. No other module knows an old format.

Each public function takes a stored dict and returns today's form of it. It leaves its argument and the file unchanged.
To change a format, raise its number, add a step here, and keep a small file of the old format in `tests/formats/`.
"""

import copy
from typing import Any

from lm_lightning import migrate_cli, migrate_infer
from lm_lightning.errors import require

Stored = dict[str, Any]

KEY = "lm_lightning"
"""The model's part of a checkpoint, beside Lightning's own keys."""
RUN = "lm_lightning_run"
"""The part of a checkpoint that our callbacks write."""
FORMAT = 3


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
    migrate_infer.pretrained_2_to_3(stored)
    if RUN in stored:
        migrate_cli.run_record(stored[RUN])


def _copy_containers(value: Any) -> Any:
    """Copy dicts and lists at every depth, and share everything else, such as tensors."""
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    if isinstance(value, dict):
        value = copy.copy(value)  # keeps the `_metadata` attribute of a state dict
        value.update({key: _copy_containers(item) for key, item in value.items()})
    return value
