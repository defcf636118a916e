"""Wraps a `transformers` model as a `LanguageModel`."""

import inspect
import json
import logging
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from lm_lightning.batch import IGNORE, PADDING, corpus_of
from lm_lightning.errors import quietly, require
from lm_lightning.models.base import Features, LanguageModel
from lm_lightning.models.cache import Cache, token_positions
from lm_lightning.models.pretrained import compact, loading, probes
from lm_lightning.ops.modes import matmul_dtype
from lm_lightning.step.accounting import weight_count
from lm_lightning.step.packing import run_unpacked
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_NAME = "HuggingFaceTB/SmolLM2-135M"
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
FLOAT32_BUFFERS = ("inv_freq", "e_score_correction_bias")  # rotary frequencies, and the biases that balance experts
Dtype = Literal["float32", "bfloat16", "float16"]


class Pretrained(LanguageModel):
    """Any Hugging Face causal language model. The `transformers` module is `network`.

    Args:
        vocab_size: Number of token ids. Trained weights keep their own number, which must be at least this.
        seq_len: Length of the training windows. The default is 1024, or the model's context if that is shorter.
        name: A Hub id or a folder; null builds fresh weights from `config` alone.
        config: Changes to the model's Hugging Face config. With no name, a whole config with its `model_type`.
        fresh_weights: Take only the architecture of `name`: random weights, and the corpus's tokenizer.
        dtype: The type of the weights. For training keep float32, and set the trainer's precision.
        attn_implementation: `sdpa`, `eager`, `flash_attention_2`...; by default, `transformers` chooses.
        trust_remote_code: Run the Python files that come with `name`.
        new_tokens: Strings to add to the vocabulary, such as `<think>`. One in the form `<|end|>` is special, so it can
            end a turn. LoRA trains their rows, and those of any that the vocabulary has already.
    """

    has_weights = True  # unless they are fresh
    is_compact = False  # whether packed documents take the path in `compact`
    _no_head: nn.Module | None  # stands in for a head that cannot be separated from the network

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
        new_tokens: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        require(dtype in get_args(Dtype), f"dtype is one of {', '.join(get_args(Dtype))}, not {dtype}")
        hf_config = loading.read_config(name, config or {}, trust_remote_code)
        text, trained = hf_config.get_text_config(), bool(name) and not fresh_weights
        if not trained and vocab_size not in (None, text.vocab_size):
            # The config's special ids belong to another tokenizer, and a padding id's embedding would never train.
            text.update({"vocab_size": vocab_size, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None})
        tokenizer = loading.own_tokenizer(hf_config, trust_remote_code, new_tokens) if trained else None
        rows = max(text.vocab_size, tokenizer.vocab_size if tokenizer else 0)
        require(
            (vocab_size or 0) <= rows,
            f"a tokenizer of {vocab_size} ids does not fit {name}, which has {text.vocab_size}: "
            "leave --data.tokenizer null to use the model's own",
        )
        vocab_size, context = rows, loading.context_length(hf_config)
        if seq_len is None:
            seq_len = min(context or 1024, 1024)
        super().__init__(vocab_size, seq_len, **kwargs)
        self.max_len = context
        self.check_window(seq_len)
        self.has_weights = trained
        self.unlimited_context = trained  # the weights were trained on all of max_len, whatever seq_len is here
        self.tokenizer = tokenizer
        options = {"attn_implementation": attn_implementation} if attn_implementation else {}
        build = loading.trained_model if trained else loading.fresh_model
        self.network = build(hf_config, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code, **options)
        self.eval()
        with quietly(f"{name or hf_config.model_type} cannot run with these settings"):
            if trained and new_tokens:
                loading.grow(self.network, vocab_size)
            for_gpu = attn_implementation not in (None, "eager", "sdpa")
            if for_gpu:  # the probes below run on the CPU
                self.network.set_attn_implementation("eager")
            self._find_parts()
            self._check_causal()
            self.separates_documents = self.separates_documents and not for_gpu and self._can_pack()
            if for_gpu:
                self.network.set_attn_implementation(attn_implementation)
        self.train(not trained)

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self._no_head or self.network.get_output_embeddings()

    def adapted_module(self) -> nn.Module:
        """LoRA adapts the network, so that an exported adapter fits the model on the Hub."""
        return self.network

    def new_token_ids(self) -> list[int]:
        tokens = self.hparams["new_tokens"] or []
        vocab = self.tokenizer.as_transformers.get_vocab() if tokens and self.tokenizer else {}
        require(
            vocab.keys() >= set(tokens), "--model.new_tokens can be added only to the trained model of --model.name"
        )
        return [vocab[token] for token in tokens]

    def transformers_model(self) -> Any:
        return self.network

    def published_name(self) -> str | None:
        return None if self.hparams["fresh_weights"] else self.hparams["name"]

    # What the family can do, found by running it

    @torch.no_grad()
    def _find_parts(self) -> None:
        """Find the cache, the head, the blocks and the router loss, whatever the family calls them."""
        network, text = self.network, self.network.config.get_text_config()
        arguments = inspect.signature(network.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), "")
        self.uses_cache = self._cache_argument in network(self._probe_ids(), use_cache=True, return_dict=True)

        head = network.get_output_embeddings()
        found = probes.scale_and_cap(network, head, self._probe_ids())
        self.logit_scale, self.logit_softcap = found or (1.0, None)
        if not found:
            log.info("This model changes its logits after the head, so the loss holds all of them in memory at once.")
        decoder = network if text is network.config else network.get_decoder()
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        blocks = max(lists, key=lambda module: sum(p.numel() for p in module.parameters()), default=nn.ModuleList())
        # Assigning these normally would register them as submodules, and save their weights under a second name.
        vars(self).update(_no_head=None if found else nn.Identity(), blocks=list(blocks))

        # Text never reaches a vision or audio tower, and DDP would wait for its gradient.
        if text is not network.config:
            network.requires_grad_(False)
            for part in filter(None, (decoder, network.get_input_embeddings(), head)):
                part.requires_grad_(True)

        self._router_weight, self._balance_windows = probes.router_weight(network, self._probe_ids())
        self._body_feeds_head = False
        if found and self._router_weight is None and text is network.config:
            self._body_feeds_head = probes.body_feeds_head(network, head, self._probe_ids())

    def _probe_ids(self) -> Tensor:
        """Two rows that differ in their last token."""
        ids = torch.tensor([[5, 11, 7, 13], [5, 11, 7, 6]], device=self.network.device)
        return ids[:, -(self.max_len or 4) :] % self.vocab_size

    @torch.no_grad()
    def _check_causal(self) -> None:
        """Refuse a model whose states change with a later token."""
        one, other = self.hidden(self._probe_ids()).hidden[:, :-1].float()
        rounding = 1e-4 if self.network.dtype == torch.float32 else 0.05
        require(
            not (one - other).norm() > rounding * one.norm(),
            f"{self.hparams['name'] or 'This model'} looks at later tokens, so it is not a causal language model",
        )

    @torch.no_grad()
    def _can_pack(self) -> bool:
        """Whether the model keeps documents apart when positions restart, as most attention models do."""
        kinds = getattr(self.network.config.get_text_config(), "layer_types", None) or ()
        has_conv = any(isinstance(module, nn.Conv1d) for block in self.blocks for module in block.modules())
        takes_positions = "position_ids" in inspect.signature(self.network.forward).parameters
        if (self.max_len or 4) < 4:
            return False
        if has_conv or set(kinds) - {"full_attention", "sliding_attention"} or not takes_positions:
            return False  # a recurrence leaks, but with fresh weights perhaps too little for the probe below to see
        ids = self._probe_ids()
        ids[:, 2] = ids[:, 0]  # four documents with the same opening
        try:
            packed = self.hidden(ids, documents=(torch.arange(4, device=ids.device) // 2).expand(2, 4)).hidden
            apart = self.hidden(ids.view(4, 2)).hidden.view_as(packed)
        except Exception:  # a family may refuse such positions in any way
            return False
        rounding = 1e-4 if self.network.dtype == torch.float32 else 0.02
        return bool((packed - apart).float().norm() < rounding * apart.float().norm())

    # Packed and padded windows

    def use_compact_layout(self) -> None:
        """Switch to the attention in `compact`, if the model has plain attention and gives the same states."""
        config, text = self.network.config, self.network.config.get_text_config()
        is_plain = config._attn_implementation == "sdpa" and text is config
        if self.separates_documents and is_plain and self._router_weight is None:
            compact.register()
            is_training = self.network.training
            config._attn_implementation, self.is_compact = compact.NAME, True
            self.network.eval()
            if not self._can_pack():
                config._attn_implementation, self.is_compact = "sdpa", False
            self.network.train(is_training)

    def _attends_to_all(self, length: int) -> bool:
        """False if a sliding window hides some earlier tokens at this length. The compact layout has no such window."""
        spans = [getattr(self.network.config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        return all(length <= span for span in spans if span)

    def _switches_rotary_table(self, length: int) -> bool:
        """LongRoPE uses another table for a whole batch as soon as one position passes the original context."""
        rope = getattr(self.network.config.get_text_config(), "rope_parameters", None) or {}
        return rope.get("rope_type") == "longrope" and length > rope["original_max_position_embeddings"]

    def _mark_padding(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Where padding could switch the rotary table, mark all that follows a row's last target as padding."""
        is_unpacked = isinstance(batch, dict) and "targets" in batch and "documents" not in batch
        if is_unpacked and self._switches_rotary_table(batch["targets"].shape[1]):
            targets_left = (batch["targets"] != IGNORE).flip(1).cumsum(1).flip(1)
            if not targets_left.all():
                batch["documents"] = torch.where(targets_left > 0, 0, PADDING)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._mark_padding(batch, batch_idx)
        super().on_train_batch_start(batch, batch_idx)

    on_validation_batch_start = on_test_batch_start = _mark_padding

    def features(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Features:
        """Under LongRoPE, each document gets a call of its own, so that its own length chooses the table."""
        if documents is not None and self._switches_rotary_table(ids.shape[1]):
            require(not self.is_sharded, "FSDP cannot run this model's conversations one by one: lower --data.seq_len")
            return run_unpacked(self.features, ids, documents, "alone")
        return super().features(ids, cache, documents)

    def hidden(self, ids: Tensor, cache: Cache | None = None, documents: Tensor | None = None) -> Features:
        """Return the head's input. If the head cannot be separated from the rest, return the logits."""
        options: dict[str, Any] = {"use_cache": cache is not None, "return_dict": True}
        layout = None
        if documents is not None and self.is_compact and ids.is_cpu and self._attends_to_all(ids.shape[1]):
            options["layout"] = layout = compact.Layout.of(ids, documents, matmul_dtype(next(self.parameters())))
            ids, options["position_ids"] = layout.ids, layout.positions
        elif documents is not None:
            options["position_ids"] = token_positions(ids, None, documents)
        if cache:
            require(self.uses_cache, "this model does not return its cache: call it on the whole sequence")
            options[self._cache_argument] = cache[self].get("past")
        if hasattr(self.network.config.get_text_config(), "output_router_logits"):
            options["output_router_logits"] = self._router_weight is not None and self.training and not cache
        if isinstance(self.head, nn.Identity):
            output = self.network(input_ids=ids, **options)
            hidden = output.logits
        elif self._body_feeds_head and torch.compiler.is_compiling():  # the compiler cannot trace a new hook
            output = self.network.base_model(input_ids=ids, **options)
            hidden = output.last_hidden_state
        else:
            hidden, output = probes.run_to_head(self.network, self.head, ids, **options)
        if layout:
            hidden = hidden[0].index_select(0, layout.origins.flatten()).unflatten(0, layout.origins.shape)
        if cache:
            cache[self]["past"] = output[self._cache_argument]
        if self._router_weight is None or not options["output_router_logits"]:
            return Features(hidden)
        balance = probes.router_loss(self.network, output, len(ids)) if self._balance_windows else output.aux_loss
        return Features(hidden, {"router_loss": (self._router_weight, balance)})

    # Training

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the model. Some buffers stay in float32, as when `transformers` loads a model in 16 bits."""
        exact = {name: buffer for name, buffer in self.named_buffers() if name.endswith(FLOAT32_BUFFERS)}
        super().to(*args, **kwargs)
        for name, buffer in exact.items():
            moved = self.get_buffer(name)
            if moved.element_size() < buffer.element_size():
                moved.data = buffer.to(moved.device)
        return self

    def setup(self, stage: str) -> None:
        corpus = corpus_of(self.trainer)
        is_eager_cpu = self.trainer.strategy.root_device.type == "cpu" and self.acceleration.compile in (False, "auto")
        if is_eager_cpu and corpus and corpus.layout().is_packed:
            self.use_compact_layout()  # first, because the objective's setup may copy the model
        super().setup(stage)
        if stage == "fit":
            self.new_token_ids()  # refuses tokens that were not added
            self.start_training()  # Lightning warns about modules that it finds in eval mode
            if self.hparams["dtype"] != "float32" and not self.adapters:
                log.warning("Small updates are rounded away in 16-bit weights: pass --model.dtype float32.")
            if self.idle_parameters() and not self._router_weight:
                log.warning("This model has no router loss, or gives it no weight, so its experts are not balanced.")
            elif self._router_weight and not self._balance_windows:
                log.warning("This model's router loss is taken over a micro-batch, so it depends on --data.batch_size.")

    def parameter_group(self, name: str, parameter: nn.Parameter) -> str:
        """Of the parameters with several dimensions, only linear maps and stacks of them are in `matrix`."""
        group = super().parameter_group(name, parameter)
        if group != "matrix":
            return group
        path, _, leaf = name.rpartition(".")
        owner = self.get_submodule(path)
        if owner is self.network.get_output_embeddings():
            return "head"
        if "bias" in leaf or "norm" in type(owner).__name__.lower():
            return "vector"
        if isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d) or "conv" in leaf:
            return "kernel"
        # The others are per-channel values, such as Mamba's A_log, which decay would pull towards zero.
        is_map = leaf.endswith(("weight", "proj", "fn")) or "expert" in path
        return "matrix" if is_map else "vector"

    def transposed_weights(self) -> list[nn.Parameter]:
        return [
            parameter
            for owner in self.modules()
            if type(owner).__name__ in ("Conv1D", "Llama4TextExperts") or getattr(owner, "is_transposed", False)
            for parameter in owner.parameters(recurse=False)
        ]

    def idle_parameters(self) -> int:
        text = self.network.config.get_text_config()
        counts = [getattr(text, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts")]
        experts, used = next(filter(None, counts), None), getattr(text, "num_experts_per_tok", None)
        if not (isinstance(experts, int) and isinstance(used, int)):
            return 0
        routed = sum(weight_count(parameter) for name, parameter in self.named_parameters() if ".experts." in name)
        return routed * (experts - used) // experts

    def mixing_flops(self, seq_len: int) -> float:
        """Count every layer as full causal attention."""
        text = self.network.config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        if not isinstance(heads, int):
            return 0.0
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        return 2 * seq_len * heads * head_dim * len([*self.blocks])

    # Checkpoints

    def load_weights(self, weights: dict[str, Tensor], origin: object) -> None:
        """A 16-bit model may have float32 parts. They keep their type, as they do when `transformers` loads them."""
        if any(tensor.dtype == self.network.dtype for tensor in weights.values()):
            for name, tensor in self.state_dict(keep_vars=True).items():
                if name in weights and weights[name].dtype == torch.float32 and tensor.is_floating_point():
                    tensor.data = tensor.data.float()
        super().load_weights(weights, origin)

    @classmethod
    def bundled_tokenizer(cls, settings: dict[str, Any]) -> tuple[Tokenizer, int | None] | None:
        name = settings.get("name", DEFAULT_NAME)
        if not name or settings.get("fresh_weights"):
            return None
        trusted = settings.get("trust_remote_code", False)
        hf_config = loading.read_config(name, settings.get("config") or {}, trusted)
        return loading.own_tokenizer(hf_config, trusted, settings.get("new_tokens")), loading.context_length(hf_config)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "vocab_size": self.vocab_size,
            "seq_len": self.seq_len,
            "config": json.loads(json.dumps(self.network.config.to_dict())),
            "trust_remote_code": self.network.is_remote_code(),
            "generation_config": json.loads(self.network.generation_config.to_json_string()),
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        require(
            not settings.get("trust_remote_code"),
            f"the checkpoint needs the code that comes with {settings.get('name')!r}. If you trust that code, "
            "pass --model lm_lightning.models.pretrained.RemoteCode (model= in Python)",
        )
        attention = settings.get("attn_implementation")  # anything but eager or sdpa may name a kernel on the Hub
        safe: dict[str, Any] = settings | dict.fromkeys(["vocab_size", "name", "init_from"])
        safe["config"] = loading.inert(settings["config"])
        safe["attn_implementation"] = attention if attention in ("eager", "sdpa") else None
        with loading.offline():
            return cls._rebuild(settings, safe)

    @classmethod
    def _rebuild(cls, settings: dict[str, Any], arguments: dict[str, Any]) -> Self:
        """Build fresh weights from `arguments`, then restore from `settings` what had come with the trained ones."""
        from transformers import GenerationConfig

        model = cls(**{key: value for key, value in arguments.items() if key != "generation_config"})
        model.hparams.update(name=settings["name"], fresh_weights=settings["fresh_weights"])
        model.unlimited_context = bool(model.published_name())
        with quietly("The stored generation config cannot be used"):
            model.network.generation_config = GenerationConfig.from_dict(settings["generation_config"])
        return model


class RemoteCode(Pretrained):
    """Loads a checkpoint of a model that comes with its own code. It fetches that code and runs it.

    It is left out of `lm_lightning.models`, so that a checkpoint cannot name it.
    """

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        trusted: dict[str, Any] = {"vocab_size": None, "fresh_weights": True, "trust_remote_code": True}
        return cls._rebuild(settings, settings | trusted)
