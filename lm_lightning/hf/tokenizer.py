"""Export a tokenizer: as a stock `transformers` one where possible, else wrapped in `LmLightningTokenizer`."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizer

from lm_lightning.hf.card import without_paths
from lm_lightning.tokenization import Tokenizer, tokenizer_from_state
from lm_lightning.tokenization.base import END_OF_TEXT
from lm_lightning.tokenization.bpe import printed
from lm_lightning.tokenization.chat import ChatTemplate
from lm_lightning.tokenization.huggingface import unpack

STATE_FILE = "lm_lightning_tokenizer.json"
PROBE = "IT'S the (first) of 1000 words:\n\n    cafe\u0301, 世界.\n"


class LmLightningTokenizer(PreTrainedTokenizer):
    """Gives the same ids as its `tokenizer` attribute, after BOS if it has one. It pads on the left with EOS.

    Args:
        state_file: The JSON file with the tokenizer's state, or the tokenizer itself.
    """

    vocab_files_names = {"state_file": STATE_FILE}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012
    padding_side = "left"

    def __init__(self, state_file: str | Tokenizer, **kwargs: Any) -> None:
        if isinstance(state_file, Tokenizer):
            self.tokenizer = state_file
        else:
            self.tokenizer = tokenizer_from_state(json.loads(Path(state_file).read_bytes()))
        # transformers needs a distinct string for each id. No printed token has a space, so "<id N>" is unique.
        self._ids = {} if self.tokenizer.eos_id is None else {END_OF_TEXT: self.tokenizer.eos_id}
        separators = dict.fromkeys(["eos_token", "pad_token"], END_OF_TEXT) if self._ids else {}
        for token in range(self.tokenizer.vocab_size):
            if token != self.tokenizer.eos_id:
                string = printed(self.tokenizer.token_bytes(token))
                self._ids[string if string and string not in self._ids else f"<id {token}>"] = token
        self._strings = {token: string for string, token in self._ids.items()}
        super().__init__(**separators | {"split_special_tokens": True} | kwargs)

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.vocab_size

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self.added_tokens_encoder

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return [self._strings[token] for token in self.tokenizer.encode(text)]

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        bos = [] if self.tokenizer.bos_id is None else [self.tokenizer.bos_id]
        return bos + token_ids_0 + (token_ids_1 or [])

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._strings.get(index, "")

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        parts: list[str] = []
        ids: list[int] = []
        for token in tokens:
            if token in self._added_tokens_encoder:
                parts, ids = [*parts, self.tokenizer.decode(ids), token], []
            elif token:
                ids.append(self._ids[token])
        return "".join(parts) + self.tokenizer.decode(ids)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{STATE_FILE}" if filename_prefix else STATE_FILE)
        path.write_text(json.dumps(_unnamed(self.tokenizer.state())))
        return (str(path),)


def _unnamed(state: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer's state without the folder that it was loaded from. A reduced one has its base's state inside."""
    cleaned = {key: _unnamed(value) if key == "base" else value for key, value in state.items()}
    if "name" in state:
        cleaned["name"] = without_paths(state["name"])
    return cleaned


def write_tokenizer(ours: Tokenizer, folder: Path, for_stock_model: bool) -> Any:
    """Write the tokenizer's files, and return it as a `transformers` object."""
    tokenizer = ours.as_transformers if for_stock_model or ours.chat_template else None
    if tokenizer is None:
        tokenizer = LmLightningTokenizer(ours, split_special_tokens=not ours.chat_template)
    tokenizer.save_pretrained(folder)
    if ours.archive and not isinstance(tokenizer, LmLightningTokenizer):
        unpack(ours.archive, folder)  # for tokenizer.model, which `save_pretrained` leaves out

    # Use the spellings that transformers 4 also accepts, because some tools pin that version.
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if ours.chat_template:
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)  # the one template holds any variant
        (folder / "chat_template.jinja").write_text(ours.chat_template, encoding="utf-8", newline="")
        config["chat_template"] = ours.chat_template  # for tools that do not read that file
        for end in ChatTemplate(ours).stop_ids[:1]:  # some tools stop only at the tokenizer's own end token
            config["eos_token"] = tokenizer.convert_ids_to_tokens(end)
    file.write_text(json.dumps(config, indent=2) + "\n")
    return tokenizer


def auto_tokenizer_agrees(tokenizer: Any, folder: Path) -> bool:
    """For some families, AutoTokenizer picks the class by the model's type and ignores the one that is named."""
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        return False
    if isinstance(tokenizer, LmLightningTokenizer):
        return isinstance(found, LmLightningTokenizer)
    return found.encode(PROBE) == tokenizer.encode(PROBE)
