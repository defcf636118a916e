"""Find the layer in which a diverged run goes wrong, by repeating its last step."""

from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lm_lightning.batch import Batch, as_batch
from lm_lightning.models import LanguageModel
from lm_lightning.optim.gradients import local, whole
from lm_lightning.training.replay import in_eval_mode, outside_a_step, watching

HUGE_GROWTH = 100  # a layer that multiplies the activations' RMS by this much has gone wrong, whatever follows it
SCORED_POSITIONS = 64  # the logits of a whole batch may not fit in memory


def find_culprit(model: LanguageModel, batches: list[Any], *, has_blown_up: bool) -> str:
    """A sentence that names the first layer that goes wrong, or "" if none does. Call it on all ranks."""
    try:
        batches = [as_batch(batch) for batch in batches]
        model.zero_grad()
        findings = [_bad_weight(model)]
        for batch in batches:
            findings += _not_finite(model, batch)
        if has_blown_up and batches:
            findings.append(_growth(model, batches[0]))
    except Exception as error:  # such as running out of memory, which must not hide that the run has diverged
        findings = [f"The layer could not be found, as repeating the step raised {type(error).__name__}."]
    by_rank: list[Any] = [findings] * model.trainer.world_size
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, findings)
    in_order = chain.from_iterable(zip(*by_rank, strict=False))  # so any rank's bad output precedes a bad gradient
    return next(filter(None, in_order), "")


def _bad_weight(model: LanguageModel) -> str:
    bad = (name for name, weight in model.named_parameters() if not local(weight).isfinite().all())
    return next((f"The first weight that is not finite is {name}." for name in bad), "")


def _not_finite(model: LanguageModel, batch: Batch) -> list[str]:
    """What the forward pass shows, and what the backward pass does."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    layers = {name: module for name, module in model.named_modules() if name}
    outputs: list[str] = []
    with torch.enable_grad(), outside_a_step(model):
        with watching(layers, partial(_note_if_bad, outputs)):
            loss = model.training_loss(batch).total
        gradients = _bad_gradients(model, loss, trained)

    forward = backward = ""
    if not loss.isfinite():
        forward = f"The first output that is not finite is that of {outputs[0] if outputs else 'the loss function'}."
    if gradients:
        backward = f"The first gradient that is not finite in the backward pass is that of {gradients[0]}."
    return [forward, backward]


def _bad_gradients(model: LanguageModel, loss: Tensor, weights: dict[str, nn.Parameter]) -> list[str]:
    """The weights whose gradient is not finite, in the order of the backward pass."""
    names: list[str] = []
    if model.is_sharded:  # FSDP fires no hook on a sharded weight, so go from the last weight to the first
        loss.backward()
        for name, weight in reversed(weights.items()):
            if weight.grad is not None:
                _note_if_bad(names, name, whole(weight.grad))
        return names
    with ExitStack() as hooks:
        for name, weight in weights.items():
            hooks.enter_context(weight.register_hook(partial(_note_if_bad, names, name)))
        torch.autograd.grad(loss, list(weights.values()), allow_unused=True)  # unlike `backward`, DDP ignores this
    return names


def _note_if_bad(names: list[str], name: str, tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        names.append(name)


def _growth(model: LanguageModel, batch: Batch) -> str:
    """Name the first layer that multiplies the size of the activations hugely, or else the one that does so most."""
    sizes: dict[str, float] = {}

    def measure(name: str, output: Tensor) -> None:
        sizes.setdefault(name, float(output.cpu().double().square().mean().sqrt()))

    blocks = set(model.blocks)
    embeddings = {module for module in model.modules() if isinstance(module, nn.Embedding)}
    embeddings -= {module for block in blocks for module in block.modules()}
    layers = {name: module for name, module in model.named_modules() if module in blocks or module in embeddings}
    with in_eval_mode(model), outside_a_step(model):
        with watching(layers, measure):
            hidden = LanguageModel.states(model, batch)
        measure("the last hidden state", hidden)
        measure("the logits", model.logits(hidden[:1, :SCORED_POSITIONS]))

    # A healthy layer may well raise a small input to an RMS of 1, so growth counts from there.
    growth = {name: sizes[name] / max(1, before) for name, before in zip(sizes, [1, *sizes.values()], strict=False)}
    name = max(growth, key=lambda name: min(growth[name], HUGE_GROWTH))
    return f"The activations blow up at {name}, to an RMS of {sizes[name]:.3g}."
