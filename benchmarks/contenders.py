"""The implementations that are timed. Each builds a model and a function from (inputs, targets) to its loss.

`compiled` is a mode of `torch.compile`, or None. Libraries are imported inside the builders: each process then loads
only the one it times, and litgpt's environment cannot import ours.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Built = tuple[Any, Callable[[Any, Any], Any]]


@dataclass
class Work:
    """An architecture of ours with its arguments, and the shape of a step."""

    model: str
    vocab_size: int
    batch: int
    time: int
    sizes: dict[str, Any] = field(default_factory=dict)
    accumulation: int = 1
    config: str | None = None  # a run config, for our side's optimiser and other options

    def __str__(self) -> str:
        shape = f"{self.accumulation} x " * (self.accumulation > 1) + f"{self.batch} x {self.time}"
        name = " ".join([self.config or self.model, *self.sizes.get("mixers", ())])
        return f"{name}, {shape}, vocabulary {self.vocab_size:,}"

    @property
    def tokens(self) -> int:
        return self.accumulation * self.batch * self.time

    def build(self, **options: Any) -> Any:
        from lm_lightning import models

        return getattr(models, self.model)(vocab_size=self.vocab_size, seq_len=self.time, **self.sizes, **options)


LLAMA = {"heads": 4, "activation": "swiglu", "qk_norm": False}
REFERENCE = {
    "gclm": Work("GCLM", 11_709, 1, 8192, {"width": 256, "layers": 4}),
    "gpt": Work("GPT", 50_304, 8, 512, {"width": 256, "layers": 4, **LLAMA}),
    "rwkv": Work("RWKV", 24_000, 8, 512, {"width": 512, "layers": 4}),
    "rwkv7": Work("RWKV7", 24_000, 8, 512, {"width": 512, "layers": 4}),
    "spikewhale": Work("SpikeWhale", 16_512, 8, 512, {"width": 256, "layers": 4}),
    "deltanet": Work("Hybrid", 24_000, 8, 512, {"width": 256, "layers": 4, "mixers": ["deltanet"]}),
    "mamba2": Work("Hybrid", 24_000, 8, 512, {"width": 256, "layers": 4, "mixers": ["mamba2"]}),
}
SMALL = {"width": 768, "layers": 12}  # as GPT-2 small
LARGE = {
    "gclm": Work("GCLM", 50_304, 1, 8192, SMALL),
    "gpt": Work("GPT", 50_304, 8, 1024, SMALL | LLAMA | {"heads": 12}),
    "rwkv": Work("RWKV", 50_304, 8, 1024, SMALL),
    "rwkv7": Work("RWKV7", 50_304, 8, 1024, SMALL),
    "spikewhale": Work("SpikeWhale", 50_304, 8, 1024, SMALL | {"heads": 12, "head_dim": 64}),
    "deltanet": Work("Hybrid", 50_304, 8, 1024, SMALL | {"mixers": ["deltanet"]}),
    "mamba2": Work("Hybrid", 50_304, 8, 1024, SMALL | {"mixers": ["mamba2"]}),
}
QUICK = {name: Work(w.model, 128, 2, 32, w.sizes | {"width": 64, "layers": 2}) for name, w in REFERENCE.items()}


def ours(work: Work, compiled: str | None, device: Any) -> Built:
    """The passes alone. `whole_steps.py` has the whole step."""
    import torch

    from lm_lightning.training.hardware import keep_freed_memory

    if device.type == "cpu":
        keep_freed_memory()  # as `fit` does
    model = work.build(compile=compiled or False)
    model.accelerate()

    def loss(inputs: Any, targets: Any) -> Any:
        return model.training_loss({"inputs": inputs, "targets": targets}).total / targets.numel()

    return model, torch.compile(loss, mode=compiled, dynamic=False) if compiled else loss


def with_full_logits(model: Any, logits: Callable[[Any], Any], compiled: str | None) -> Built:
    """Compile a peer together with its loss, which is where it gains most from compiling."""
    import torch

    def loss(inputs: Any, targets: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits(inputs).flatten(0, 1).float(), targets.flatten())

    return model, torch.compile(loss, mode=compiled, dynamic=False) if compiled else loss


def plain_gclm(work: Work, compiled: str | None, device: Any) -> Built:
    from benchmarks.plain_gclm import PlainGCLM

    model = PlainGCLM(work.vocab_size, work.time, **work.sizes)
    return with_full_logits(model, model, compiled)


def from_transformers(kind: str, work: Work, compiled: str | None, **settings: Any) -> Built:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings |= {"hidden_size": work.sizes["width"], "num_hidden_layers": work.sizes["layers"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=work.vocab_size, **settings))
    return with_full_logits(model, lambda ids: model(ids, use_cache=False).logits, compiled)


def transformers_llama(work: Work, compiled: str | None, device: Any) -> Built:
    sizes = {"num_attention_heads": work.sizes["heads"], "intermediate_size": 3 * work.sizes["width"]}
    return from_transformers("llama", work, compiled, **sizes)


def transformers_rwkv(work: Work, compiled: str | None, device: Any) -> Built:
    import torch
    from transformers.models.rwkv import modeling_rwkv

    if compiled:  # its Python loop over time would be unrolled into a graph too large to compile
        modeling_rwkv.rwkv_linear_attention = torch.compiler.disable(modeling_rwkv.rwkv_linear_attention)
    return from_transformers("rwkv", work, compiled, context_length=work.time)


def litgpt_llama(work: Work, compiled: str | None, device: Any) -> Built:
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    width, layers, heads = (work.sizes[name] for name in ("width", "layers", "heads"))
    llama = {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "rotary_percentage": 1.0, "bias": False}
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "intermediate_size": 3 * width}
    if work.sizes.get("activation") != "swiglu":  # two matrices, as our squared ReLU has
        llama["mlp_class_name"], sizes["intermediate_size"] = "GptNeoxMLP", 4 * width
    model = GPT(
        Config(block_size=work.time, padded_vocab_size=work.vocab_size, parallel_residual=False, **llama, **sizes)
    )
    if compiled:
        return with_full_logits(model, model, compiled)
    return model, lambda inputs, targets: chunked_cross_entropy(model(inputs), targets)  # as its pretraining does


CONTENDERS = {  # name: the builder, and the module to import before memory is first read
    "ours": (ours, "lm_lightning.models"),
    "plain": (plain_gclm, "benchmarks.plain_gclm"),
    "transformers Llama": (transformers_llama, "transformers.models.llama.modeling_llama"),
    "transformers RWKV": (transformers_rwkv, "transformers.models.rwkv.modeling_rwkv"),
    "litgpt": (litgpt_llama, "litgpt"),
}
