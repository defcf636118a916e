"""Read the two files that the stand-alone GCLM training script writes."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_lightning import storage
from lm_lightning.checkpoint import restore
from lm_lightning.errors import UserError, require
from lm_lightning.models import GCLM, LanguageModel
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer, tokenizer_from_state

__all__ = ["convert"]

log = logging.getLogger(__name__)

OUR_NAMES = {
    "emb.": "embedding.",
    "pos.": "position.",
    "ln.": "norm.",
    "ln1.": "local_conv.norm.",
    "local.dw.weight": "local_conv.kernel",
    "local.dw.bias": "local_conv.bias",
    "local.pw.": "local_conv.pointwise.",
    "ln2.": "global_conv.norm.",
    "ln3.": "norm.",
    "ff.0.": "up.",
    "ff.2.": "down.",
}
"""Maps the prefix of a name in the script, at the top level or within a layer, to the prefix in `GCLM`."""


def convert(model_pt: str | Path, vocab_map_pt: str | Path, *, add_bytes: bool = False) -> LanguageModel:
    """Return the script's model as a `GCLM`, in eval mode, with its tokenizer. Sizes are read from the shapes.

    With `add_bytes`, the vocabulary gains untrained ids for the bytes that it lacks, so that it can spell any text.
    """
    script, vocab_map = _read(model_pt), _read(vocab_map_pt)
    require("used_tokens" not in script, f"{model_pt} is a vocabulary map: give model.pt first, then vocab_map.pt")
    weights = _our_weights({name: value for name, value in script.items() if isinstance(value, Tensor)})
    try:
        model = GCLM(**_sizes(weights))
    except (KeyError, ValueError) as error:
        raise UserError(f"{model_pt} is not the state dict that the GCLM script saves as model.pt") from error
    model.load_weights(weights, model_pt)
    model.tokenizer = tokenizer = _tokenizer(vocab_map, vocab_map_pt)
    require(
        tokenizer.vocab_size == model.vocab_size,
        f"{vocab_map_pt} has {tokenizer.vocab_size} ids and {model_pt} has {model.vocab_size}: "
        "give the two files that one run of the script wrote",
    )
    if add_bytes:
        grown = with_byte_tokens({storage.KEY: model.description(), "state_dict": weights})
        return restore(grown, model_pt, GCLM)
    return model.eval()


def with_byte_tokens(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Give a converted checkpoint ids for the bytes that it lacks, to train on any text. Others pass unchanged."""
    description = checkpoint[storage.KEY]
    if (description["tokenizer"] or {}).get("add_bytes") is not False:
        return checkpoint
    log.info("The converted vocabulary gains untrained ids for the bytes that it lacks, so that it can read any text.")
    tokenizer = tokenizer_from_state(description["tokenizer"] | {"add_bytes": True})
    settings = description["settings"] | {"vocab_size": tokenizer.vocab_size}

    # Each new id gets the mean row, and a bias that keeps the total probability of at most 256 new ids under 1%.
    weights = dict(checkpoint["state_dict"])
    known = len(weights["head.bias"])
    added = tokenizer.vocab_size - known
    for name in "embedding.weight", "head.weight", "head.bias":
        rows = weights[name].float()
        weights[name] = torch.cat([rows, rows.mean(0, keepdim=True).repeat_interleave(added, 0)])
    weights["head.bias"][known:] -= math.log(100 * 256 / known + 1)
    description = description | {"tokenizer": tokenizer.state(), "settings": settings}
    return checkpoint | {storage.KEY: description, "state_dict": weights}


def _our_weights(script: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and reshape the script's tensors to match `GCLM`."""
    weights = {}
    for name, tensor in script.items():
        name = re.sub(r"^(_orig_mod\.|module\.)+", "", name)  # from torch.compile and DataParallel
        block = ""
        if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
            block, name = f"blocks.{layer[1]}.", layer[2]
        if name in ("local.dw.weight", "local.pw.weight") and tensor.ndim == 3:
            tensor = tensor.flatten(1)  # Conv1d has an axis of size 1
        theirs = next(filter(name.startswith, OUR_NAMES), "")
        weights[block + OUR_NAMES.get(theirs, "") + name.removeprefix(theirs)] = tensor
    return weights


def _sizes(weights: dict[str, Tensor]) -> dict[str, Any]:
    """The arguments of the GCLM that has these weights."""
    vocab_size, width = weights["embedding.weight"].shape
    positions, _ = weights["position.weight"].shape
    ffn_width, _ = weights["blocks.0.up.weight"].shape
    _, local_kernel = weights["blocks.0.local_conv.kernel"].shape
    _, global_kernel = weights["blocks.0.global_conv.kernel"].shape
    layers = sum(name.endswith(".up.weight") for name in weights)
    later_global = (layer for layer in range(1, layers) if f"blocks.{layer}.global_conv.kernel" in weights)
    return {
        "vocab_size": vocab_size,
        "seq_len": positions,
        "width": width,
        "layers": layers,
        "ffn_width": ffn_width,
        "local_kernel": local_kernel,
        "global_kernel": global_kernel,
        "global_every": next(later_global, layers),
        "positions": positions,
    }


def _tokenizer(vocab_map: dict[str, Any], path: str | Path) -> ReducedTokenizer:
    used = vocab_map.get("used_tokens")
    if not isinstance(used, list) or not all(isinstance(token, int) for token in used):
        raise UserError(f"{path} has no list of used_tokens, so it is not the GCLM script's vocab_map.pt")
    layout = {"PAD_ID": 0, "SEP_ID": 1, "EOS_ID": 2, "id2new": {token: new for new, token in enumerate(used, 3)}}
    require(
        used == sorted(set(used)) and all(vocab_map.get(key, value) == value for key, value in layout.items()),
        f"{path} does not number its tokens as the GCLM script does: PAD, SEP, EOS, then GPT-2's in ascending order",
    )
    return ReducedTokenizer(load_tokenizer("gpt2"), used, add_bytes=False)


def _read(path: str | Path) -> dict[str, Any]:
    require(Path(path).is_file(), f"there is no file at {path}")
    content = storage.read_tensors(Path(path))
    require(isinstance(content, dict), f"{path} is damaged or not a file of the GCLM script")
    return content
