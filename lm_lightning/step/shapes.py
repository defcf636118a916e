from lm_lightning.errors import UserError


class SizeError(UserError):
    """An architecture cannot be given a size."""
