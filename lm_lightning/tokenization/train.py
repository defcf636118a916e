"""Learning a byte-level BPE vocabulary from text."""

import logging
import re
from collections.abc import Iterable, Iterator

from lm_lightning.errors import require
from lm_lightning.tokenization.base import Tokenizer, utf8
from lm_lightning.tokenization.huggingface import MAX_VOCAB_SIZE
from lm_lightning.tokenization.ranks import GPT2_PATTERN, RankTokenizer
from lm_lightning.tokenization.subword import BYTE_OF_CHAR, byte_level_table

log = logging.getLogger(__name__)

MAX_TOKEN_BYTES = 64
# The trainer's time is quadratic in the length of a word, so it sees short pieces, which end with a word if they can.
PIECE = re.compile(r".{1,1000}(?:\Z|(?<=\S)(?=\s))|.{1,1000}", re.DOTALL)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learn merges within GPT-2's words. The same texts give the same ids: the bytes, the merges, and last the EOS."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers, trainers

    require(
        256 < vocab_size <= MAX_VOCAB_SIZE,
        f"--data.tokenizer bpe:{vocab_size} is out of range: the size must be from 257 (the bytes and a separator) "
        f"to {MAX_VOCAB_SIZE}",
    )
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        initial_alphabet=list(BYTE_OF_CHAR),
        max_token_length=MAX_TOKEN_BYTES,
        show_progress=False,
    )
    backend.train_from_iterator(_pieces(texts), trainer)
    tokens = [*byte_level_table(backend.get_vocab()), b""]
    if len(tokens) < vocab_size:
        log.info(f"The text has only enough distinct words for {len(tokens):,} of the {vocab_size:,} tokens asked for")
    return RankTokenizer(f"bpe:{vocab_size}", GPT2_PATTERN, tokens, eos_id=len(tokens) - 1)


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        utf8(text)
        yield from (match[0] for match in PIECE.finditer(text))
