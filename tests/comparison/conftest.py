import csv
import json

import pytest

from lm_lightning.comparison import scores
from lm_lightning.comparison.terms import Entrant
from lm_lightning.training.run.folder import RunFolder


@pytest.fixture
def ranked(tmp_path):
    """Standings from made-up runs, given as {name: [final BPB of each seed, or None if it did not finish]}."""

    def folder(path, bpb, more):
        run = RunFolder(path)
        path.mkdir()
        if bpb is not None:
            sizes = {"parameters/total": 2000, "perf/tokens_per_s": 500.0, "perf/memory_gb": 0.5}
            run.result.write_text(json.dumps({"val/bpb": bpb} | sizes | more))
            with run.metrics.open("w", newline="") as file:
                csv.writer(file).writerows(
                    [
                        ["step", "train/tokens", "perf/flops", "perf/train_seconds", "train/bpb", "val/bpb"],
                        [1, 100, 1e6, 1.0, bpb + 2, ""],
                        [2, 200, "", "", "", bpb + 1],
                        [4, 400, 4e6, 7.0, bpb, bpb],
                    ]
                )
        return run

    def rank(finals, more=None):
        return scores.rank(
            [
                (
                    Entrant(name, "", {"sample_tokens": 0}, False, "bytes", True),
                    [folder(tmp_path / f"{place}-{seed}", bpb, more or {}) for seed, bpb in enumerate(values)],
                )
                for place, (name, values) in enumerate(finals.items())
            ]
        )

    return rank
