"""Next-token logits at the cost of the new tokens alone, also past the end of a model's window."""

import numpy as np
import torch
from torch import Tensor

from lm_lightning.models import Cache, LanguageModel
from lm_lightning.tokenization import Tokenizer


class BatchDecoder:
    """The next-token logits of rows of one length. Rows that extend those of the last call cost only their new tokens.

    Past the window, the oldest tokens are dropped a quarter of a window at a time. Where that happens depends on the
    length alone, so a row's logits are the same in any batch and after any earlier call.
    """

    def __init__(self, model: LanguageModel, window: int | None) -> None:
        self.model, self.window = model, window
        self.seen = torch.empty(0, 0)
        self.cache: Cache | None = None

    @torch.no_grad()
    def next_logits(self, ids: Tensor) -> Tensor:
        """(batch, time) ids, from the first token on, to (batch, vocab) logits."""
        if self.window and (excess := ids.shape[1] - self.window) > 0:
            ids = ids[:, excess + -excess % (self.window // 4 + 1) :]
        known = self.seen.shape[1]
        if not (self.cache and known < ids.shape[1] and torch.equal(ids[:, :known], self.seen)):
            known, self.cache = 0, Cache() if self.model.uses_cache else None
        self.seen = ids.clone()
        return self.model.logits(self.model.features(ids[:, known:], self.cache).hidden[:, -1:])[:, 0]


class Decoder:
    """One sequence, fed a piece at a time."""

    def __init__(self, model: LanguageModel) -> None:
        self.window = model.max_len if model.unlimited_context else min(model.max_len or model.seq_len, model.seq_len)
        self.rows = BatchDecoder(model, self.window)
        self.ids = torch.empty(1, 0, dtype=torch.long, device=model.device)

    def next_logits(self, new: list[int]) -> Tensor:
        """The float32 logits, on the CPU, of the token after `new`."""
        self.ids = torch.cat([self.ids, self.ids.new_tensor([new])], 1)
        return self.rows.next_logits(self.ids)[0].float().cpu()


def textless_ids(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """What a model must not generate: padding, special and unassigned ids, other than the separator."""
    empty = np.flatnonzero(tokenizer.byte_lengths == 0).tolist()
    return [token for token in empty if token != tokenizer.eos_id] + list(range(tokenizer.vocab_size, vocab_size))
