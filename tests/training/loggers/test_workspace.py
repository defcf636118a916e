import json
from types import SimpleNamespace

import pytest

from lm_lightning.__main__ import run
from lm_lightning.errors import UserError
from lm_lightning.training.loggers import workspace
from tests.training.loggers.offline_wandb import confined

pytest.importorskip("wandb_workspaces")


@pytest.fixture
def env(tmp_path):
    with confined(tmp_path) as patch:
        yield patch


def serve(env, answer):
    """Stands in for the client's one call to the server."""
    service = SimpleNamespace(execute_graphql=answer, app_url="http://127.0.0.1/")
    env.setattr("wandb.Api", lambda: SimpleNamespace(default_entity="me", _service_api=service))
    env.setattr(workspace, "login_problem", lambda: None)


def test_the_saved_view_plots_the_metrics_against_tokens(env, capsys):
    sent = {}

    def answer(query, variables):
        sent.update(variables)
        return {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}

    serve(env, answer)
    run(["dashboard", "--project", "words"])
    assert "/me/words?nw=" in capsys.readouterr().out
    assert (sent["entityName"], sent["projectName"]) == ("me", "words")
    sections = json.loads(sent["spec"])["section"]["panelBankConfig"]["sections"]
    curves = [panel["config"] for section in sections for panel in section["panels"] if "xAxis" in panel["config"]]
    assert {curve["xAxis"] for curve in curves} == {"train/tokens"}
    plotted = {name for curve in curves for name in curve.get("metrics", ())}
    assert plotted >= {"val/bpb", "train/loss", "lr", "grad_norm", "perf/tokens_per_s", "perf/memory_gb"}
    assert all(name in sent["spec"] for name in ("val/by_position_table", '"samples"', "train/expert_load"))


def test_a_refusal_names_the_project(env):
    def answer(query, variables):
        raise RuntimeError("project not found")

    serve(env, answer)
    with pytest.raises(UserError, match="team/words: project not found"):
        run(["dashboard", "--project", "words", "--entity", "team"])


def test_offline_there_is_nowhere_to_save(env):
    with pytest.raises(UserError, match="W&B is set to offline"):
        run(["dashboard", "--project", "words"])
