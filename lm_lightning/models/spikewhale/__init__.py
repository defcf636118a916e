"""SpikeWhale: a transformer with ideas from DeepSeek-V4. Nothing in it spikes."""

from lm_lightning.models.spikewhale.model import SpikeWhale

__all__ = ["SpikeWhale"]
