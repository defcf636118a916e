"""`dashboard`: save a W&B workspace with a panel for each metric."""

import argparse


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lm-lightning dashboard", description="Save a W&B workspace of panels.")
    parser.add_argument("--project", required=True, help="the W&B project that the runs log to")
    parser.add_argument("--entity", help="the user or team that owns it (default: your account's)")
    args = parser.parse_args(argv)

    from lm_lightning.training.loggers.workspace import save_workspace

    print(f"Saved the workspace: {save_workspace(args.project, args.entity)}")
