"""A `transformers` model behind the `LanguageModel` contract."""

import inspect
import json
import logging
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from lm_lightning.errors import require
from lm_lightning.models.base import Features, LanguageModel
from lm_lightning.models.cache import Cache
from lm_lightning.models.pretrained import loading
from lm_lightning.models.pretrained.head import run_to_head, scale_and_cap
from lm_lightning.tokenization import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

DEFAULT_NAME = "HuggingFaceTB/SmolLM2-135M"
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
Dtype = Literal["float32", "bfloat16", "float16"]


class Pretrained(LanguageModel):
    """Any Hugging Face causal language model. The `transformers` module is `network`.

    Args:
        vocab_size: Number of token ids. Trained weights keep their own, which must not be fewer.
        seq_len: Length of the training windows; 1024, or the model's context if that is less, if not given.
        name: A Hub id or a folder; null builds fresh weights from `config` alone.
        config: Changes to the model's Hugging Face config. With no name, a whole config with its `model_type`.
        fresh_weights: Take only the architecture of `name`: random weights, and the corpus's tokenizer.
        dtype: The type of the weights. For training keep float32, and set the trainer's precision.
        attn_implementation: `sdpa`, `eager`, `flash_attention_2`...; the library's choice if not given.
        trust_remote_code: Run the Python files that come with `name`.
    """

    has_weights = True  # unless they are fresh

    def __init__(
        self,
        vocab_size: int | None = None,
        seq_len: int | None = None,
        name: str | None = DEFAULT_NAME,
        config: dict[str, Any] | None = None,
        fresh_weights: bool = False,
        dtype: Dtype = "float32",
        attn_implementation: str | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        require(dtype in get_args(Dtype), f"dtype is one of {', '.join(get_args(Dtype))}, not {dtype}")
        design = loading.read_config(name, config or {}, trust_remote_code)
        text, trained = design.get_text_config(), bool(name) and not fresh_weights
        if not trained and vocab_size not in (None, text.vocab_size):
            # Its special ids belong to another tokenizer, and the row of a padding id would never train.
            text.update({"vocab_size": vocab_size, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None})
        require(
            (vocab_size or 0) <= text.vocab_size,
            f"a tokenizer of {vocab_size} ids does not fit {name}, which has {text.vocab_size}: "
            "leave --data.tokenizer null to use the model's own",
        )
        vocab_size, seq_len = text.vocab_size, min(context_length(design) or 1024, 1024) if seq_len is None else seq_len
        super().__init__(vocab_size, seq_len, **kwargs)
        self.max_len = context_length(design)
        self.check_window(seq_len)
        self.has_weights = trained
        self.tokenizer = own_tokenizer(design) if trained else None
        options = {"attn_implementation": attn_implementation} if attn_implementation else {}
        build = loading.trained_model if trained else loading.fresh_model
        self.network = build(design, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code, **options)
        self.eval()
        with loading.quietly(f"{name or design.model_type} cannot run with these settings"):
            if for_gpu := attn_implementation not in (None, "eager", "sdpa"):  # and the probes run on the CPU
                self.network.set_attn_implementation("eager")
            self._find_parts()
            self._check_causal()
            if for_gpu:
                self.network.set_attn_implementation(attn_implementation)
        self.train(not trained)

    def _find_parts(self) -> None:
        network, text = self.network, self.network.config.get_text_config()
        arguments = inspect.signature(network.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), "")
        self.uses_cache = bool(self._cache_argument)
        self.unlimited_context = self.has_weights  # trained on all of max_len, whatever the window is here

        head = network.get_output_embeddings()
        found = scale_and_cap(network, head, self._probe_ids())
        self.logit_scale, self.logit_softcap = found or (1.0, None)
        if not found:
            log.info("This model's logits are not a plain function of its head, so the loss holds them all at once.")
        lists = [module for module in network.get_decoder().modules() if isinstance(module, nn.ModuleList)]
        blocks = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()), default=nn.ModuleList())
        # Set past nn.Module, which would register them, and store their weights, under a second name.
        vars(self).update(head=head if found else nn.Identity(), blocks=list(blocks))

        # Text never reaches a vision or audio tower, and DDP would wait for its gradient.
        if text is not network.config:
            network.requires_grad_(False)
            for part in filter(None, (network.get_decoder(), network.get_input_embeddings(), head)):
                part.requires_grad_(True)

        names = ("router_aux_loss_coef", "aux_loss_coef")
        weights = [getattr(owner, name) for owner in (network, text) for name in names if hasattr(owner, name)]
        self._router_weight: Any = weights[0] if weights and hasattr(text, "output_router_logits") else None
        if self.idle_parameters() and not self._router_weight:
            log.warning("This mixture's config gives no weight to a router loss, so training will not balance it.")

    def _probe_ids(self) -> Tensor:
        """Two rows that differ in their last token."""
        ids = torch.tensor([[5, 11, 7, 13], [5, 11, 7, 6]], device=self.network.device)
        return ids[:, -(self.max_len or 4) :] % self.vocab_size

    @torch.no_grad()
    def _check_causal(self) -> None:
        one, other = self.hidden(self._probe_ids()).hidden[:, :-1].float()
        rounding = 1e-4 if self.network.dtype == torch.float32 else 0.05
        require(
            not (one - other).norm() > rounding * one.norm(),
            f"{self.hparams['name'] or 'This model'} looks at later tokens, so it is not a causal language model",
        )

    def hidden(self, ids: Tensor, cache: Cache | None = None) -> Features:
        """What the head reads, or the logits themselves where the head cannot be parted from the rest."""
        options: dict[str, Any] = {"use_cache": cache is not None, "return_dict": True}
        if cache:
            options[self._cache_argument] = cache[self].get("past")
        if self._router_weight is not None:
            options["output_router_logits"] = self.training and not cache
        if isinstance(self.head, nn.Identity):
            output = self.network(input_ids=ids, **options)
            hidden = output.logits
        else:
            hidden, output = run_to_head(self.network, self.head, ids, **options)
        if cache:
            cache[self]["past"] = output[self._cache_argument]
        balance = output.get("aux_loss") if options.get("output_router_logits") else None
        return Features(hidden, {"router_loss": (self._router_weight, balance)} if torch.is_tensor(balance) else {})

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self.train()  # before Lightning looks for modules in eval mode, and warns

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        group = super().parameter_group(name, parameter)
        owner = self.get_submodule(name.rpartition(".")[0])
        if group == "matrix" and owner is self.network.get_output_embeddings():
            return "head"
        return "kernel" if group == "matrix" and isinstance(owner, nn.Conv1d) else group

    def idle_parameters(self) -> int:
        text = self.network.config.get_text_config()
        counts = [getattr(text, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts")]
        experts, used = next(filter(None, counts), None), getattr(text, "num_experts_per_tok", None)
        if not (isinstance(experts, int) and isinstance(used, int)):
            return 0
        return (
            sum(p.numel() for name, p in self.named_parameters() if ".experts." in name) * (experts - used) // experts
        )

    def mixing_flops(self, seq_len: int) -> float:
        """As if every layer had full causal attention."""
        text = self.network.config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        if not isinstance(heads, int):
            return 0.0
        return (
            2 * seq_len * heads * (getattr(text, "head_dim", None) or text.hidden_size // heads) * len([*self.blocks])
        )

    @classmethod
    def bundled_tokenizer(cls, settings: dict[str, Any]) -> tuple[Tokenizer, int | None] | None:
        name = settings.get("name", DEFAULT_NAME)
        if not name or settings.get("fresh_weights"):
            return None
        design = loading.read_config(name, settings.get("config") or {}, settings.get("trust_remote_code", False))
        return own_tokenizer(design), context_length(design)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "vocab_size": self.vocab_size,
            "seq_len": self.seq_len,
            "config": json.loads(json.dumps(self.network.config.to_dict())),
            "trust_remote_code": not type(self.network).__module__.startswith("transformers."),
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        require(
            not settings.get("trust_remote_code"),
            f"the checkpoint needs the code that comes with {settings.get('name')!r}. If you trust that code, "
            "pass --model lm_lightning.models.pretrained.RemoteCode (model= in Python)",
        )
        attention = settings.get("attn_implementation")  # any other may be a kernel on the Hub
        safe: dict[str, Any] = settings | dict.fromkeys(["vocab_size", "name", "init_from"])
        safe["config"] = loading.inert(settings["config"])
        safe["attn_implementation"] = attention if attention in ("eager", "sdpa") else None
        with loading.offline():
            return cls(**safe)._as_stored(settings)

    def _as_stored(self, settings: dict[str, Any]) -> Self:
        self.hparams.update(name=settings.get("name"), fresh_weights=settings.get("fresh_weights", False))
        self.unlimited_context = bool(self.hparams["name"]) and not self.hparams["fresh_weights"]
        return self


class RemoteCode(Pretrained):
    """Name this class to load a checkpoint of a model with code of its own. It fetches that code and runs it.

    It is left out of `lm_lightning.models`, so that a checkpoint cannot name it.
    """

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        trusted: dict[str, Any] = {"vocab_size": None, "fresh_weights": True, "trust_remote_code": True}
        return cls(**settings | trusted)._as_stored(settings)


def context_length(design: Any) -> int | None:
    length = getattr(design.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def own_tokenizer(design: Any) -> Tokenizer:
    tokenizer, size = load_tokenizer(design.name_or_path), design.get_text_config().vocab_size
    require(
        tokenizer.vocab_size <= size,
        f"the tokenizer in {design.name_or_path} has {tokenizer.vocab_size} ids, and does not fit its model's {size}",
    )
    return tokenizer
