"""Sample text from any model."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lm_lightning.errors import require, require_positive
from lm_lightning.inference.decoder import Decoder
from lm_lightning.inference.tokens import banned_ids, prompt_ids, start_id, stop_ids, tokenizer_of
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
    """Continue a prompt until an end token or `max_new_tokens`. The text is yielded in pieces of whole characters.

    Temperature 0 is greedy. Sampling does not use torch's global random state, so it does not affect training.
    """
    require(0 <= temperature < math.inf, f"temperature must be a finite number, 0 or more, not {temperature}")
    require(seed is None or -(2**63) <= seed < 2**64, f"seed must fit in 64 bits, and {seed} does not")
    require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")
    require_positive(max_new_tokens=max_new_tokens, top_k=top_k)
    ids = prompt_ids(model, prompt) or [start_id(model)]
    stops, banned = stop_ids(model), torch.tensor(banned_ids(model), dtype=torch.long)
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)

    def tokens() -> Iterator[int]:
        decoder, new = Decoder(model, max_new_tokens), ids
        for _ in range(max_new_tokens):
            logits = decoder.next_logits(new).index_fill(0, banned, -torch.inf)
            token = sample(logits, temperature, top_k, top_p, generator)
            if token in stops:
                return
            yield token
            new = [token]

    return tokenizer_of(model).decode_stream(tokens(), after=ids)


def sample(logits: Tensor, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator) -> int:
    """Draw one token from (vocab,) logits."""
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
