from lm_lightning.cli.main import ScoreCLI


def validate(argv: list[str]) -> None:
    ScoreCLI("validate", argv).execute()


def test(argv: list[str]) -> None:
    ScoreCLI("test", argv).execute()
