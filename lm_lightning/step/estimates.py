from typing import Any


def micro_batches_to_merge(model: Any, *args: int) -> int:
    return model.costs().micro_batches_to_merge(*args)
