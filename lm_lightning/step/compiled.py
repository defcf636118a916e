"""Functions that run through `torch.compile` for as long as that is safe.

The first steps run both ways and are compared. If they differ, or if the compiler fails, one line says why and the
plain function takes over. The comparison changes nothing, so a resumed run equals an unbroken one.

torch runs a function once to warm it up, and records its CUDA graphs in the second call. It records them again if the
memory of their inputs and outputs is used differently, so any later call can fail too.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch._dynamo import exc as dynamo_errors
from torch._functorch import config as autograd_config
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from lm_lightning.batch import Batch
from lm_lightning.errors import UserError, is_out_of_memory

log = logging.getLogger(__name__)

CHECKED_STEPS = 3  # layers that start at zero hide most gradients in step 1
COMPILER_ERRORS = (dynamo_errors.TorchDynamoException, dynamo_errors.FailOnRecompileLimitHit)
GRAPH_BREAKS = (dynamo_errors.Unsupported, dynamo_errors.UserError, dynamo_errors.UncapturedHigherOrderOpError)


class Mismatch(Exception):
    """A compiled function and its plain form gave different results."""


class Compiled:
    """A compiled function without gradients, called once a step. It may change its tensor arguments in place.

    Attributes:
        fast: The compiled function, or None once it has been given up.
        seconds: The time spent on compiling and checking.
    """

    def __init__(self, function: Callable[..., Any], label: str, tolerance: float, **options: bool) -> None:
        self.plain, self.label, self.tolerance, self.options = function, label, tolerance, options
        self.fast: Callable[..., Any] | None = self._compile(fullgraph=True)
        self.seconds = 0.0
        self._checks = 0

    def __call__(self, *args: Any) -> Any:
        if self.fast and self._checks >= CHECKED_STEPS:
            with self._or_give_up(COMPILER_ERRORS):  # a change in the model can make torch compile it again
                return self.fast(*args)
        if not self.fast:
            return self.plain(*args)
        self._checks += 1
        with self.timed():
            copies = tree_map_only(Tensor, torch.clone, args)
            expected = self.plain(*copies)
            changes = _distances(_tensors(args), _tensors(copies))
            with self._or_give_up():
                result = self.fast(*args)
                self._compare("result", _tensors(result), _tensors(expected))
                self._compare("update", _tensors(args), _tensors(copies), changes)
                return result
            for argument, copy in zip(_tensors(args), _tensors(copies), strict=True):
                argument.copy_(copy)
            return expected

    @contextmanager
    def timed(self) -> Iterator[None]:
        _synchronize()
        start = time.perf_counter()
        yield
        _synchronize()
        self.seconds += time.perf_counter() - start

    def _compile(self, fullgraph: bool) -> Callable[..., Any]:
        # With `fallback_random`, dropout draws the same masks as it does uncompiled.
        options: dict[str, Any] = self.options | {"fallback_random": True}
        return torch.compile(self.plain, fullgraph=fullgraph, dynamic=False, options=options)

    @contextmanager
    def _or_give_up(self, errors: Any = Exception) -> Iterator[None]:
        try:
            yield
        except errors as error:
            if is_out_of_memory(error) or isinstance(error, UserError):
                raise
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        self.fast = None
        log.warning(f"{self.label} runs uncompiled: {_reason(error)}")

    def _compare(self, name: str, found: Sequence[Tensor], wanted: Sequence[Tensor], scales: Any = None) -> None:
        """Require each tensor's error to be within `tolerance` of its scale, which is by default its norm."""
        norms = [float(tensor.float().norm()) for tensor in wanted]
        for index, (error, scale) in enumerate(zip(_distances(found, wanted), scales or norms, strict=True)):
            rounding = norms[index] * max(1e-4, torch.finfo(wanted[index].dtype).eps)
            allowed = self.tolerance * scale + rounding
            if math.isfinite(allowed) and not error <= allowed:  # a step that is not finite is skipped anyway
                raise Mismatch(f"its compiled {name} is off by {error:.2g}, where the plain one has size {scale:.2g}")


class _Pass:
    """A compiled forward pass, with all that is needed to repeat it and its backward pass the plain way."""

    def __init__(self, model: LightningModule, args: tuple[Any, ...]) -> None:
        self.model, self.args = model, args
        self.generator = torch.cuda if model.device.type == "cuda" else torch
        self.random_state = self.generator.get_rng_state()
        self.loss_gradient: Tensor | None = None

    def keep_gradient(self, gradient: Tensor) -> None:
        self.loss_gradient = gradient

    def rewind_random_state(self) -> None:
        self.generator.set_rng_state(self.random_state)


class CompiledLoss(Compiled):
    """A compiled `function(model, batch, ...)`, whose first result is a loss to differentiate."""

    LOSS_SCALE = 2.0**10  # keeps float16 gradients from underflowing during the comparison

    def __init__(
        self,
        function: Callable[..., Any],
        blocks: list[nn.Module],
        *,
        allow_breaks: bool,
        sharded: bool,
        **options: bool,
    ) -> None:
        super().__init__(function, "The training step", 0.25, **options)
        self.blocks, self.allow_breaks, self.sharded = blocks, allow_breaks, sharded
        self.has_graphs = options["triton.cudagraphs"]
        self._pending: _Pass | None = None
        if sharded:  # FSDP's hooks break the graph, and they only work with `backward`, so there is no comparison
            self.fast = self._compile(fullgraph=False)
        self._checked_steps: set[int] = set()
        self._shape: torch.Size | None = None
        self._has_seen_other_shape = False

    def __call__(self, model: LightningModule, batch: Batch, *args: Any) -> Any:
        self._shape = self._shape or batch["inputs"].shape
        if self.fast and batch["inputs"].shape != self._shape:  # each shape would take as long to compile as the first
            if not self._has_seen_other_shape:
                log.warning(f"Only batches of shape {tuple(self._shape)} are compiled. Others run uncompiled.")
            self._has_seen_other_shape = True
            return self.plain(model, batch, *args)

        # By default the compiler assumes that the backward pass runs under autocast too, which would round its
        # float32 parts to 16 bits.
        with autograd_config.patch(backward_pass_autocast="off"):
            is_due = len(self._checked_steps) < CHECKED_STEPS and model.global_step not in self._checked_steps
            if self.fast and is_due and not self.sharded:
                self._checked_steps.add(model.global_step)
                with self.timed():
                    self._check(model, batch, *args)
            if self.fast:
                current = _Pass(model, (batch, *args))
                with self._or_give_up(RuntimeError if self.has_graphs else COMPILER_ERRORS):
                    loss, *others = self._forward(model, batch, *args)
                    if self.has_graphs and loss.requires_grad:
                        self._pending = current
                        loss.register_hook(current.keep_gradient)
                    return loss, *others
                current.rewind_random_state()
        return self.plain(model, batch, *args)

    @contextmanager
    def guarding_backward(self) -> Iterator[None]:
        """Surround a backward pass that starts with no gradients. If a CUDA graph fails, repeat the micro-batch."""
        pending, self._pending = self._pending, None
        try:
            yield
        except RuntimeError as error:
            if pending is None or pending.loss_gradient is None or is_out_of_memory(error):
                raise
            model = pending.model
            # The failed pass has used up the terms that a user's step added, and DDP may have sent some gradients.
            if model.trainer.world_size > 1 or not model.training_step.__module__.startswith("lm_lightning."):
                raise UserError(
                    f"The compiled backward pass failed ({_reason(error)}), and this step cannot be repeated. "
                    "To resume without CUDA graphs, add --model.compile true"
                ) from error
            self._give_up(error)
            model.zero_grad()
            with _restoring_buffers(model):
                pending.rewind_random_state()
                with model.trainer.precision_plugin.train_step_context():
                    loss = self.plain(model, *pending.args)[0]
                loss.backward(pending.loss_gradient)

    def _forward(self, model: LightningModule, *args: Any) -> tuple[Any, ...]:
        """Run the compiled function, for training and for the comparison alike.

        torch replays a backward graph only if the same outputs of the forward graph have been freed, and otherwise
        records another. The loss is copied, so that the graph's own is freed whether or not the caller holds it.
        """
        assert self.fast is not None
        torch.compiler.cudagraph_mark_step_begin()
        loss, *others = self.fast(model, *args)
        return loss.clone(), *others

    def _check(self, model: LightningModule, *args: Any) -> None:
        with _recomputing(self.blocks):  # so that the plain pass fits beside the memory that CUDA graphs hold
            loss, gradients = self._loss_and_gradients(self.plain, model, *args)
        with self._or_give_up():
            try:
                found_loss, found = self._loss_and_gradients(self._forward, model, *args)
            except GRAPH_BREAKS as error:
                is_deliberate = "torch.compiler.disable" in str(error).partition("\n")[0]  # as fla's kernels are
                if not (self.allow_breaks or is_deliberate):
                    raise
                log.info(f"{self.label} is compiled in pieces: {_reason(error)}")
                self.fast = self._compile(fullgraph=False)
                found_loss, found = self._loss_and_gradients(self._forward, model, *args)
            if self.has_graphs and len(self._checked_steps) == 1:  # that call only warmed up, and this one records
                found_loss, found = self._loss_and_gradients(self._forward, model, *args)
            self._compare("loss", [found_loss], [loss], [0.04 * abs(float(loss))])
            # 16-bit rounding swamps a gradient that is tiny beside the others, so each scale has a floor.
            floor = 0.02 * float(torch.nn.utils.get_total_norm(gradients))
            self._compare("gradient", found, gradients, [float(each.float().norm()) + floor for each in gradients])

    def _loss_and_gradients(self, function: Any, model: LightningModule, *args: Any) -> tuple[Tensor, list[Tensor]]:
        """Run both passes, and leave the gradients, the buffers and the random state as they were."""
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with _restoring_buffers(model):
            loss = function(model, *args)[0]
            with torch.autocast(model.device.type, enabled=False):
                gradients = torch.autograd.grad(loss * self.LOSS_SCALE, parameters, materialize_grads=True)
        return loss.detach(), [gradient.to_dense() for gradient in gradients]


@contextmanager
def _restoring_buffers(model: LightningModule) -> Iterator[None]:
    """Restore the model's buffers and the random state afterwards."""
    device, buffers = model.device, {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=_rng_type(device)):
            yield
    finally:
        for name, before in buffers.items():
            buffer = model.get_buffer(name)
            if buffer.shape == before.shape:
                buffer.detach().copy_(before)


@contextmanager
def _recomputing(blocks: list[nn.Module]) -> Iterator[None]:
    """Turn activation checkpointing on for a while."""
    own_forwards = {block: vars(block).get("forward") for block in blocks}
    for block in own_forwards:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, forward in own_forwards.items():
            del block.forward
            if forward:
                block.forward = forward


def _reason(error: BaseException) -> str:
    """The first line of an error, and the place in the model's code that the compiler names."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    places = [line for line in lines if line.startswith('File "')]
    return lines[0][:200] + (f" ({places[-1]})" if places else "")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _distances(these: Sequence[Tensor], those: Sequence[Tensor]) -> list[float]:
    return [float((one.float() - other.float()).norm()) for one, other in zip(these, those, strict=True)]


def _rng_type(device: torch.device) -> str:
    return "cuda" if device.type == "cpu" else device.type


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
