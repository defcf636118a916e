"""The check that the text which a command is about to score was not trained on."""

import logging

from lm_lightning.data import state
from lm_lightning.data.base import Corpus
from lm_lightning.data.scoring.held_out import Split
from lm_lightning.data.scoring.trained import NOTABLE_SHARE, TrainedText
from lm_lightning.errors import printable, require

log = logging.getLogger(__name__)

REFUSED_SHARE = 0.2
ANYWAY = "To score it anyway, pass --allow_trained_text true"


def check_held_out(corpus: Corpus, split: Split, trained: TrainedText, *, allow: bool = False) -> float | None:
    """Refuse a split that was trained on, unless `allow` is set. Return the share that was, or None if unknown."""
    parts = []  # the name, the trained share and the size of each source's text
    if exchanges := list(corpus.exchanges(split)):
        parts.append((corpus.name, trained.share_of_exchanges(exchanges), len(exchanges)))
    sources = zip(corpus.text.names, corpus.collections, corpus.text.scored(split), strict=True)
    for name, collection, held_out in sources:
        given = collection.source.validation_path if split == "validation" else None
        parts.append((given or collection.where, trained.share_of_documents(held_out.sample()), held_out.bytes))
        # Of a source without fingerprints, only the text that its run held out is known not to have been trained on.
        identity = state.identity(collection)
        runs = [each for each in trained.unread if each["name"] == name or each["identity"] == identity]
        same_text = {held_out.digest, state.recipe(identity, corpus.min_chars, corpus.val_bytes)}
        if held_out.carved and any(each["held_out"] not in same_text for each in runs):
            problem = f"An earlier run held out other text of {collection.where}, so this may have been trained on"
            require(allow, f"{problem}: restore its files and --data.val_bytes, or score other text.\n{ANYWAY}")
            log.warning(printable(f"{problem}."))

    for where, share, _ in parts:
        problem = f"About {share or 0:.0%} of the {split} text of {where} is also training text of these weights"
        require(allow or not is_refused(share), f"{problem}: give other {split} text.\n{ANYWAY}")
    found = sum((share or 0) * size for _, share, size in parts) / max(sum(size for _, _, size in parts), 1)
    is_known = parts and all(share is not None for _, share, _ in parts)
    return found if is_known or found > NOTABLE_SHARE else None


def is_refused(share: float | None) -> bool:
    return share is not None and share > REFUSED_SHARE


def mark(share: float | None) -> str | None:
    """The warning that goes with a score, if a notable share of its text was trained on."""
    if share is None or share <= NOTABLE_SHARE:
        return None
    return f"This is not a held-out score: about {share:.0%} of its text was trained on."
