import json
import re

import pytest

from lm_lightning.errors import UserError
from tests.runs import run

pytest.importorskip("wandb_workspaces")


def test_the_saved_view_plots_the_metrics_against_tokens(server, capsys):
    run("dashboard", "--project", "words")
    assert "/me/words?nw=" in capsys.readouterr().out
    (sent,) = server.views
    assert (sent["entityName"], sent["projectName"]) == ("me", "words")
    sections = json.loads(sent["spec"])["section"]["panelBankConfig"]["sections"]
    curves = [panel["config"] for section in sections for panel in section["panels"] if "xAxis" in panel["config"]]
    assert {curve["xAxis"] for curve in curves} == {"train/tokens"}
    plotted = {name for curve in curves for name in curve.get("metrics", ())}
    assert plotted >= {"val/bpb", "train/loss", "lr", "grad_norm", "perf/tokens_per_s", "perf/memory_gb"}
    assert all(name in sent["spec"] for name in ("val/by_position_table", '"samples"', "train/expert_load"))
    patterns = [curve["metricRegex"] for curve in curves if "metricRegex" in curve]
    for name in ("layers/0/output_rms", "layers/11/grad_norm", "layers/3/update_ratio", "val/wiki/bpb"):
        assert sum(bool(re.search(pattern, name)) for pattern in patterns) == 1


def test_a_refusal_names_the_project(server):
    refusal = 200, json.dumps({"errors": [{"message": "project not found"}]})
    server.fault = lambda operation: refusal if operation == "UpsertView2" else None
    with pytest.raises(UserError, match=r"team/words: .*project not found"):
        run("dashboard", "--project", "words", "--entity", "team")


def test_offline_there_is_nowhere_to_save(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    with pytest.raises(UserError, match="W&B is set to offline"):
        run("dashboard", "--project", "words")
