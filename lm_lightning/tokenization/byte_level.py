"""The notation of byte-level BPE files, which write each byte as one printable character."""

from typing import Any

import tokenizers
from tokenizers import Regex, pre_tokenizers

from lm_lightning.tokenization.base import END_OF_TEXT, Tokenizer

# Visible Latin-1 bytes stand for themselves. The others take the characters from U+0100 on, in order.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
CHAR_OF_BYTE = {byte: char for char, byte in BYTE_OF_CHAR.items()}


def printed(data: bytes) -> str:
    """Write a token's bytes in this notation."""
    return "".join(map(CHAR_OF_BYTE.__getitem__, data))


def byte_level_table(vocab: dict[str, int]) -> list[bytes]:
    """The bytes of each token, in order of id. The ids must have no gaps."""
    return [bytes(map(BYTE_OF_CHAR.__getitem__, token)) for token in sorted(vocab, key=vocab.__getitem__)]


def pre_tokenizer(pattern: str | None) -> Any:
    """Split text into words and write them in this notation. With no pattern, use the library's, which is GPT-2's."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    if pattern is None:
        return to_bytes
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def transformers_bpe(tokenizer: Tokenizer, pattern: str | None) -> Any:
    """Build a `transformers` tokenizer that merges as tiktoken does: any two neighbours that form a token."""
    from transformers import PreTrainedTokenizerFast

    vocab = {printed(data): token for token in range(tokenizer.vocab_size) if (data := tokenizer.token_bytes(token))}
    halves = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    if tokenizer.eos_id is not None:
        vocab[END_OF_TEXT] = tokenizer.eos_id
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizer(pattern), tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT if END_OF_TEXT in vocab else None)
