"""Wraps any `LanguageModel` as a model of lm-evaluation-harness."""

import logging
from collections import defaultdict
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from lm_lightning.errors import require, require_positive
from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.generation import Completion, Sampling, complete
from lm_lightning.inference.tokens import prompt_ids, start_id, tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.ops.loss import chunk_rows

log = logging.getLogger(__name__)

Pair = tuple[list[int], list[int]]
"""The ids of a context and of its continuation."""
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
        # A long continuation takes several rows of inputs, and the one-token choices of a question share one row.
        # So each row is mapped to the requests that it scores, with their targets.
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
        rows, cut = [], 0
        for request in requests:
            options: Any = normalize_gen_kwargs(request.args[1])
            sampling = _sampling(options)
            ids = self.tok_encode(request.args[0]) or [self._start]
            # Leave room for the answer, but at most half of the window. A longer answer slides the window.
            kept = max(self.max_length - sampling.max_new_tokens, self.max_length // 2, 1)
            cut += len(ids) > kept
            rows.append(Completion(ids[-kept:], sampling, until=list(filter(None, options["until"]))))
        self._report_cut(cut)
        complete(self.model, rows, self.batch_size, self.max_length)
        return [postprocess_generated_text(self._tokenizer.decode(row.tokens), list(row.until), None) for row in rows]

    def _report_cut(self, count: int) -> None:
        if count:
            log.warning(
                f"{count:,} prompts lose their start, to fit a window of {self.max_length} tokens (--max_length)"
            )


def _sampling(options: dict[str, Any]) -> Sampling:
    """Translate a task's `generation_kwargs`."""
    unknown = sorted(options.keys() - GENERATION_OPTIONS)
    require(not unknown, f"generation_kwargs {unknown} are not supported, only {sorted(GENERATION_OPTIONS)}")
    if not options["do_sample"]:
        return Sampling(options["max_gen_toks"], temperature=0)
    top_k = max(options.get("top_k") or 0, 0) or None  # tasks turn it off with 0 or -1
    seed = int(torch.randint(2**62, ()))  # from the global generator, which the harness seeds
    return Sampling(options["max_gen_toks"], float(options.get("temperature", 1)), top_k, options.get("top_p", 1), seed)
