from lm_lightning.cli.main import FitCLI


def main(argv: list[str]) -> None:
    FitCLI("fit", argv).execute()
