"""SpikeWhale: a transformer with ideas from DeepSeek-V4. Despite its name, it is not a spiking network."""

from lm_lightning.models.spikewhale.model import SpikeWhale

__all__ = ["SpikeWhale"]
