"""Wraps any `LanguageModel` as a `transformers` causal model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from lm_lightning import migrate
from lm_lightning.checkpoint import rebuild
from lm_lightning.errors import require
from lm_lightning.inference.decoder import BatchDecoder, context_window
from lm_lightning.models import LanguageModel
from lm_lightning.step.weights import tied_names


class LmLightningConfig(PreTrainedConfig):
    """`description` is the checkpoint's description without the tokenizer. The other values are for tools to read."""

    model_type = "lm_lightning"

    description: dict | None = None
    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True  # lets the library tie whatever the model itself ties
    use_cache: bool = False  # turns off the library's cache; `generate` uses the model's own


class LmLightningForCausalLM(PreTrainedModel, GenerationMixin):
    """Holds the `LanguageModel` as `model`.

    Args:
        config: Which model to build.
        model: A built model, or your own class or its dotted name. Without it, only this package's classes load.
    """

    config_class = LmLightningConfig
    base_model_prefix = "model"
    _is_stateful = True  # the library then refuses assisted decoding, which scores several new tokens at once

    def __init__(
        self, config: LmLightningConfig, model: str | type[LanguageModel] | LanguageModel | None = None
    ) -> None:
        super().__init__(config)
        if not isinstance(model, LanguageModel):
            require(config.description, f"the config of {config.name_or_path} describes no model: export it again")
            stored = {migrate.KEY: {**(config.description or {}), "tokenizer": None}}
            with torch.device("cpu"):  # the library builds on the meta device, where a constructor cannot compute
                model = rebuild(migrate.checkpoint(stored, config.name_or_path)[migrate.KEY], model)
        self.model = model
        self._tied_weights_keys = tied_names(self.state_dict())
        self._constants = dict(self.named_non_persistent_buffers())
        self.post_init()

    def initialize_weights(self) -> None:
        """Restore the non-persistent buffers, which loading empties. The constructor has initialised the rest."""
        for name, value in self._constants.items():
            self.get_buffer(name).copy_(value)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: Any,
        *,
        model: str | type[LanguageModel] | None = None,
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Any:
        # As a keyword, `model` would also end up in the generation config.
        result: Any = super().from_pretrained(pretrained_model_name_or_path, model, output_loading_info=True, **kwargs)
        loaded, info = result
        wrong = sorted(map(str, {*info["missing_keys"], *info["unexpected_keys"], *info["mismatched_keys"]}))
        require(not wrong, f"the folder's weights do not fit {type(loaded.model).__name__}: {', '.join(wrong[:3])}")
        return (loaded, info) if output_loading_info else loaded

    def get_output_embeddings(self) -> nn.Module:
        return self.model.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        decoders: dict[int, BatchDecoder] | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> CausalLMOutput | tuple[Tensor, ...]:
        """Compute logits as if each row had only its unmasked tokens. With `decoders`, only the next token's."""
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if decoders is not None:
            return CausalLMOutput(logits=self._next_logits(input_ids, real, decoders)[:, None])

        # Our models take no mask, but they are causal: padding that is moved to the end of its row changes nothing.
        order = (~real).argsort(dim=1, stable=True)
        hidden = self.model.features(input_ids.gather(1, order)).hidden
        logits = self.model.logits(hidden.take_along_dim(order.argsort(1)[..., None], 1))
        loss: Any = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        output = CausalLMOutput(loss=loss, logits=logits)
        return output.to_tuple() if return_dict is False else output

    def _next_logits(self, ids: Tensor, real: Tensor, decoders: dict[int, BatchDecoder]) -> Tensor:
        """Rows with the same amount of padding share a decoder."""
        padding = (~real).sum(1)
        rows, logits = [], []
        for amount in padding.unique().tolist():
            group = (padding == amount).nonzero()[:, 0]
            decoder = decoders.setdefault(amount, BatchDecoder(self.model, context_window(self.model)))
            logits.append(decoder.next_logits(ids[group][real[group]].view(len(group), -1)))
            rows.append(group)
        return torch.cat(logits)[torch.cat(rows).argsort()]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, decoders={}, **kwargs | {"use_cache": False})

    def prepare_inputs_for_generation(self, input_ids: Tensor, *_: Any, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": kwargs.get("attention_mask"), "decoders": kwargs["decoders"]}
