"""Wraps any `LanguageModel` as a model of lm-evaluation-harness."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.inference.decoder import BatchDecoder, context_window
from lm_lightning.inference.generation import sample
from lm_lightning.inference.tokens import banned_ids, prompt_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.ops.loss import chunk_rows

log = logging.getLogger(__name__)

Pair = tuple[list[int], list[int]]
"""The ids of a context and of its continuation."""
LENGTH_SPREAD = 32
"""How much the prompts of a batch may differ in length. Past the shortest, they are read one token at a time."""
GENERATION_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


class HarnessLM(TemplateLM):
    """The `model` argument of `lm_eval.simple_evaluate`.

    Args:
        model: A model with its tokenizer, on the device to use.
        batch_size: Sequences in one forward pass.
        max_length: The most tokens that the model reads at once. The default is its context or training window.
    """

    def __init__(self, model: LanguageModel, batch_size: int = 8, max_length: int | None = None) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, max_length=max_length)
        self.model, self.batch_size, self._device = model.eval(), batch_size, model.device
        self._tokenizer = tokenizer_of(model)  # the harness expects `tokenizer` to be a transformers object
        self._start = start_id(model)
        self.max_length = max_length or context_window(model) or model.seq_len
        require(
            self.max_length <= (model.max_len or self.max_length),
            f"--max_length {max_length} is more than this model's {model.max_len} positions",
        )

    @property
    def eot_token_id(self) -> int:
        return self._start if self._tokenizer.eos_id is None else self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return prompt_ids(self.model, string, add_bos=add_special_tokens is not False)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """Split the ids of the whole text into context and continuation. Together they always spell the request."""
        text, context = context + continuation, context.rstrip()
        before, whole = self.tok_encode(context), self.tok_encode(text)
        shared = next((i for i, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(before))
        if shared < len(before):  # a token spans the boundary
            after = self.tok_encode(text[len(context) :], add_special_tokens=False)
            if self._tokenizer.decode(before + after) == self._tokenizer.decode(whole):
                return before, after
            # SentencePiece would put a space before the continuation, so the spanning token is scored instead.
        return whole[:shared] or [self._start], whole[shared:]

    def _loglikelihood_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        self._report_cut(sum(len(context) + len(continuation) > self.max_length + 1 for context, continuation in pairs))
        return self._score(pairs)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        pairs = [([self._start], self.tok_encode(request.args[0])) for request in requests]
        return [total for total, _ in self._score(pairs)]

    @torch.no_grad()
    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would produce it."""
        # Maps a row of inputs to the requests that it scores. One-token choices of a question share a row.
        requests_of: dict[tuple[int, ...], list[tuple[int, list[int]]]] = defaultdict(list)
        for index, (context, continuation) in enumerate(pairs):
            for start in range(0, len(continuation), self.max_length):
                targets = continuation[start : start + self.max_length]
                window = (context + continuation[max(start - self.max_length, 0) : start] + targets)[:-1]
                requests_of[tuple(window[-self.max_length :])].append((index, targets))

        totals, misses = torch.zeros(2, len(pairs), dtype=torch.float64)
        rows = sorted(requests_of, key=len, reverse=True)  # so that running out of memory happens at once
        for first in tqdm(range(0, len(rows), self.batch_size), "Scoring", unit="batch", disable=None, leave=False):
            batch = rows[first : first + self.batch_size]
            # A causal model needs no mask for padding on the right.
            inputs = pad_sequence([torch.tensor(row) for row in batch], batch_first=True)
            hidden = self.model.features(inputs.to(self._device)).hidden
            scored = [
                (index, row, position, target)
                for row, ids in enumerate(batch)
                for index, targets in requests_of[ids]
                for position, target in enumerate(targets, len(ids) - len(targets))
            ]
            for chunk in torch.tensor(scored).split(chunk_rows(self.model.vocab_size, self._device)):
                row_of, position_of, target_of = chunk[:, 1:].T.to(self._device)
                log_p = self.model.logits(hidden[row_of, position_of][None])[0].float().log_softmax(1)
                totals.index_add_(0, chunk[:, 0], log_p.gather(1, target_of[:, None])[:, 0].cpu().double())
                misses.index_add_(0, chunk[:, 0], (log_p.argmax(1) != target_of).cpu().double())
        require(not totals.isnan().any(), "the model's logits are not finite: its training has diverged")
        return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        options: list[Any] = [normalize_gen_kwargs(request.args[1]) for request in requests]
        if unknown := {name for option in options for name in option} - GENERATION_OPTIONS:
            raise UserError(f"generation_kwargs {sorted(unknown)} are not supported, only {sorted(GENERATION_OPTIONS)}")
        whole = [self.tok_encode(request.args[0]) or [self._start] for request in requests]
        # Leave room for the answer, but at most half of the window. A longer answer slides the window.
        prompts = [
            ids[-max(self.max_length - option["max_gen_toks"], self.max_length // 2, 1) :]
            for ids, option in zip(whole, options, strict=True)
        ]
        self._report_cut(sum(len(prompt) < len(ids) for prompt, ids in zip(prompts, whole, strict=True)))
        answers: dict[int, str] = {}
        for batch in tqdm(list(self._batches(prompts)), "Generating", unit="batch", disable=None, leave=False):
            texts = self._generate([prompts[index] for index in batch], [options[index] for index in batch])
            answers.update(zip(batch, texts, strict=True))
        return [answers[index] for index in range(len(requests))]

    def _batches(self, prompts: list[list[int]]) -> Iterator[list[int]]:
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while waiting:
            shortest = len(prompts[waiting[0]]) - LENGTH_SPREAD
            batch = [index for index in waiting[: self.batch_size] if len(prompts[index]) >= shortest]
            del waiting[: len(batch)]
            yield batch

    def _generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> list[str]:
        """Decode a batch with no padding. A row whose prompt is longer takes its next token from the prompt."""
        shortest = min(map(len, prompts))
        ends = [len(prompt) + option["max_gen_toks"] for prompt, option in zip(prompts, options, strict=True)]
        decoder = BatchDecoder(self.model, self.max_length, steps=max(1, max(ends) - shortest))
        stops, banned = stop_ids(self.model), torch.tensor(banned_ids(self.model), dtype=torch.long)
        ids = torch.tensor([prompt[:shortest] for prompt in prompts])
        answers: list[list[int]] = [[] for _ in prompts]
        running = set(range(len(prompts)))
        while running:
            logits = decoder.next_logits(ids.to(self._device)).float().cpu().index_fill(1, banned, -torch.inf)
            position = ids.shape[1]
            column = [prompt[position] if position < len(prompt) else self._start for prompt in prompts]
            for row in [row for row in sorted(running) if position >= len(prompts[row])]:
                option = options[row]
                temperature = float(option.get("temperature", 1)) if option["do_sample"] else 0
                top_k, top_p = max(option.get("top_k") or 0, 0), option.get("top_p", 1)
                column[row] = token = sample(logits[row], temperature, top_k, top_p, torch.default_generator)
                if token not in stops:
                    answers[row].append(token)
                text = self._tokenizer.decode(answers[row])
                said_stop = any(stop and stop in text for stop in option["until"])
                if token in stops or said_stop or position + 1 >= ends[row]:
                    running.remove(row)
            ids = torch.cat([ids, torch.tensor(column)[:, None]], 1)
        return [
            postprocess_generated_text(self._tokenizer.decode(answer), list(filter(None, option["until"])), None)
            for answer, option in zip(answers, options, strict=True)
        ]

    def _report_cut(self, count: int) -> None:
        if count:
            log.warning(
                f"{count:,} prompts lose their start, to fit a window of {self.max_length} tokens (--max_length)"
            )
