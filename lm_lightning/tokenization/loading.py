"""Load a tokenizer from a name, a path, the Hub or a stored state."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import tiktoken
from huggingface_hub import errors
from tokenizers import Tokenizer as Backend

from lm_lightning import migrate
from lm_lightning.errors import UserError, explained, require
from lm_lightning.tokenization.base import END_OF_TEXT, STATE_VERSION, Tokenizer
from lm_lightning.tokenization.bpe import GPT2_PATTERN, RankTokenizer, byte_level_table
from lm_lightning.tokenization.huggingface import HuggingFaceTokenizer, id_rules, keeps_spaces, pack
from lm_lightning.tokenization.plain import ByteTokenizer, SymbolTokenizer
from lm_lightning.tokenization.reduced import ReducedTokenizer

ALIASES = {"cl100k": "cl100k_base", "olmoe": "allenai/OLMoE-1B-7B-0125"}
USUAL_EOS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
"""The separator of a tokenizer whose config names none."""
OPTIONAL_FILES = (
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.model",
)
NOT_ARGUMENTS = ("version", "kind", "digest")
ADVICE = {
    "tokenizer": "Give --data.tokenizer gpt2, cl100k, olmoe, bytes, bpe:N, a tiktoken name, a Hub id or a local path.",
    "model": "Give --model.name a Hub id or a local folder.",
}


def load_tokenizer(spec: str) -> Tokenizer:
    """Load `bytes`, `gpt2`, `cl100k`, `olmoe`, a tiktoken name, a `tokenizer.json` or its folder, or a Hub id."""
    if spec == "bytes":
        return ByteTokenizer()
    name, path = ALIASES.get(spec, spec), Path(spec).expanduser()
    require(spec.strip(), "--data.tokenizer is empty: give a name such as gpt2 or bytes, or a path")
    # `tokenizers` reports a bad file with a bare Exception.
    with explained(f"The tokenizer {spec} cannot be read, so check its files or choose another", Exception):
        if name == "gpt2":
            return _load_gpt2()
        if name in tiktoken.list_encoding_names():
            return _load_tiktoken(name)
        if spec not in ALIASES and path.exists():
            # A tokenizer_config.json describes the tokenizer.json beside it, and no other file.
            return _load_huggingface(str(path.parent if path.name == "tokenizer.json" else path))
        require(not spec.endswith(".json") and spec[0] not in "./~", f"The tokenizer {spec} does not exist")
        return _load_huggingface(name)


def load_model_tokenizer(name: str, model_vocab_size: int, trust_remote_code: bool) -> Tokenizer:
    """Load the tokenizer, of any kind, that comes with the pretrained model in a folder or on the Hub."""
    with explained(f"The tokenizer of {name} cannot be read, so check its files", Exception):
        return _load_huggingface(name, model_vocab_size, trust_remote_code)


def tokenizer_from_state(state: dict[str, Any]) -> Tokenizer:
    """Rebuild a tokenizer from `Tokenizer.state()`. Nothing in the state is run or fetched."""
    with explained("The stored tokenizer is damaged, so use another copy of the file", Exception):
        require(
            state["version"] <= STATE_VERSION,
            f"The stored tokenizer has format {state['version']}, from a newer release: upgrade lm-lightning",
        )
        tokenizer: Tokenizer
        arguments = {key: value for key, value in migrate.tokenizer(state).items() if key not in NOT_ARGUMENTS}
        chat_template, new_tokens = arguments.pop("chat_template", None), arguments.pop("new_tokens", ())
        match state["kind"]:
            case "bytes":
                tokenizer = ByteTokenizer()
            case "symbols":
                tokenizer = SymbolTokenizer(**arguments)
            case "ranks":
                tokenizer = RankTokenizer.from_state(state)
            case "huggingface" | "transformers":
                tokenizer = HuggingFaceTokenizer(**arguments)
            case "reduced":
                base = tokenizer_from_state(state["base"])
                tokenizer = ReducedTokenizer(base, state["used_tokens"], add_bytes=state["add_bytes"])
            case kind:
                raise ValueError(f"its kind is {kind!r}")
        if tokenizer.eos_id is not None and tokenizer.eos_id not in range(tokenizer.vocab_size):
            raise ValueError("its separator is outside its vocabulary")
        tokenizer.chat_template, tokenizer.new_tokens = chat_template, new_tokens
        tokenizer.encode("")  # so that a damaged state fails here, and not in the middle of a run
        return tokenizer


def _load_gpt2() -> Tokenizer:
    """Try the Hub before tiktoken, because firewalls often block tiktoken's host. Both have the same vocabulary."""
    try:
        vocab = _read_json(hub_file("openai-community/gpt2", "vocab.json"))
    except UserError:
        with suppress(UserError):
            return _load_tiktoken("gpt2")
        raise
    eos_id = vocab.pop(END_OF_TEXT)
    return RankTokenizer("gpt2", GPT2_PATTERN, [*byte_level_table(vocab), b""], eos_id)


def _load_tiktoken(name: str) -> Tokenizer:
    try:
        encoding = tiktoken.get_encoding(name)
    except OSError as error:
        raise UserError(
            f"tiktoken cannot download {name} ({type(error).__name__}). Set TIKTOKEN_CACHE_DIR to a copy of its cache "
            "from a machine that can, or choose another --data.tokenizer: gpt2 needs only the Hub, and bytes nothing."
        ) from error
    table = {rank: token for token, rank in encoding._mergeable_ranks.items()}
    tokens = [table.get(token, b"") for token in range(encoding.n_vocab)]
    return RankTokenizer(name, encoding._pat_str, tokens, encoding._special_tokens.get(END_OF_TEXT))


def _load_huggingface(name: str, model_vocab_size: int | None = None, trust_remote_code: bool = False) -> Tokenizer:
    """Load a JSON file, a folder or a Hub id. With a config, `transformers` decides what the tokenizer is."""
    files = _find_files(name)
    config = _read_json(files.get("tokenizer_config.json"))
    file = files.get("tokenizer.json")
    plain = Backend.from_str(file.read_text(encoding="utf-8-sig")) if file else None
    names_a_class = "tokenizer_class" in config or {"config.json", "tokenizer_config.json"} <= files.keys()
    needs_untrusted_code = "auto_map" in config and not trust_remote_code
    if plain and (needs_untrusted_code or not names_a_class):
        config = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        if template := files.get("chat_template.jinja"):
            config["chat_template"] = template.read_text(encoding="utf-8")
        eos_id = _mark_eos(plain, config.get("eos_token"))
        bos_id = _added_bos(plain.encode("a").ids, plain.encode("a", add_special_tokens=False).ids)
        return HuggingFaceTokenizer(name, eos_id, bos_id, None, model_vocab_size, plain.to_str(), extras=config)

    require(
        plain or config or _find(name, "merges.txt") or "tokenizer.model" in files,
        f"{name} has no tokenizer.json: give the folder or Hub id of a model that comes with its tokenizer",
    )
    library = _auto_tokenizer(name, trust_remote_code, local_files_only=bool(plain))
    archive = pack(library, files.get("tokenizer.model"))
    bos_id = _added_bos(library.encode("a"), library.encode("a", add_special_tokens=False))
    definition = library.backend_tokenizer.to_str() if library.is_fast else ""
    if model_vocab_size and not (definition and keeps_spaces(json.loads(definition))):
        eos_id = library.sep_token_id if library.eos_token_id is None else library.eos_token_id
        return HuggingFaceTokenizer(name, eos_id, bos_id, archive, model_vocab_size)
    require(definition, f"The tokenizer {name} is written in Python, and works only with its own pretrained model")

    backend = Backend.from_str(definition)
    eos_id = _mark_eos(backend, library.eos_token)
    same_eos = plain and _mark_eos(plain, library.eos_token) == eos_id
    if plain and same_eos and id_rules(plain.to_str()) == id_rules(backend.to_str()):
        backend = plain  # the fingerprint, which keys the token caches, then does not depend on transformers' version
    return HuggingFaceTokenizer(name, eos_id, bos_id, archive, model_vocab_size, backend.to_str())


def _find_files(name: str) -> dict[str, Path]:
    if Path(name).is_file():
        return {"tokenizer.json": Path(name)}
    files = {filename: _find(name, filename) for filename in ("tokenizer.json", "tokenizer_config.json")}
    for filename in OPTIONAL_FILES:
        with suppress(UserError):  # a cached tokenizer works with no network, even if this file was never fetched
            files[filename] = _find(name, filename)
    return {filename: path for filename, path in files.items() if path}


def _find(name: str, filename: str) -> Path | None:
    if not Path(name).is_dir():
        return hub_file(name, filename)
    return Path(name, filename) if Path(name, filename).is_file() else None


def hub_file(repo: str, filename: str, what: str = "tokenizer") -> Path | None:
    """The local copy of a file on the Hub, or None if the repository lacks it. A cached file needs no network."""
    try:
        if cached := hub.try_to_load_from_cache(repo, filename):
            return Path(cached) if isinstance(cached, str) else None  # the cache also records missing files
        # A download retries an unreachable Hub for half a minute, for each file. This request fails at once.
        with suppress(errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, filename))
        return Path(hub.hf_hub_download(repo, filename))
    except errors.GatedRepoError:
        raise UserError(f"{repo} is gated: accept its terms on the Hub, then log in with `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no {what} {repo!r}, on disk or on the Hub (a private one needs `hf auth login`). {ADVICE[what]}"
        ) from None
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
            return None
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        subject = repo if what == "model" else f"the {what} {repo}"
        raise UserError(f"Cannot fetch {subject} from the Hub ({reason}). Check the network. {ADVICE[what]}") from error


def _auto_tokenizer(name: str, trust_remote_code: bool, local_files_only: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    library = AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, local_files_only=local_files_only
    )
    # Without its vocabulary files, a tokenizer class builds an empty vocabulary and raises no error.
    require(len(library) > len(library.all_special_ids) + 1, f"{name} has no tokenizer.json or other vocabulary file")
    if type(library).__module__.startswith("transformers."):
        return library
    require(
        library.is_fast,
        f"The tokenizer of {name} is custom Python code, which a checkpoint cannot hold: give it a tokenizer.json",
    )
    roles = library.special_tokens_map
    return PreTrainedTokenizerFast(
        tokenizer_object=library.backend_tokenizer, chat_template=library.chat_template, **roles
    )


def _mark_eos(backend: Any, named: str | None) -> int | None:
    """Find the end token and return its id. It is marked as special, which a `tokenizer.json` need not do."""
    for token in (named, *USUAL_EOS):
        if token and backend.token_to_id(token) is not None:
            backend.add_special_tokens([token])
            return backend.token_to_id(token)
    return None


def _added_bos(with_template: list[int], bare: list[int]) -> int | None:
    """The first id that the tokenizer's template puts before a text, given the text's ids with and without it."""
    return with_template[0] if with_template and with_template[:1] != bare[:1] else None


def _read_json(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path else {}
