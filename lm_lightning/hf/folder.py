"""Write a model and its tokenizer as a `transformers` folder, and check that the folder loads."""

import copy
import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lm_lightning.errors import require
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer
from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.tokens import banned_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import LanguageModel, Pretrained
from lm_lightning.models.pretrained.network import is_remote, quietly
from lm_lightning.tokenization.auto import unpack

log = logging.getLogger(__name__)

PROBE = "IT'S the (first) of 1000 words:\n\n    cafe\u0301, 世界.\n"


def export(model: LanguageModel, folder: str | Path) -> None:
    """Write the weights, config and tokenizer into a new or empty folder. A `Pretrained` keeps its own class.

    The files are loaded again and compared with the model. If anything fails, the folder is left empty.
    """
    folder = Path(folder)
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} already exists and is not an empty folder: remove it, or give another --output",
    )
    with quietly(f"cannot export to {folder}"):
        network = model.network if isinstance(model, Pretrained) else _wrap(model)
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            partial = Path(name)
            _write_model(model, network, partial)
            tokenizer = _write_tokenizer(model, partial)
            _check_model(model, network, partial)
            automatic = _auto_tokenizer_agrees(tokenizer, partial)
            mode = (partial / "config.json").stat().st_mode  # safetensors files are readable only by their owner
            for file in list(partial.iterdir()):
                if file.is_file():
                    file.chmod(mode)
                file.rename(folder / file.name)

    ours = isinstance(tokenizer, LmLightningTokenizer)
    loader = "transformers.AutoTokenizer"
    if not automatic:
        loader = "lm_lightning.hf.LmLightningTokenizer" if ours else "transformers.PreTrainedTokenizerFast"
        log.warning(
            f"AutoTokenizer gives every {network.config.model_type} model the same kind of tokenizer, and "
            f"would give this one wrong ids: load it with {loader}"
        )
    option = ""
    if isinstance(model, Pretrained):
        option = ", trust_remote_code=True" if is_remote(network) else ""
    elif not model.class_path.startswith("lm_lightning.models."):
        option = f", model={model.class_path!r}"
    hint = " (--dtype bfloat16 halves its size)" if network.dtype == torch.float32 else ""
    log.info(
        f"Wrote and checked {folder}, in {str(network.dtype).removeprefix('torch.')}{hint}. To load it:\n\n"
        f"    import {'lm_lightning.hf, ' if ours else ''}transformers\n"
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}{option})\n"
        f"    tokenizer = {loader}.from_pretrained({str(folder)!r})"
    )


def _wrap(model: LanguageModel) -> LmLightningForCausalLM:
    config = LmLightningConfig(
        description={key: value for key, value in model.description().items() if key != "tokenizer"},
        vocab_size=model.vocab_size,
        max_position_embeddings=context_window(model),
        eos_token_id=tokenizer_of(model).eos_id,
        pad_token_id=tokenizer_of(model).eos_id,
    )
    return LmLightningForCausalLM(config, model)


def _write_model(model: LanguageModel, network: Any, folder: Path) -> None:
    original = network.generation_config
    generation = copy.deepcopy(original)
    if (stops := stop_ids(model)) != [original.eos_token_id]:
        generation.eos_token_id = stops or None
    if not (isinstance(model, Pretrained) and model.has_own_tokenizer):
        eos = tokenizer_of(model).eos_id
        generation = GenerationConfig(
            bos_token_id=None if eos is None else start_id(model),
            eos_token_id=eos,
            pad_token_id=eos,
            suppress_tokens=banned_ids(model) or None,
        )
    # `save_pretrained` refuses generation configs that published models have, such as a temperature with no do_sample.
    network.generation_config = GenerationConfig()
    try:
        network.save_pretrained(folder)
    finally:
        network.generation_config = original
    generation.to_json_file(folder / "generation_config.json")


def _write_tokenizer(model: LanguageModel, folder: Path) -> Any:
    """Write the tokenizer's files, and return it as a `transformers` object."""
    ours = tokenizer_of(model)
    tokenizer = ours.as_transformers if isinstance(model, Pretrained) else None
    if tokenizer is None:
        tokenizer = LmLightningTokenizer(ours)
    tokenizer.save_pretrained(folder)
    if ours.archive and isinstance(model, Pretrained):
        unpack(ours.archive, folder)  # for tokenizer.model, which `save_pretrained` leaves out

    # Use the spellings that transformers 4 also accepts, because llama.cpp's converter pins that version.
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    file.write_text(json.dumps(config, indent=2) + "\n")
    return tokenizer


@torch.no_grad()
def _check_model(model: LanguageModel, network: Any, folder: Path) -> None:
    """Load the folder, and require the model's own weights and logits."""
    ids = torch.arange(min(model.seq_len, 8))[None] % model.vocab_size
    training = model.training
    expected = model.eval()(ids.to(model.device)).float().cpu()
    model.train(training)
    require(
        not expected.softmax(-1).isnan().any(),
        f"the model's logits are not finite in {network.dtype}: its training diverged, or it needs a wider --dtype",
    )

    options = {"trust_remote_code": is_remote(network)} if isinstance(model, Pretrained) else {"model": type(model)}
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    written = loaded.state_dict()
    wrong = sorted(report["missing_keys"]) or [
        name for name, own in network.state_dict().items() if not torch.equal(written[name].to(own), own)
    ]
    require(
        not wrong, f"the exported folder does not load with the model's own {''.join(wrong[:1])}, so it was removed"
    )
    found = loaded(input_ids=ids).logits.float()
    rounding = 1e-3 if network.dtype == torch.float32 else 0.25  # 16-bit kernels differ between devices
    require(
        (found.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean() < rounding,
        "the exported folder loads, but does not predict what the model does, so it was removed",
    )


def _auto_tokenizer_agrees(tokenizer: Any, folder: Path) -> bool:
    """For some families, AutoTokenizer picks the class by the model's type and ignores the one that is named."""
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        return False
    if isinstance(tokenizer, LmLightningTokenizer):
        return isinstance(found, LmLightningTokenizer)
    return found.encode(PROBE) == tokenizer.encode(PROBE)
