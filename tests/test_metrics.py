import math

import pytest
import torch

from lm_lightning.batch import IGNORE
from lm_lightning.metrics import Loss, TextMetrics, training_sums


def test_every_number_is_a_ratio_of_sums():
    metrics = TextMetrics(["a", "b"])
    rows = [  # nats, targets, bytes, is_text: the second row has a separator and padding
        ([1.0, 2.0, 3.0], [5, 5, 5], [1, 2, 3], [True, True, True]),
        ([4.0, 10.0, 0.0], [5, 0, IGNORE], [2, 0, 0], [True, False, False]),
    ]
    for source, row in enumerate(rows):
        nats, targets, n_bytes, is_text = (torch.tensor([values]) for values in row)
        metrics.update(
            nats, {"targets": targets, "bytes": n_bytes, "is_text": is_text, "source": torch.tensor([source])}
        )
    found, ln2 = metrics.compute(), math.log(2)
    wanted = {"loss": 4, "ppl": math.exp(4), "bpb": 10 / 8 / ln2, "tokens": 5, "bytes": 8}
    wanted |= {"a/loss": 2, "a/bpb": 1 / ln2, "b/loss": 7, "b/bpb": 2 / ln2, "position/1": 2.5, "position/2": 5}
    assert {key: found[key] for key in wanted} == pytest.approx(wanted)


def test_the_bytes_of_a_target_that_is_not_scored_do_not_count():
    nats = torch.tensor([[3.0, 0.0, 0.0]])
    batch = {"targets": torch.tensor([[5, IGNORE, IGNORE]]), "bytes": torch.tensor([[2, 4, 4]])}
    batch["is_text"] = torch.ones(1, 3, dtype=torch.bool)
    metrics = TextMetrics()
    metrics.update(nats, batch)
    assert metrics.compute()["bpb"] == pytest.approx(3 / 2 / math.log(2))
    assert training_sums(Loss(nats.sum(), torch.tensor(1), nats), batch)[""].tolist() == [3, 1, 3, 2]
