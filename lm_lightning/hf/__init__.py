"""Export to `transformers`. Importing this package lets the Auto classes load the folders that `export` writes."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lm_lightning.hf.folder import export
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer

__all__ = ["LmLightningConfig", "LmLightningForCausalLM", "LmLightningTokenizer", "export"]

AutoConfig.register(LmLightningConfig.model_type, LmLightningConfig)
AutoModelForCausalLM.register(LmLightningConfig, LmLightningForCausalLM)
AutoTokenizer.register(LmLightningConfig, LmLightningTokenizer)
