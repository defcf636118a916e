"""One interface for bytes, tiktoken encodings, Hugging Face tokenizers, trained BPE and reduced vocabularies."""

from lm_lightning.tokenization.base import Tokenizer
from lm_lightning.tokenization.bpe import train_bpe
from lm_lightning.tokenization.loading import load_tokenizer, tokenizer_from_state
from lm_lightning.tokenization.reduced import ReducedTokenizer

__all__ = ["ReducedTokenizer", "Tokenizer", "load_tokenizer", "tokenizer_from_state", "train_bpe"]
