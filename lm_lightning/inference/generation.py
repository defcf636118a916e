"""Sample text from any model. `draw_tokens` is the one decoding loop, for a stream and for a batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lm_lightning.errors import require, require_positive
from lm_lightning.inference.decoder import BatchDecoder, context_window
from lm_lightning.inference.tokens import banned_ids, prompt_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import LanguageModel


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy."""

    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        temperature, seed = self.temperature, self.seed
        require(0 <= temperature < math.inf, f"temperature must be a finite number, 0 or more, not {temperature}")
        require(seed is None or -(2**63) <= seed < 2**64, f"seed must fit in 64 bits, and {seed} does not")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}")
        require_positive(max_new_tokens=self.max_new_tokens, top_k=self.top_k)

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        """Draw one token from (vocab,) logits."""
        require(logits.max().isfinite(), "the model's logits are not finite: its training has diverged")
        if self.temperature == 0:
            return int(logits.argmax())
        ids = None
        if self.top_k or self.top_p < 1:
            logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        cumulative = ((logits - logits.max()).double() / self.temperature).softmax(0).cumsum(0)
        if self.top_p < 1:
            cumulative = cumulative[: int(torch.searchsorted(cumulative, self.top_p)) + 1]
        draw = torch.rand((), generator=generator, dtype=torch.float64) * cumulative[-1]
        choice = int(torch.searchsorted(cumulative, draw, right=True))
        return choice if ids is None else int(ids[choice])


@dataclass
class Completion:
    """A prompt, and the tokens that decoding adds to it."""

    prompt: list[int]
    sampling: Sampling
    number: int = 0  # among the samples of one prompt; it is added to the seed
    until: Sequence[str] = ()  # decoding also stops when the new text holds one of these strings

    def __post_init__(self) -> None:
        self.tokens: list[int] = []  # without the end token
        self.has_stopped = False  # at an end token or a string of `until`, and not at `max_new_tokens`

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.tokens) == self.sampling.max_new_tokens

    def generator(self) -> torch.Generator:
        generator = torch.Generator()
        if self.sampling.seed is None:
            generator.seed()
        else:
            generator.manual_seed((self.sampling.seed + self.number) % 2**64)
        return generator

    def token_at(self, position: int) -> int:
        """The token to feed the model. A finished row stays in its batch, and repeats its last token."""
        if position < len(self.prompt):
            return self.prompt[position]
        return (self.tokens or self.prompt)[-1]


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
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    ids = prompt_ids(model, prompt) or [start_id(model)]
    return tokenizer_of(model).decode_stream(draw_tokens(model, [Completion(ids, sampling)]), after=ids)


def complete(
    model: LanguageModel, rows: Sequence[Completion], batch_size: int, window: int | None = None, *, quiet: bool = False
) -> None:
    """Decode all the rows, in batches of prompts with similar lengths. Each gets the tokens that it would get alone."""
    waiting = sorted(rows, key=lambda row: -len(row.prompt))  # longest first, so that a lack of memory shows at once
    with tqdm(desc="Generating", total=len(rows), leave=False, disable=quiet or None) as progress:
        while waiting:
            # Each token by which the prompts of a batch differ costs one step.
            shortest = len(waiting[0].prompt) - waiting[0].sampling.max_new_tokens // 2
            batch = [row for row in waiting[:batch_size] if len(row.prompt) >= shortest]
            del waiting[: len(batch)]
            list(draw_tokens(model, batch, window))
            progress.update(len(batch))


def draw_tokens(model: LanguageModel, rows: Sequence[Completion], window: int | None = None) -> Iterator[int]:
    """Decode the rows as one batch, and yield each new token. The default window is the model's own.

    Rows are never padded, so this suits any model. The batch starts with as many tokens as the shortest prompt has.
    A row with a longer prompt is fed the rest of it, one token a step, before it draws any.
    """
    tokenizer, stops = tokenizer_of(model), stop_ids(model)
    banned = torch.tensor(banned_ids(model), dtype=torch.long)
    generators = [row.generator() for row in rows]
    start = min(len(row.prompt) for row in rows)
    end = max(len(row.prompt) + row.sampling.max_new_tokens for row in rows)
    decoder = BatchDecoder(model, window or context_window(model), steps=end - start)
    ids = torch.tensor([row.prompt[:start] for row in rows], device=model.device)
    while not all(row.is_done for row in rows):
        position = ids.shape[1]
        logits = decoder.next_logits(ids).float().cpu().index_fill(1, banned, -torch.inf)
        for row, own_logits, generator in zip(rows, logits, generators, strict=True):
            if row.is_done or position < len(row.prompt):
                continue
            token = row.sampling.draw(own_logits, generator)
            if token in stops:
                row.has_stopped = True
                continue
            row.tokens.append(token)
            if row.until:
                text = tokenizer.decode(row.tokens)
                row.has_stopped = any(string in text for string in row.until)
            yield token
        ids = torch.cat([ids, ids.new_tensor([[row.token_at(position)] for row in rows])], 1)
