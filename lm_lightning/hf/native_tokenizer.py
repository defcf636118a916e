"""Our tokenizers as a plain `tokenizer.json`, which loads without this package."""

import tokenizers
from transformers import PreTrainedTokenizerFast

from lm_lightning.hf.tokenizer import printed
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.huggingface import HuggingFaceTokenizer
from lm_lightning.tokenization.loading import END_OF_TEXT
from lm_lightning.tokenization.ranks import GPT2_PATTERN, RankTokenizer
from lm_lightning.tokenization.raw_bytes import ByteTokenizer


def native_tokenizer(tokenizer: Tokenizer) -> PreTrainedTokenizerFast | None:
    """None for a reduced vocabulary, and for tiktoken's newer patterns, which that library would read differently."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend, extras = tokenizers.Tokenizer.from_str(tokenizer.definition), tokenizer.extras
        backend.no_padding()
        backend.no_truncation()
    elif isinstance(tokenizer, ByteTokenizer) or (
        isinstance(tokenizer, RankTokenizer) and tokenizer.pattern == GPT2_PATTERN
    ):
        backend, extras = _byte_level_bpe(tokenizer), {}
    else:
        return None
    eos = None if tokenizer.eos_id is None else backend.id_to_token(tokenizer.eos_id)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, **extras)


def _byte_level_bpe(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """By ranks, any two neighbours merge if together they are a token, the lowest id first."""
    vocab = {printed(data): token for token in range(tokenizer.vocab_size) if (data := tokenizer.token_bytes(token))}
    splits = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    if tokenizer.eos_id is not None:
        vocab[END_OF_TEXT] = tokenizer.eos_id
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
