from lm_lightning.training.run.plan import BUDGETS

__all__ = ["BUDGETS"]
