"""For a fork server to preload. It parses the package once, so that each run need not do so for its digests."""

from lm_lightning.training.run.source import source_digests

CLASSES = {"model": "models.GCLM", "objective": "objectives.NextToken", "data": "data.LocalText"}
source_digests({section: {"class_path": f"lm_lightning.{name}"} for section, name in CLASSES.items()})
