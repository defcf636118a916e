"""LoRA (arXiv:2106.09685): `peft` adds a trainable low-rank update to each linear layer, and the rest is frozen."""

import logging
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lm_lightning.errors import UserError, require, require_fraction, require_positive
from lm_lightning.ops import frozen
from lm_lightning.ops.modes import is_eager_cpu_training, matmul_dtype
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.chat import ChatTemplate

TRAINED_TOKENS = "lora_tokens"
"""A buffer of every adapted model: the ids whose rows of the embedding and the head are trained."""
MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Their GPU kernels read the weight of `out_proj` without calling it, so `peft` refuses to adapt that layer."""

# peft imports bitsandbytes if it is installed, which then reports that it lacks a 4-bit CPU kernel that we never call.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@dataclass
class LoraSettings:
    """Train low-rank adapters, and freeze the model's own weights.

    Args:
        rank: The rank of each update.
        alpha: An update is scaled by alpha / rank. By default twice the rank.
        dropout: Dropout on the adapters' inputs.
        targets: The last names of the layers to adapt, such as `[q_proj, v_proj]`. By default all linear layers.
        base: Store the blocks' frozen linear layers and experts as `bfloat16`, or in 4 bits as `nf4` (QLoRA, which
            needs the bitsandbytes extra). Both round the weights. `auto` uses bfloat16 only for the layers that it
            would not round. Matmuls keep the trainer's precision.
    """

    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] | None = None
    base: Literal["auto", "bfloat16", "nf4"] | None = None

    def __post_init__(self) -> None:
        require_positive(**{"lora.rank": self.rank, "lora.alpha": self.alpha})
        require_fraction(**{"lora.dropout": self.dropout})
        is_known = self.base in (None, "auto", "bfloat16", "nf4")
        require(is_known, f"lora.base is auto, bfloat16, nf4 or null, not {self.base}")


def _unfamiliar_markers(tokenizer: Tokenizer | None, head: nn.Linear | None) -> list[int]:
    """The markers of a chat template that the frozen weights may never have learnt.

    That is so if the template is another model's, or if it came with a base model that was never trained on it.
    """
    if not (tokenizer and tokenizer.chat_template):
        return []
    template = ChatTemplate(tokenizer)
    is_unlearnt = head and any(_is_unlearnt(head, end) for end in template.stop_ids)
    return list(template.marker_ids) if template.source != template.own or is_unlearnt else []


@torch.no_grad()
def _is_unlearnt(head: nn.Linear, token: int) -> bool:
    """Tokens that were never a target all end up with nearly the same row, so the model cannot prefer one of them."""
    row = head.weight[token].float()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.weight.split(4096)])
    # The nearest row is at 0.016 of the median distance for SmolLM2's <|im_end|>, and at 0.15 in its instruct model.
    return bool(distances.kthvalue(2).values < 0.05 * distances.median())


class Parts(NamedTuple):
    """What LoRA needs to know about a model."""

    root: nn.Module  # the adapters' layers are named from here
    blocks: list[nn.Module]
    vocab_size: int
    tokenizer: Tokenizer | None
    new_token_ids: list[int]


class Adapters:
    """Adds adapters to a model, in place. The rows of tokens that the frozen weights have never learnt train too.

    `stored` are weights that are about to be loaded. They say which token rows train and which layers are compressed.
    """

    def __init__(
        self, model: LightningModule, settings: LoraSettings, parts: Parts, stored: dict[str, Tensor] | None
    ) -> None:
        import peft

        root = parts.root
        modes = {module: module.training for module in model.modules()}
        self.model, self.root, self.dtype = model, root, next(model.parameters()).dtype
        self.frozen_before = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        layers, tables = _linear_layers(model, parts), _token_tables(parts)
        if stored:
            tokens = stored[TRAINED_TOKENS].tolist()
        else:
            head = next((table for table in tables.values() if isinstance(table, nn.Linear)), None)
            tokens = sorted({*parts.new_token_ids, *_unfamiliar_markers(parts.tokenizer, head)})
        tables = tables if tokens else {}
        compressible = [layer for layer in [*layers.values(), *_experts(parts.blocks)] if frozen.matrix_names(layer)]
        if settings.targets is not None:
            known = sorted({name.rpartition(".")[2] for name in layers})
            for target in settings.targets:
                require(target in known, f"lora.targets: there is no layer {target}, only {', '.join(known)}")
            layers = {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in settings.targets}
        require(layers, "LoRA found no linear layer to adapt in this model's blocks")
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
            embedding, tied = (root.get_submodule(f"{name}.token_adapter") for name in tables)
            tied.trainable_tokens_delta = embedding.trainable_tokens_delta  # tied tables must stay equal
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # in 16 bits, most updates would be rounded away
        self.compressed = self._compress(compressible, settings.base, stored) if settings.base else []
        for layer in map(root.get_submodule, layers):
            if type(layer) is peft.tuners.lora.Linear:
                layer.forward = partial(_adapted_forward, layer)  # type: ignore[method-assign]
        model.register_buffer(TRAINED_TOKENS, torch.tensor(tokens, dtype=torch.long, device=model.device))
        for module in model.modules():  # the search for layers ran in eval mode, and new modules start in training mode
            module.training = modes.get(module, modes[model])

    def _compress(self, layers: list[nn.Module], kind: str, stored: dict[str, Tensor] | None) -> list[nn.Module]:
        if kind == "auto":
            kind = "bfloat16"
            if not stored:  # test only trained weights: a fresh layer of zeros fits, but a resume then replaces it
                layers = [layer for layer in layers if self.model.has_weights and frozen.fits_bfloat16(layer)]
        if stored:
            paths = {module: path for path, module in self.model.named_modules()}
            dtypes = {name: tensor.dtype for name, tensor in stored.items()}
            names = {layer: f"{paths[layer]}.{frozen.matrix_names(layer)[0]}" for layer in layers}
            layers = [layer for layer in layers if dtypes.get(names[layer]) == frozen.STORED_DTYPES[kind]]
        for layer in layers:
            frozen.compress(layer, kind)
        return layers

    def fits(self, stored: dict[str, Tensor]) -> bool:
        """Whether these weights train the same token rows, and have the same layers compressed."""
        own = self.model.state_dict()
        same_dtypes = all(name in stored and stored[name].dtype == tensor.dtype for name, tensor in own.items())
        return same_dtypes and own[TRAINED_TOKENS].tolist() == stored[TRAINED_TOKENS].tolist()

    def remove(self, *, merge: bool) -> None:
        """Leave a plain model, whose weights include the updates if `merge` is true."""
        for layer in self.compressed:
            frozen.expand(layer, self.dtype)
        if merge:
            self.tuner.merge_and_unload()
        else:
            self.tuner.unload()
        delattr(self.model, TRAINED_TOKENS)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in self.frozen_before)


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """What `peft` computes, with two fewer temporary tensors. On a CPU those cost time, and fragment the heap."""
    if not is_eager_cpu_training(x) or layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, x)
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    x = x.to(matmul_dtype(x))
    result = layer.base_layer(x)
    update = up(down(layer.lora_dropout["default"](x.to(matmul_dtype(down.weight)))) * layer.scaling["default"])
    return update.add_(result).to(result.dtype)


@torch.no_grad()
def _linear_layers(model: LightningModule, parts: Parts) -> dict[str, nn.Module]:
    """The blocks' linear layers that a forward pass calls. An adapter could not reach a weight that is only read."""
    inside = {module for block in parts.blocks for module in block.modules()}
    found = {
        name: module
        for name, module in parts.root.named_modules()
        # Which experts are called depends on the weights.
        if module in inside and ".experts." not in name
        if isinstance(module, nn.Linear) or frozen.is_linear(module)
    }
    if getattr(getattr(parts.root, "config", None), "model_type", None) in MAMBA_FAMILIES:
        found = {name: layer for name, layer in found.items() if not name.endswith(".out_proj")}
    called = set()
    with ExitStack() as hooks:
        for layer in found.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        model.eval()(torch.zeros(1, 2, dtype=torch.long, device=model.device))
    return {name: layer for name, layer in found.items() if layer in called}


def _experts(blocks: list[nn.Module]) -> list[nn.Module]:
    """A mixture's routed experts, which get no adapter: modules with stacked matrices, or a list of linear layers."""
    modules = (pair for block in blocks for pair in block.named_modules(prefix="block"))
    return [module for name, module in modules if ".experts." in name or type(module).__name__.endswith("Experts")]


def _token_tables(parts: Parts) -> dict[str, nn.Embedding | nn.Linear]:
    """The embedding and the head, by name."""
    tables = [
        (name, module)
        for name, module in parts.root.named_modules()
        if isinstance(module, nn.Embedding | nn.Linear) and len(module.weight) == parts.vocab_size
    ]
    embeddings = [table for table in tables if isinstance(table[1], nn.Embedding)]
    heads = [table for table in tables if isinstance(table[1], nn.Linear)]
    return dict(embeddings[:1] + heads[-1:])
