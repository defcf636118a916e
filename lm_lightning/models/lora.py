"""LoRA (arXiv:2106.09685): `peft` adds a trainable low-rank update to each linear layer, and the rest is frozen."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lm_lightning.errors import UserError, require, require_fraction, require_positive
from lm_lightning.ops import frozen
from lm_lightning.ops.modes import is_eager_cpu_training
from lm_lightning.tokenization.chat import ChatTemplate

TRAINED_TOKENS = "lora_tokens"
"""A buffer of every adapted model: the ids whose rows of the embedding and the head are trained."""


@dataclass
class LoraSettings:
    """Train low-rank adapters, and freeze the model's own weights.

    Args:
        rank: The rank of each update.
        alpha: An update is scaled by alpha / rank. By default twice the rank.
        dropout: Dropout on the adapters' inputs.
        targets: The last names of the layers to adapt, such as `[q_proj, v_proj]`. By default all linear layers.
        base: Store the adapted layers' frozen weights as `bfloat16`, or in 4 bits as `nf4` (QLoRA, which needs the
            bitsandbytes extra). Matmuls keep the trainer's precision.
    """

    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] | None = None
    base: Literal["bfloat16", "nf4"] | None = None

    def __post_init__(self) -> None:
        require_positive(**{"lora.rank": self.rank, "lora.alpha": self.alpha})
        require_fraction(**{"lora.dropout": self.dropout})
        require(self.base in (None, "bfloat16", "nf4"), f"lora.base is bfloat16, nf4 or null, not {self.base}")


def adapt(model: Any, tokens: list[int] | None = None) -> None:
    """Add the adapters that `model.lora` asks for, once. `tokens` are the ids whose rows train, if they are known."""
    if model.lora and not model.adapters:
        model.adapters = Adapters(model, unfamiliar_tokens(model) if tokens is None else tokens)


def unfamiliar_tokens(model: Any) -> list[int]:
    """The tokens that frozen weights may never have learnt: the markers of another chat template, and new ones."""
    tokens = set(model.new_token_ids() if hasattr(model, "new_token_ids") else ())
    if model.tokenizer and model.tokenizer.chat_template:
        template = ChatTemplate(model.tokenizer)
        tokens.update(template.marker_ids if template.source != template.own else ())
    return sorted(tokens)


def merge(model: Any) -> None:
    """Fold any adapters into the weights, which leaves a plain model."""
    if model.adapters:
        model.adapters.remove(merge=True)


class Adapters:
    """Adds adapters to a model, in place.

    Args:
        model: A `LanguageModel` with `lora` settings.
        tokens: The ids whose rows are trained too.
    """

    def __init__(self, model: Any, tokens: list[int]) -> None:
        import peft

        settings: LoraSettings = model.lora
        root = model.adapted_module() if hasattr(model, "adapted_module") else model  # it gives the adapters' names
        self.model, self.root, self.dtype = model, root, next(model.parameters()).dtype
        layers, tables = _linear_layers(model, root), _token_tables(model, root) if tokens else {}
        if settings.targets is not None:
            known = sorted({name.rpartition(".")[2] for name in layers})
            for target in settings.targets:
                require(target in known, f"lora.targets: there is no layer {target}, only {', '.join(known)}")
            layers = {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in settings.targets}
        require(layers, "LoRA found no linear layer to adapt in this model's blocks")
        self.layers = [layer for layer in layers.values() if type(layer) is nn.Linear]
        self.config = peft.LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=list(layers),
            trainable_token_indices=dict.fromkeys(tables, tokens) or None,
        )
        try:
            with warnings.catch_warnings(action="ignore"):  # peft warns as it corrects its own defaults
                self.tuner = peft.LoraModel(root, self.config, "default")
        except ValueError as error:
            raise UserError(f"peft cannot adapt this model: {error!s:.300} Choose with --model.lora.targets") from error

        if len(tables) == 2 and len({id(table.weight) for table in tables.values()}) == 1:
            embedding, head = (root.get_submodule(f"{name}.token_adapter") for name in tables)
            head.trainable_tokens_delta = embedding.trainable_tokens_delta  # tied tables must stay equal
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # in 16 bits, most updates would be rounded away
        for layer in self.layers if settings.base else ():
            frozen.compress(layer, str(settings.base))
        for layer in map(root.get_submodule, layers):
            if type(layer) is peft.tuners.lora.Linear:
                layer.forward = partial(_adapted_forward, layer)  # type: ignore[method-assign]
        model.register_buffer(TRAINED_TOKENS, torch.tensor(tokens, dtype=torch.long, device=model.device))
        model.train(model.training)  # the new modules start in training mode

    def remove(self, *, merge: bool) -> None:
        """Leave a plain model, whose weights include the updates if `merge` is true."""
        for layer in self.layers:
            frozen.expand(layer, self.dtype)
        self.tuner.merge_and_unload() if merge else self.tuner.unload()
        delattr(self.model, TRAINED_TOKENS)
        self.model.requires_grad_(True)
        self.model.adapters = self.model.lora = self.model.hparams["lora"] = None


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """What `peft` computes, with two fewer temporary tensors. On a CPU those cost time, and fragment the heap."""
    if not is_eager_cpu_training(x) or layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, x)
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    result = layer.base_layer(x)
    update = up(down(layer.lora_dropout["default"](x.to(down.weight.dtype))) * layer.scaling["default"])
    return update.add_(result).to(result.dtype)


@torch.no_grad()
def _linear_layers(model: Any, root: nn.Module) -> dict[str, nn.Module]:
    """The blocks' linear layers that a forward pass calls. An adapter could not reach a weight that is only read."""
    inside = {module for block in model.blocks for module in block.modules()}
    found = {
        name: module
        for name, module in root.named_modules()
        # Which experts are called depends on the weights. GPT-2 calls its linear layers Conv1D.
        if module in inside and ".experts." not in name
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    }
    called = set()
    with ExitStack() as hooks:
        hooks.callback(model.train, model.training)
        for layer in found.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        model.eval().features(torch.zeros(1, 2, dtype=torch.long, device=model.device))
    return {name: layer for name, layer in found.items() if layer in called}


def _token_tables(model: Any, root: nn.Module) -> dict[str, Any]:
    """The embedding and the head, by name."""
    modules = [(name, module) for name, module in root.named_modules() if isinstance(module, nn.Embedding | nn.Linear)]
    tables = [(name, module) for name, module in modules if len(module.weight) == model.vocab_size]
    embeddings = [table for table in tables if isinstance(table[1], nn.Embedding)]
    heads = [table for table in tables if isinstance(table[1], nn.Linear)]
    return dict(embeddings[:1] + heads[-1:])
