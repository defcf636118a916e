"""One file of a model on the Hugging Face Hub: from the local cache if it is there, and with no long wait if not."""

from contextlib import suppress
from pathlib import Path

from lm_lightning.errors import UserError


def hub_file(repo: str, filename: str) -> Path | None:
    """The local copy of the file, or None if the repository has no such file."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        if cached := hub.try_to_load_from_cache(repo, filename):
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what is absent
        # A download keeps trying a Hub that is not there for half a minute. This asks once.
        with suppress(errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, filename))
        return Path(hub.hf_hub_download(repo, filename))
    except errors.GatedRepoError:
        raise UserError(f"{repo} is gated: accept its terms on the Hub, then log in with `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no tokenizer {repo!r}, on disk or on the Hub (a private one needs `hf auth login`). "
            "Give gpt2, cl100k, olmoe, bytes, bpe:N, a tiktoken name, a Hub id, or a tokenizer.json or its folder."
        ) from None
    except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
            return None
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise UserError(
            f"Cannot fetch the tokenizer {repo} from the Hub ({reason}). "
            "Check the network and the name, or give --data.tokenizer a local tokenizer.json, or bytes."
        ) from error
