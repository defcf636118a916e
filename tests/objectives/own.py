"""Objectives as a user would write them."""

import torch

import lm_lightning
from lm_lightning.objectives import IGNORE, Loss, Objective


class PerRow(Objective):
    """Every row weighs the same, however many of its tokens are scored."""

    monitor, higher_is_better = "val/likelihood", True

    def __init__(self, power: float = 1.0):
        self.power = power

    def __call__(self, model, batch, hidden):
        log_probs, tokens = model.log_probs(hidden, batch["targets"]), (batch["targets"] != IGNORE).sum(1)
        total, count = ((-log_probs.sum(1) / tokens.clamp(min=1)) ** self.power).sum(), (tokens > 0).sum()
        return Loss(total, count, -log_probs, {"likelihood": -total / count})


class Worst(PerRow):
    higher_is_better = False


class Unknown(PerRow):
    monitor = "val/nothing"


class Imitation(Objective):
    def __init__(self, teacher: str):
        self.path = teacher

    def setup(self, model, device):
        self.teacher = lm_lightning.load(self.path).requires_grad_(False).to(device)

    def __call__(self, model, batch, hidden):
        assert not self.teacher.training
        loss = model.next_token_loss(hidden, batch["targets"])
        with torch.no_grad():
            wanted = self.teacher.log_probs(self.teacher.states(batch), batch["targets"])
        gap = (model.log_probs(hidden, batch["targets"]) - wanted).square().sum()
        return loss._replace(total=loss.total + gap, means={"gap": gap / loss.count})
