"""Wraps any `Tokenizer` as a `transformers` tokenizer."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizer

from lm_lightning.tokenization import Tokenizer, tokenizer_from_state
from lm_lightning.tokenization.base import END_OF_TEXT
from lm_lightning.tokenization.byte_level import printed

STATE_FILE = "lm_lightning_tokenizer.json"


class LmLightningTokenizer(PreTrainedTokenizer):
    """Gives the same ids as its `tokenizer` attribute, after BOS if it has one. It pads on the left with EOS.

    Args:
        state_file: The JSON file with the tokenizer's state, or the tokenizer itself.
    """

    vocab_files_names = {"state_file": STATE_FILE}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012
    padding_side = "left"

    def __init__(self, state_file: str | Tokenizer, **kwargs: Any) -> None:
        self.tokenizer = (
            state_file
            if isinstance(state_file, Tokenizer)
            else tokenizer_from_state(json.loads(Path(state_file).read_bytes()))
        )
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
        path.write_text(json.dumps(self.tokenizer.state()))
        return (str(path),)
