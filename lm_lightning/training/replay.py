"""Run a step's batches through the model again, with hooks on its layers.

Hooks on the training pass itself would mislead: recomputation fires them twice, and a compiled step ignores them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lm_lightning.models import LanguageModel


@contextmanager
def outside_a_step(model: LanguageModel) -> Iterator[None]:
    """Call the model at the run's precision. If it is sharded, every rank must make the same calls."""
    with ExitStack() as stack:
        if model.is_sharded:  # only a step gathers the embedding and the head by itself
            model.unshard()  # type: ignore[operator]
            stack.callback(model.reshard)  # type: ignore[arg-type]
        stack.enter_context(model.trainer.precision_plugin.forward_context())
        yield


@contextmanager
def watching(modules: Mapping[str, nn.Module], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `see` with a module's name and its output. Of several outputs, it gets the first in floating point."""

    def hook(name: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if tensors:
            see(name, tensors[0].detach())

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def in_eval_mode(model: LanguageModel) -> Iterator[None]:
    """Run in eval mode without gradients. Then restore each module's mode, and torch's random state."""
    modes = {module: module.training for module in model.modules()}
    device = model.device
    with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
