"""Sample text from any model: one text as a stream, or many in batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lm_lightning.errors import require, require_positive
from lm_lightning.inference.decoder import BatchDecoder, Decoder, context_window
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

    def generator(self, offset: int = 0) -> torch.Generator:
        generator = torch.Generator()
        generator.seed() if self.seed is None else generator.manual_seed((self.seed + offset) % 2**64)
        return generator

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        return sample(logits, self.temperature, self.top_k, self.top_p, generator)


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
    return tokenizer_of(model).decode_stream(stream_tokens(model, ids, sampling), after=ids)


def stream_tokens(model: LanguageModel, ids: list[int], sampling: Sampling) -> Iterator[int]:
    """Yield the tokens that follow `ids`, without the end token."""
    stops, banned = stop_ids(model), torch.tensor(banned_ids(model), dtype=torch.long)
    decoder, generator = Decoder(model, sampling.max_new_tokens), sampling.generator()
    for _ in range(sampling.max_new_tokens):
        token = sampling.draw(decoder.next_logits(ids).index_fill(0, banned, -torch.inf), generator)
        if token in stops:
            return
        yield token
        ids = [token]


def batch_tokens(
    model: LanguageModel, prompts: Sequence[list[int]], sampling: Sampling, batch_size: int, samples: int = 1
) -> Iterator[tuple[int, int, list[int]]]:
    """Yield (prompt's index, sample's number, tokens), shortest prompts first. Sample n has the seed `seed + n`.

    Rows are never padded, so this suits any model, and gives the tokens of `stream_tokens`. A batch starts from as
    much of each prompt as its shortest has, and the longer rows are fed the rest of theirs a token at a time.
    """
    stops, banned = stop_ids(model), torch.tensor(banned_ids(model), dtype=torch.long)
    jobs = sorted((len(prompt), index, number) for index, prompt in enumerate(prompts) for number in range(samples))
    while jobs:
        shortest = jobs[0][0]
        batch = [job for job in jobs[:batch_size] if job[0] - shortest <= sampling.max_new_tokens // 2]
        del jobs[: len(batch)]
        rows = [list(prompts[index]) for _, index, _ in batch]
        running = {row: sampling.generator(number) for row, (_, _, number) in enumerate(batch)}
        decoder = BatchDecoder(model, context_window(model), batch[-1][0] - shortest + sampling.max_new_tokens)
        ids = torch.tensor([row[:shortest] for row in rows], device=model.device)
        while running:
            logits, at = decoder.next_logits(ids).float().cpu().index_fill(1, banned, -torch.inf), ids.shape[1]
            for row in [row for row in running if len(rows[row]) == at]:
                token = sampling.draw(logits[row], running[row])
                if token not in stops:
                    rows[row].append(token)
                length, index, number = batch[row]
                if token in stops or len(rows[row]) - length == sampling.max_new_tokens:
                    del running[row]
                    yield index, number, rows[row][length:]
            ids = torch.cat([ids, ids.new_tensor([[row[min(at, len(row) - 1)]] for row in rows])], 1)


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
