"""`dashboard`: save a laid-out W&B workspace."""

import argparse


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lm-lightning dashboard", description="Save a laid-out W&B workspace.")
    parser.add_argument("--project", required=True, help="the W&B project that the runs log to")
    parser.add_argument("--entity", help="the user or team that owns it (default: your own default)")
    args = parser.parse_args(argv)

    from lm_lightning.training.loggers.workspace import save_workspace

    print(f"Saved the workspace: {save_workspace(args.project, args.entity)}")
