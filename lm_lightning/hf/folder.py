"""Write a model and its tokenizer as a `transformers` folder, and check that the folder loads."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from lm_lightning.errors import first_few, quietly, require
from lm_lightning.hf import native
from lm_lightning.hf.card import PLACEHOLDER, write_card
from lm_lightning.hf.config import add_older_keys, generation_config
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer, auto_tokenizer_agrees, write_tokenizer
from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel

log = logging.getLogger(__name__)


def export(model: LanguageModel, folder: str | Path, checkpoint: dict[str, Any] | None = None) -> None:
    """Write the weights, config and tokenizer into a new or empty folder. A `Pretrained` keeps its own class.

    LoRA adapters are merged into a copy. A `GPT` is written as a Llama or a Qwen3 if its options allow that.
    The files are loaded again and compared with the model. If anything fails, the folder is left empty.
    The model card takes its data and scores from `checkpoint`, as `storage.read_checkpoint` returns it.
    """
    with filling(Path(folder)) as partial:
        if model.adapters:
            model = copy.deepcopy(model)
            model.merge_adapters()
        network = _as_transformers(model)
        is_wrapped = isinstance(network, LmLightningForCausalLM)
        _write_model(model, network, partial)
        tokenizer = write_tokenizer(tokenizer_of(model), partial, for_stock_model=not is_wrapped)
        _check_model(model, network, partial)
        loader = _tokenizer_loader(network, tokenizer, partial)
        write_card(model, checkpoint or {}, partial, _usage(model, network, tokenizer, loader, PLACEHOLDER))
    hint = " (--dtype bfloat16 halves its size)" if network.dtype == torch.float32 else ""
    log.info(
        f"Wrote and checked {folder}, in {str(network.dtype).removeprefix('torch.')}{hint}. To load it:\n\n    "
        + "\n    ".join(_usage(model, network, tokenizer, loader, str(folder)))
    )


def require_empty(folder: Path) -> None:
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} already exists and is not an empty folder: remove it, or give another --output",
    )


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files move to `folder` if all goes well."""
    require_empty(folder)
    with quietly(f"cannot export to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            partial = Path(name)
            yield partial
            mode = (partial / "generation_config.json").stat().st_mode  # safetensors lets only its owner read a file
            for file in list(partial.iterdir()):
                if file.is_file():
                    file.chmod(mode)
                file.rename(folder / file.name)


@torch.no_grad()
def predictions(model: LanguageModel) -> tuple[Tensor, Tensor]:
    """A few ids, and the model's probabilities after each of them. An export has to reproduce these."""
    ids = torch.arange(min(model.seq_len, 8))[None] % model.vocab_size
    was_training = model.training
    probabilities = model.eval()(ids.to(model.device)).float().cpu().softmax(-1)
    model.train(was_training)
    require(
        not probabilities.isnan().any(),
        "the model's logits are not finite: its training diverged, or it needs a wider --dtype",
    )
    return ids, probabilities


def distance(logits: Tensor, probabilities: Tensor) -> float:
    """From 0 for equal predictions to 2 for disjoint ones."""
    return float((logits.float().softmax(-1) - probabilities).abs().sum(-1).mean())


def _as_transformers(model: LanguageModel) -> Any:
    if network := model.transformers_model():
        return network
    if model.class_path == "lm_lightning.models.GPT":
        obstacles = native.obstacles(model)
        if not obstacles:
            return native.as_native(model)
        log.info(f"To export as a Llama or Qwen3, for vLLM and llama.cpp, train a GPT with {', '.join(obstacles)}.")
    config = LmLightningConfig(
        description={key: value for key, value in model.description().items() if key != "tokenizer"},
        vocab_size=model.vocab_size,
        max_position_embeddings=context_window(model),
        eos_token_id=tokenizer_of(model).eos_id,
        pad_token_id=tokenizer_of(model).eos_id,
    )
    return LmLightningForCausalLM(config, model)


def _write_model(model: LanguageModel, network: Any, folder: Path) -> None:
    # `save_pretrained` refuses generation configs that published models have, such as a temperature with no do_sample.
    original, network.generation_config = network.generation_config, GenerationConfig()
    try:
        network.save_pretrained(folder)
    finally:
        network.generation_config = original
    add_older_keys(network.config, folder)
    generation_config(model).to_json_file(folder / "generation_config.json")


@torch.no_grad()
def _check_model(model: LanguageModel, network: Any, folder: Path) -> None:
    """Load the folder, and require the model's own weights and predictions."""
    ids, expected = predictions(model)
    is_wrapped = isinstance(network, LmLightningForCausalLM)
    options = {"model": type(model)} if is_wrapped else {"trust_remote_code": network.is_remote_code()}
    result: Any = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    loaded, report = result
    written = loaded.state_dict()
    wrong = sorted(report["missing_keys"]) or [
        name for name, own in network.state_dict().items() if not torch.equal(written[name].to(own), own)
    ]
    require(not wrong, f"the exported folder does not load with the model's {first_few(wrong, 1)}, so it was removed")
    rounding = 1e-3 if network.dtype == torch.float32 else 0.25  # 16-bit kernels differ between devices
    require(
        distance(loaded(input_ids=ids).logits, expected) < rounding,
        "the exported folder loads, but does not predict what the model does, so it was removed",
    )


def _tokenizer_loader(network: Any, tokenizer: Any, folder: Path) -> str:
    """The class that loads the folder's tokenizer."""
    if auto_tokenizer_agrees(tokenizer, folder):
        return "transformers.AutoTokenizer"
    is_ours = type(tokenizer) is LmLightningTokenizer
    loader = "lm_lightning.hf.LmLightningTokenizer" if is_ours else "transformers.PreTrainedTokenizerFast"
    log.warning(
        f"AutoTokenizer gives every {network.config.model_type} model the same kind of tokenizer, and "
        f"would give this one wrong ids: load it with {loader}"
    )
    return loader


def _usage(model: LanguageModel, network: Any, tokenizer: Any, loader: str, folder: str) -> list[str]:
    """The lines of Python that load the folder."""
    is_wrapped = isinstance(network, LmLightningForCausalLM)
    needs_us = is_wrapped or type(tokenizer) is LmLightningTokenizer
    option = ", trust_remote_code=True" if network.is_remote_code() else ""
    if is_wrapped and not model.class_path.startswith("lm_lightning.models."):
        option = f", model={model.class_path!r}"
    return [
        "import lm_lightning.hf, transformers" if needs_us else "import transformers",
        f"model = transformers.AutoModelForCausalLM.from_pretrained({folder!r}{option})",
        f"tokenizer = {loader}.from_pretrained({folder!r})",
    ]
