"""From a name, a path or a stored state to a tokenizer."""

import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.base import STATE_VERSION, Tokenizer
from lm_lightning.tokenization.hub import hub_file
from lm_lightning.tokenization.huggingface import HuggingFaceTokenizer
from lm_lightning.tokenization.ranks import GPT2_PATTERN, RankTokenizer
from lm_lightning.tokenization.raw_bytes import ByteTokenizer
from lm_lightning.tokenization.reduced import ReducedTokenizer
from lm_lightning.tokenization.subword import byte_level_table

ALIASES = {"cl100k": "cl100k_base", "olmoe": "allenai/OLMoE-1B-7B-0125"}
END_OF_TEXT = "<|endoftext|>"
USUAL_EOS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
"""For a tokenizer that comes with no config to name its own."""
TIKTOKEN_WAIT_SECONDS = 60
# tiktoken caches GPT-2's encoder.json under the SHA-1 of its address.
GPT2_CACHE_KEY = "6c7ea1a7e38e3a7f062df639a5b80947f075ffe6"
GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"


def load_tokenizer(spec: str) -> Tokenizer:
    """Load `bytes`, `gpt2`, `cl100k`, `olmoe`, a tiktoken name, a `tokenizer.json` or its folder, or a Hub id."""
    if spec == "bytes":
        return ByteTokenizer()
    import tiktoken

    name, path = ALIASES.get(spec, spec), Path(spec).expanduser()
    require(spec.strip(), "--data.tokenizer is empty: give a name such as gpt2 or bytes, or a path")
    with _refusing(f"The tokenizer {spec} cannot be read", "Check its files, or choose another."):
        if name == "gpt2":
            return _load_gpt2()
        if name in tiktoken.list_encoding_names():
            return _load_tiktoken(name)
        if spec not in ALIASES and path.exists():
            return _load_local(path)
        require(not spec.endswith(".json") and spec[0] not in "./~", f"The tokenizer {spec} does not exist")
        return _load_huggingface(name, partial(hub_file, name))


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    """Rebuild a tokenizer from `Tokenizer.state()`. The state is only data: it names no code, file or address."""
    with _refusing("The stored tokenizer is damaged", "Use another copy of the file."):
        require(
            state["version"] <= STATE_VERSION,
            f"The stored tokenizer has format {state['version']}, from a newer release: upgrade lm-lightning",
        )
        tokenizer: Tokenizer
        match state["kind"]:
            case "bytes":
                tokenizer = ByteTokenizer()
            case "ranks":
                tokenizer = RankTokenizer.from_state(state)
            case "huggingface":
                tokenizer = HuggingFaceTokenizer.from_state(state)
            case "reduced":
                base = tokenizer_from_state(state["base"])
                tokenizer = ReducedTokenizer(base, state["used_tokens"], add_bytes=state["add_bytes"])
            case kind:
                raise ValueError(f"its kind is {kind!r}")
        if tokenizer.eos_id is not None and tokenizer.eos_id not in range(tokenizer.vocab_size):
            raise ValueError("its separator is outside its vocabulary")
        tokenizer.encode("")  # the library has its say now, and not in the middle of a run
        return tokenizer


@contextmanager
def _refusing(problem: str, remedy: str) -> Iterator[None]:
    """`tokenizers` reports a bad file with a bare Exception."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:200]
        raise UserError(f"{problem} ({reason}). {remedy}") from error


def _load_gpt2() -> Tokenizer:
    """From tiktoken's cache or else the Hub, which have the same vocabulary. tiktoken's own host is often barred."""
    default_cache = os.environ.get("DATA_GYM_CACHE_DIR", Path(tempfile.gettempdir(), "data-gym-cache"))
    data = b""
    with suppress(OSError):
        data = Path(os.environ.get("TIKTOKEN_CACHE_DIR", default_cache), GPT2_CACHE_KEY).read_bytes()
    vocab = (
        json.loads(data)
        if hashlib.sha256(data).hexdigest() == GPT2_SHA256
        else _read_json(hub_file("openai-community/gpt2", "vocab.json"))
    )
    eos_id = vocab.pop(END_OF_TEXT)
    return RankTokenizer("gpt2", GPT2_PATTERN, [*byte_level_table(vocab), b""], eos_id)


def _load_tiktoken(name: str) -> Tokenizer:
    from tiktoken import registry

    loaded: Future[dict[str, Any]] = Future()

    def load() -> None:
        try:
            loaded.set_result((registry.ENCODING_CONSTRUCTORS or {})[name]())
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, daemon=True).start()  # tiktoken downloads with no time limit
    try:
        encoding = loaded.result(TIKTOKEN_WAIT_SECONDS)
    except OSError as error:
        raise UserError(
            f"tiktoken cannot download {name} ({type(error).__name__}). Set TIKTOKEN_CACHE_DIR to a copy of its cache "
            "from a machine that can, or choose another --data.tokenizer: gpt2 needs only the Hub, and bytes nothing."
        ) from error
    table = {rank: token for token, rank in encoding["mergeable_ranks"].items()}
    specials = encoding["special_tokens"]
    tokens = [table.get(token, b"") for token in range(max(*table, *specials.values()) + 1)]
    return RankTokenizer(name, encoding["pat_str"], tokens, specials.get(END_OF_TEXT))


def _load_local(path: Path) -> Tokenizer:
    if path.is_dir():
        return _load_huggingface(str(path), lambda name: path / name if (path / name).is_file() else None)
    # A tokenizer_config.json in the folder describes tokenizer.json, and no other file.
    if path.name == "tokenizer.json":
        return _load_local(path.parent)
    return _load_huggingface(str(path), {"tokenizer.json": path}.get)


def _load_huggingface(name: str, find: Callable[[str], Path | None]) -> Tokenizer:
    from tokenizers import Tokenizer as Backend

    if file := find("tokenizer.json"):
        backend = Backend.from_str(file.read_text(encoding="utf-8-sig"))
        config = _read_json(find("tokenizer_config.json"))
        config = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        with suppress(UserError):  # no id depends on it, so it is no reason to need the network
            if template := find("chat_template.jinja"):
                config["chat_template"] = template.read_text(encoding="utf-8")
    else:
        require(
            find("merges.txt") or find("tokenizer.model"),
            f"{name} has no tokenizer.json: give the folder or Hub id of a model that comes with its tokenizer",
        )
        from transformers import AutoTokenizer

        converted = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        backend = converted.backend_tokenizer
        config = converted.special_tokens_map | {"chat_template": converted.chat_template}
    candidates = (config.get("eos_token"), *USUAL_EOS)
    eos = next((token for token in candidates if token and backend.token_to_id(token) is not None), None)
    if eos:
        backend.add_special_tokens([eos])  # a file need not say that it is special
    return HuggingFaceTokenizer(name, backend.to_str(), backend.token_to_id(eos) if eos else None, config)


def _read_json(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path else {}
