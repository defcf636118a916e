"""Sampling text from any model."""

from collections.abc import Iterator
from itertools import islice, takewhile

import torch
from torch import Tensor

from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.inference.decoder import Decoder, textless_ids
from lm_lightning.models import LanguageModel


def generate(
    model: LanguageModel,
    prompt: str = "",
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Iterator[str]:
    """Continue a prompt, piece by piece in whole characters, until the document separator or `max_new_tokens`.

    Temperature 0 is greedy. torch's global random state is left alone, so a sample does not disturb training.
    """
    require(temperature >= 0, f"temperature cannot be negative, and is {temperature}")
    require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")
    require_positive(max_new_tokens=max_new_tokens, top_k=top_k)
    tokenizer = model.tokenizer
    if tokenizer is None:
        raise UserError("this model has no tokenizer: set model.tokenizer, or train it on one of the corpora")
    ids = tokenizer.encode(prompt)
    if not ids:
        if tokenizer.eos_id is None:
            raise UserError(f"the tokenizer {tokenizer.name} has no separator to start from: give a prompt")
        ids = [tokenizer.eos_id]

    banned = torch.tensor(textless_ids(tokenizer, model.vocab_size), dtype=torch.long)
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)

    def tokens() -> Iterator[int]:
        decoder, new = Decoder(model), ids
        while True:
            logits = decoder.next_logits(new).index_fill(0, banned, -torch.inf)
            new = [sample(logits, temperature, top_k, top_p, generator)]
            yield new[0]

    return tokenizer.decode_stream(takewhile(lambda token: token != tokenizer.eos_id, islice(tokens(), max_new_tokens)))


def sample(logits: Tensor, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator) -> int:
    require(logits.max().isfinite(), "the model's logits are not finite: its training has diverged")
    if temperature == 0:
        return int(logits.argmax())
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    cumulative = ((logits - logits.max()).double() / temperature).softmax(0).cumsum(0)
    if top_p < 1:
        cumulative = cumulative[: int(torch.searchsorted(cumulative, top_p)) + 1]
    draw = torch.rand((), generator=generator, dtype=torch.float64) * cumulative[-1]
    choice = int(torch.searchsorted(cumulative, draw, right=True))
    return choice if ids is None else int(ids[choice])


def printable(text: str) -> str:
    """Generated text may hold control characters, which a terminal would obey."""
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else "\ufffd" for c in text)
