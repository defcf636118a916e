"""The check that the text which a command is about to score was not trained on."""

import logging

from lm_lightning.data.base import Corpus
from lm_lightning.data.fingerprints import NOTABLE_SHARE, TrainedText
from lm_lightning.data.windows import Split
from lm_lightning.errors import printable, require

log = logging.getLogger(__name__)

REFUSED_SHARE = 0.2
TRAINED = "is also training text of these weights, or of their teacher"
ANYWAY = "To score it anyway, pass --allow_trained_text true"


def check_held_out(corpus: Corpus, split: Split, trained: TrainedText, *, allow: bool = False) -> float | None:
    """Refuse a split that was trained on, unless `allow` is set. Return the share that was, or None if unknown.

    The validation sets are checked along with the validation split, and do not count in the share.
    """
    if split == "validation":
        _check_sets(corpus, trained, allow)
    overlaps = corpus.text.overlaps(split, trained)
    for where, share, _, is_doubtful in overlaps:
        if is_doubtful:
            problem = f"An earlier run held out other text of {where}, so this may have been trained on"
            require(allow, f"{problem}: restore its files and --data.val_bytes, or score other text.\n{ANYWAY}")
            log.warning(printable(f"{problem}."))
        if is_refused(share):
            problem = f"About {share:.0%} of the {split} text of {where} {TRAINED}"
            require(allow, f"{problem}: give other {split} text.\n{ANYWAY}")

    size = sum(each.size for each in overlaps)
    found = sum((each.share or 0) * each.size for each in overlaps) / max(size, 1)
    is_known = overlaps and all(each.share is not None for each in overlaps)
    return found if is_known or found > NOTABLE_SHARE else None


def set_shares(corpus: Corpus, trained: TrainedText) -> dict[str, float]:
    """The share of each validation set that is known to be trained on."""
    return {name: trained.share_of_documents(each.text.sample()) or 0 for name, each in corpus.validation_sets.items()}


def _check_sets(corpus: Corpus, trained: TrainedText, allow: bool) -> None:
    for name, share in set_shares(corpus, trained).items():
        problem = f"About {share:.0%} of the validation set {name} {TRAINED}"
        require(allow or not is_refused(share), f"{problem}: remove the copy, or give other text.\n{ANYWAY}")
        if share > NOTABLE_SHARE:
            log.warning(f"{problem}. So val/{name}/bpb is not a held-out score.")


def is_refused(share: float | None) -> bool:
    return share is not None and share > REFUSED_SHARE


def mark(share: float | None) -> str | None:
    """The warning that goes with a score, if a notable share of its text was trained on."""
    if share is None or share <= NOTABLE_SHARE:
        return None
    return f"This is not a held-out score: about {share:.0%} of its text was trained on."
