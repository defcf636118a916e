"""Probes: generated tasks that each test one ability of an architecture."""

from lm_lightning.data.probes.base import Probe
from lm_lightning.data.probes.tasks import Recall, SelectiveCopy, StateTracking

__all__ = ["Probe", "Recall", "SelectiveCopy", "StateTracking"]
