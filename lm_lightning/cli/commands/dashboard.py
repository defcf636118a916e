"""`dashboard`: save a W&B workspace with a panel for everything that `WandbLogger` sends."""

import argparse
from typing import Any

from lm_lightning.errors import UserError, import_extra, require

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
    "Layers (with --layer_stats)": {
        "Output RMS": "^layers/.+/output_rms$",
        "Gradient norm": "^layers/.+/grad_norm$",
        "Update ratio": "^layers/.+/update_ratio$",
    },
    "Context": {"Loss from position N to 2N - 1": "^val/position/"},
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lm-lightning dashboard", description="Save a W&B workspace of panels.")
    parser.add_argument("--project", required=True, help="the W&B project that the runs log to")
    parser.add_argument("--entity", help="the user or team that owns it (default: your account's)")
    args = parser.parse_args(argv)

    import wandb

    from lm_lightning.training.loggers.wandb_session import offline_reason

    import_extra("wandb_workspaces", "dashboard")
    problem = offline_reason()
    require(not problem, f"a workspace is saved on W&B's server, and {problem}")
    entity = args.entity
    try:
        entity = entity or wandb.Api().default_entity
        url = _workspace(args.project, entity).save().url if entity else None
    except Exception as error:  # the client has no common exception for the server's refusals
        raise UserError(
            f"W&B did not save the workspace in {entity}/{args.project}: {error}\n"
            "Check --project and --entity. A project exists only after a run has logged to it"
        ) from error
    require(entity, "your W&B account has no default user or team: pass --entity")
    print(f"Saved the workspace: {url}")


def _workspace(project: str, entity: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views

    from lm_lightning.training.loggers.base import X_AXIS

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
