"""Export to `transformers` and llama.cpp. Importing this package lets the Auto classes load our folders."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lm_lightning.hf.folder import export
from lm_lightning.hf.gguf import export_gguf
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer

__all__ = ["LmLightningConfig", "LmLightningForCausalLM", "LmLightningTokenizer", "export", "export_gguf"]

AutoConfig.register(LmLightningConfig.model_type, LmLightningConfig)
AutoModelForCausalLM.register(LmLightningConfig, LmLightningForCausalLM)
AutoTokenizer.register(LmLightningConfig, LmLightningTokenizer)
