"""A W&B workspace with a panel for everything that `WandbLogger` sends."""

from typing import Any

from lm_lightning.errors import UserError, import_extra, require
from lm_lightning.training.loggers.base import X_AXIS
from lm_lightning.training.loggers.wandb_session import offline_reason

# {section: {panel title: metric}}. A metric that starts with ^ is a pattern, for names that depend on the run.
CURVES = {
    "Validation": {"Bits per byte": "val/bpb", "Loss": "val/loss", "Perplexity": "val/ppl"},
    "Training": {"Bits per byte": "train/bpb", "Loss": "train/loss", "Perplexity": "train/ppl"},
    "Optimiser": {"Learning rate": "lr", "Gradient norm": "grad_norm", "Expert load": "^train/expert_load"},
    "Speed": {
        "Tokens per second": "perf/tokens_per_s",
        "Peak memory (GB)": "perf/memory_gb",
        "Share of time waiting for data": "perf/data_wait",
        "Model FLOPs utilisation": "perf/mfu",
    },
    "Validation by source": {"Bits per byte": "^val/.+/bpb$", "Loss": "^val/.+/loss$", "Perplexity": "^val/.+/ppl$"},
    "Context": {"Loss from position N to 2N - 1": "^val/position/"},
}


def build_workspace(project: str, entity: str) -> Any:
    views = import_extra("wandb_workspaces.workspaces", "dashboard")
    panels = import_extra("wandb_workspaces.reports.v2", "dashboard")

    def curve(title: str, metric: str) -> Any:
        chosen = {"metric_regex": metric} if metric.startswith("^") else {"y": [metric]}
        return panels.LinePlot(title=title, x=X_AXIS, title_x="tokens", log_y="ppl" in metric, **chosen)

    sections = {name: [curve(*panel) for panel in curves.items()] for name, curves in CURVES.items()}
    by_position = panels.CustomChart(
        query={"summaryTable": {"tableKey": "val/by_position_table"}},
        chart_name="wandb/line/v0",
        chart_fields={"x": "position", "y": "loss"},
        chart_strings={"title": "Loss by position, at the last validation"},
    )
    sections["Context"].insert(0, by_position)
    sections["Samples"] = [panels.WeavePanelSummaryTable(table_name="samples")]
    return views.Workspace(
        entity=entity,
        project=project,
        name="lm-lightning",
        sections=[views.Section(name=name, panels=content, is_open=True) for name, content in sections.items()],
        settings=views.WorkspaceSettings(x_axis=X_AXIS),
    )


def save_workspace(project: str, entity: str | None) -> str:
    """Add a saved view to the project, and return its URL. Existing views are unchanged."""
    import wandb

    import_extra("wandb_workspaces", "dashboard")
    problem = offline_reason()
    require(not problem, f"a workspace is saved on W&B's server, and {problem}")
    try:
        entity = entity or wandb.Api().default_entity
        require(entity, "your W&B account has no default user or team: pass --entity")
        return build_workspace(project, str(entity)).save().url
    except UserError:
        raise
    except Exception as error:  # the client has no common exception for the server's refusals
        raise UserError(
            f"W&B did not save the workspace in {entity}/{project}: {error}\n"
            "Check --project and --entity. A project exists only after a run has logged to it"
        ) from error
