from typing import Any

from lm_lightning.errors import require
from lm_lightning.step import packing


def run_unpacked(model: Any, ids: Any, documents: Any, alone: bool) -> Any:
    require(not model.is_sharded, "FSDP cannot run this model's conversations one by one: lower --data.seq_len")
    return vars(packing.run_unpacked(model.features, ids, documents, "alone")).values()
