"""Checks that the text which `validate` or `test` is about to score was not trained on."""

import copy
import glob
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_lightning.data import state
from lm_lightning.data.base import Corpus
from lm_lightning.data.corpora.chat import Chat
from lm_lightning.data.corpora.local_text import LocalText
from lm_lightning.data.corpora.mixed import MixedStream
from lm_lightning.data.corpora.wikitext import WikiText
from lm_lightning.data.scoring.held_out import HeldOut, Split, hold_out
from lm_lightning.data.scoring.overlap import NOTABLE_SHARE, file_key, recorded_share
from lm_lightning.data.sources.collection import Collection
from lm_lightning.errors import UserError, printable, require

log = logging.getLogger(__name__)

REFUSED_SHARE = 0.2
LOCAL_CORPORA: dict[str, type[Corpus]] = {cls.__name__: cls for cls in (LocalText, MixedStream, WikiText)}


def check_held_out(
    corpus: Corpus, split: Split, checkpoint: dict[str, Any], config: dict[str, Any] | None, *, allow: bool = False
) -> float | None:
    """Refuse to score text that a checkpoint's run trained on. Call it before the corpus reads anything.

    A corpus that turns out to be the run's own is switched to the run's rules, so that it holds out the same text.

    Args:
        corpus: The corpus to score.
        split: The split to score.
        checkpoint: The loaded checkpoint.
        config: The `class_path` and `init_args` of the run's corpus. Needed only for a checkpoint without fingerprints.
        allow: Warn, and do not refuse.

    Returns:
        The share of the scored text that was found in the run's training text, or None if that is not known.
    """
    saved = next((value for value in checkpoint.values() if _is_data_state(value)), None)
    if saved is not None and isinstance(corpus, Chat):
        return _check_prompts(corpus, split, saved, allow)
    if saved is None or not corpus.sources():
        return None
    _follow_rules_of_own_run(corpus, saved)
    sources = state.text_sources(saved)
    records = [source["trained"] for source in sources if "trained" in source] or _read_again(saved, config, corpus)
    knows_all = len(records) == len(sources) and all(record["complete"] for record in records)
    trained_files = {file for record in records for file in record["files"]}

    shares = []
    texts = corpus.text.scored(split)
    for name, collection, held_out in zip(corpus.source_names, corpus.collections, texts, strict=True):
        scored = f"the {split} text of {collection.where}"
        share = min(1.0, sum(recorded_share(held_out, record) for record in records))
        shares_files = _has_any(collection, "train" if held_out.carved else split, trained_files)
        related = shares_files or any(
            each["name"] == name or each["revision"] == collection.version for each in sources
        )
        problem = None
        if _is_own_source(collection, saved):
            val_bytes = saved["settings"]["val_bytes"]
            if held_out.carved and not _is_within(held_out, hold_out(collection, split, val_bytes)):
                problem = (
                    f"With this --data.val_bytes, {scored} includes text that the run trained on: "
                    f"pass --data.val_bytes {val_bytes or 'null'}, as the run did"
                )
        elif share > REFUSED_SHARE:
            problem = f"The run trained on about {share:.0%} of {scored}: score other text"
        elif shares_files and not held_out.carved:
            problem = f"The run trained on a file of {scored}: score other text"
        elif held_out.carved and related and not knows_all:
            problem = (
                f"The text or the options of {collection.where} differ from the run's, so its {split} text may have "
                "been trained on: restore them, or give text that the run never saw (--data.validation_path)"
            )
        if problem:
            require(allow, f"{problem}. To score it anyway, pass --allow_trained_text true")
            log.warning(printable(f"{problem}. This is not a held-out score."))
        elif share > NOTABLE_SHARE:
            log.warning(printable(f"The run trained on about {share:.0%} of {scored}, so this score is too good."))
        shares.append(share * held_out.bytes)
    return sum(shares) / sum(held_out.bytes for held_out in texts) if records else None


def _check_prompts(corpus: Chat, split: Split, saved: dict[str, Any], allow: bool) -> float | None:
    share = corpus.trained_share(split, saved)
    if share and share > NOTABLE_SHARE:
        problem = f"The run trained on the prompts of about {share:.0%} of these {split} conversations"
        require(allow or share <= REFUSED_SHARE, f"{problem}. To score them anyway, pass --allow_trained_text true")
        log.warning(f"{problem}, so this score is too good.")
    return share


def _is_data_state(value: Any) -> bool:
    """Lightning files a data module's state under its class name, which may be any corpus's."""
    return isinstance(value, dict) and value.keys() >= {"version", "settings", "sources"}


def _follow_rules_of_own_run(corpus: Corpus, saved: dict[str, Any]) -> None:
    if corpus.rules == saved["version"]:
        return
    only_rules = {"version": saved["version"], "sources": []}
    trial = copy.copy(corpus)
    trial.pin(only_rules)
    with suppress(UserError):  # text that the older rules cannot open is not the run's
        if any(_is_own_source(collection, saved) for collection in trial.collections):
            corpus.pin(only_rules)


def _is_own_source(collection: Collection, saved: dict[str, Any]) -> bool:
    """Whether the run read the same files, and chose the same text from them."""
    identities = [(source["revision"], source["selection"]) for source in state.text_sources(saved)]
    same_filter = collection.min_chars == saved["settings"]["min_chars"]
    return same_filter and (collection.version, state.selection(collection)) in identities


def _is_within(scored: HeldOut, held_out: HeldOut) -> bool:
    """Whether each scored document is one that the run held out, or the end of one."""
    documents = set(held_out.documents())
    return all(text in documents or any(each.endswith(text) for each in documents) for text in scored.documents())


def _has_any(collection: Collection, split: str, trained_files: set[str]) -> bool:
    files = [] if collection.streamed else collection.files[split]
    return any(file_key(span.version) in trained_files for file in files for span in collection.spans(file)[:1])


def _read_again(saved: dict[str, Any], config: dict[str, Any] | None, scored: Corpus) -> list[dict[str, Any]]:
    """Make the records that an older checkpoint lacks, if its training text is still where its config says."""
    package, _, name = (config or {}).get("class_path", "").rpartition(".")
    is_local = not any(source["streamed"] for source in state.text_sources(saved))
    if not (config and is_local and package.startswith("lm_lightning.data") and name in LOCAL_CORPORA):
        return []
    with suppress(UserError):
        trained = LOCAL_CORPORA[name](**config["init_args"] | {"cache_dir": str(scored.cache.folder)})
        trained.pin(saved)
        paths = [Path(source.path).expanduser() for source in trained.sources()]
        # A path that has gone would be taken for a Hub id, and looked up there.
        is_there = all(path.exists() or glob.has_magic(str(path)) for path in paths)
        if is_there and all(_is_own_source(collection, saved) for collection in trained.collections):
            return [sample.record for sample in trained.text.samples if sample]
    return []
