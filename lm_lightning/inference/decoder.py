"""Next-token logits for a growing sequence, from the model's cache."""

import logging
import math
import sys
import threading
from collections.abc import Generator
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lm_lightning.inference import replay
from lm_lightning.models import Cache, LanguageModel

log = logging.getLogger(__name__)

# Our sampler chooses each token, so these settings of a model's generation_config.json are turned off.
SEARCH_OFF = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | dict.fromkeys(
    ["temperature", "top_k", "top_p", "penalty_alpha", "prompt_lookup_num_tokens", "stop_strings", "max_time"]
)
_unreplayable: WeakSet[LanguageModel] = WeakSet()  # so that a model fails, and says so, only once


def context_window(model: LanguageModel) -> int | None:
    """The most tokens that the model reads at once while it decodes, or None if there is no limit."""
    return model.max_len if model.unlimited_context else min(model.max_len or model.seq_len, model.seq_len)


class BatchDecoder:
    """Computes next-token logits for rows of equal length. Rows that extend the last call's cost only the new tokens.

    Past the window, the oldest tokens are dropped a quarter of a window at a time. The cut depends only on the length,
    so a row gets the same logits in any batch and after any earlier call.

    Args:
        model: The model, in eval mode.
        window: The most tokens that it reads at once.
        steps: The expected number of calls. A static cache is sized by it.
    """

    def __init__(self, model: LanguageModel, window: int | None, steps: int = 256) -> None:
        self.model, self.window, self.steps = model, window, steps
        self.seen = torch.empty(0, 0)
        self.cache: Cache | None = None
        self.graph: replay.Replay | None = None  # on a GPU, it takes over the cache after the prompt
        self.running: Generator[Tensor, Tensor, None] | None = None  # replaces both, for a `transformers` model

    @torch.no_grad()
    def next_logits(self, ids: Tensor) -> Tensor:
        """Map (batch, time) ids, from the first token on, to (batch, vocab) logits."""
        if self.window and ids.shape[1] > self.window:
            stride = self.window // 4 + 1
            ids = ids[:, stride * math.ceil((ids.shape[1] - self.window) / stride) :]
        known = self.seen.shape[1]
        extends = known < ids.shape[1] and torch.equal(ids[:, :known], self.seen)
        self.seen = ids.clone()
        is_next_token = extends and ids.shape[1] == known + 1

        if network := self.model.transformers_model():
            if self.running and is_next_token:
                return self.running.send(ids[:, -1:])
            self.running = _transformers_logits(network, self.seen, self.steps)
            return next(self.running)

        if is_next_token and (logits := self._replayed(ids)) is not None:
            return logits
        self.graph = None
        if not (self.cache and extends):
            known, self.cache = 0, Cache() if self.model.uses_cache else None
        return self.model.logits(self.model.features(ids[:, known:], self.cache).hidden[:, -1:])[:, 0]

    def _replayed(self, ids: Tensor) -> Tensor | None:
        """The logits after the last token, from a CUDA graph. None if the plain way has to compute them."""
        length = ids.shape[1]
        steps = min(self.steps, (self.window or sys.maxsize) - length + 1)
        try:
            if self.cache and self.model not in _unreplayable and replay.is_worthwhile(self.model, steps):
                cache, self.cache = self.cache, None
                self.graph = replay.Replay(self.model, cache, ids[:, -1:], length - 1 + steps)
            if self.graph and length <= self.graph.length:
                return self.graph.next_logits(ids[:, -1:])
        except Exception as error:  # a user's model can fail to be recorded in any way
            _unreplayable.add(self.model)
            cause = str(error).partition("\n")[0]
            log.warning(f"Decoding runs without a CUDA graph: {cause:.200}")
        return None


def _transformers_logits(network: Any, ids: Tensor, steps: int) -> Generator[Tensor, Tensor, None]:
    """Run the family's own `generate` a step at a time: yield its logits, and be sent the (batch, 1) chosen ids.

    Only `generate` knows each family's cache and positions. It cannot pause, so it runs in a thread that waits inside
    a logits processor. The two threads take turns, and closing this generator ends the other one.
    """
    results: SimpleQueue[Tensor | Exception] = SimpleQueue()
    choices: SimpleQueue[Tensor | None] = SimpleQueue()
    device = ids.device.type
    autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
    inference = torch.is_inference_mode_enabled()
    options = SEARCH_OFF | {"max_length": None, "max_new_tokens": steps, "return_dict_in_generate": False}
    if len(ids) > 1:  # `generate` would replace the tokens of a row after its end token
        options["eos_token_id"] = None

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        results.put(logits)
        chosen = choices.get()
        if chosen is None:  # the generator was closed
            raise EOFError
        return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0)

    def run(ids: Tensor) -> None:
        try:
            with torch.inference_mode(inference), autocast:  # each thread has its own
                while True:
                    mask = torch.ones_like(ids)
                    ids = network.generate(
                        ids, attention_mask=mask, logits_processor=[choose], synced_gpus=False, **options
                    )
        except Exception as error:
            results.put(error)

    thread = threading.Thread(target=run, args=[ids], daemon=True)
    thread.start()
    try:
        while isinstance(result := results.get(), Tensor):
            choices.put((yield result))
        raise result
    finally:
        if not sys.is_finalizing():
            choices.put(None)
            thread.join()
