from lm_lightning.data.readers.base import RECORDS, format_of

__all__ = ["RECORDS", "format_of"]
