"""Fetch one file of a model from the Hugging Face Hub."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from lm_lightning.errors import UserError

ADVICE = {
    "tokenizer": "Give --data.tokenizer gpt2, cl100k, olmoe, bytes, bpe:N, a tiktoken name, a Hub id or a local path.",
    "model": "Give --model.name a Hub id or a local folder.",
}


def hub_file(repo: str, filename: str, what: str = "tokenizer") -> Path | None:
    """Return the local copy of a file, or None if the repository has no such file. A cached file needs no network."""
    try:
        if cached := hub.try_to_load_from_cache(repo, filename):
            return Path(cached) if isinstance(cached, str) else None  # the cache also records missing files
        # A download retries an unreachable Hub for half a minute. This request fails at once.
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
