"""One interface over bytes, tiktoken, Hugging Face tokenizers, trained BPE and the reduced vocabulary."""

from lm_lightning.tokenization.base import Tokenizer
from lm_lightning.tokenization.loading import load_tokenizer, tokenizer_from_state
from lm_lightning.tokenization.reduced import ReducedTokenizer
from lm_lightning.tokenization.train import train_bpe

__all__ = ["ReducedTokenizer", "Tokenizer", "load_tokenizer", "tokenizer_from_state", "train_bpe"]
