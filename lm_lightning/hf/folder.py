"""Writing a model and its tokenizer as a `transformers` folder."""

import copy
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from lm_lightning.errors import UserError, require
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer
from lm_lightning.inference.decoder import Decoder, textless_ids
from lm_lightning.models import LanguageModel, Pretrained
from lm_lightning.models.pretrained.loading import quietly
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

Parts = tuple[PreTrainedModel, PreTrainedTokenizerBase, GenerationConfig]
PROBE = "IT'S the (first) of 1000 words:\n\n    cafe\u0301, 世界.\n"


def export(model: LanguageModel, folder: str | Path) -> None:
    """Write safetensors, config and tokenizer into a new or empty folder. A `Pretrained` keeps its native form."""
    folder, tokenizer = Path(folder), model.tokenizer
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} already exists and is not an empty folder: remove it, or give another --output",
    )
    if tokenizer is None:
        raise UserError("this model has no tokenizer to export: set model.tokenizer")
    with quietly(f"cannot export to {folder}"):
        network, words, generation = (
            _native(model, tokenizer) if isinstance(model, Pretrained) else _wrapped(model, tokenizer)
        )
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as partial:  # a failure leaves the folder empty
            for part in network, words, generation:
                part.save_pretrained(partial)
            mode = Path(partial, "config.json").stat().st_mode  # safetensors would be readable by their owner alone
            for file in list(Path(partial).iterdir()):
                file.rename(folder / file.name).chmod(mode)
        automatic = _auto_tokenizer_agrees(folder, words)

    loader = "AutoTokenizer"
    if not automatic:
        loader = "LmLightningTokenizer" if isinstance(words, LmLightningTokenizer) else "PreTrainedTokenizerFast"
        log.warning(
            f"AutoTokenizer gives every {network.config.model_type} model the same kind of tokenizer, and "
            f"would give this one wrong ids: load it with {loader}"
        )
    log.info(f"Wrote {folder}. To load it:\n\n{_instructions(model, folder, loader, words)}")


def _auto_tokenizer_agrees(folder: Path, words: PreTrainedTokenizerBase) -> bool:
    """For some families the library goes by the model's type, and not by the class that the folder names."""
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        return False
    if isinstance(words, LmLightningTokenizer):
        return isinstance(found, LmLightningTokenizer)
    return found.encode(PROBE, add_special_tokens=False) == words.encode(PROBE, add_special_tokens=False)


def _instructions(model: LanguageModel, folder: Path, loader: str, words: PreTrainedTokenizerBase) -> str:
    stock = isinstance(model, Pretrained) or model.class_path.startswith("lm_lightning.models.")
    named = "" if stock else f", model={model.class_path!r}"
    module = "lm_lightning.hf" if loader == "LmLightningTokenizer" else "transformers"
    return (
        f"    import {'lm_lightning.hf, ' if isinstance(words, LmLightningTokenizer) else ''}transformers\n"
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}{named})\n"
        f"    tokenizer = {module}.{loader}.from_pretrained({str(folder)!r})"
    )


def _native(model: Pretrained, tokenizer: Tokenizer) -> Parts:
    generation = copy.deepcopy(model.network.generation_config)
    stops = generation.eos_token_id
    if tokenizer.eos_id not in (stops if isinstance(stops, list) else [stops]):  # trained here with another tokenizer
        generation = _generation_config(model, tokenizer)
    return model.network, tokenizer.as_transformers or LmLightningTokenizer(tokenizer), generation


def _wrapped(model: LanguageModel, tokenizer: Tokenizer) -> Parts:
    config = LmLightningConfig(
        description={key: value for key, value in model.description().items() if key != "tokenizer"},
        vocab_size=model.vocab_size,
        max_position_embeddings=Decoder(model).window,
        eos_token_id=tokenizer.eos_id,
        pad_token_id=tokenizer.eos_id,
    )
    return LmLightningForCausalLM(config, model), LmLightningTokenizer(tokenizer), _generation_config(model, tokenizer)


def _generation_config(model: LanguageModel, tokenizer: Tokenizer) -> GenerationConfig:
    """The separator starts an empty prompt, ends a text and pads a batch."""
    roles = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_id)
    return GenerationConfig(suppress_tokens=textless_ids(tokenizer, model.vocab_size) or None, **roles)
