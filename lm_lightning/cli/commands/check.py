"""The `check` command: test a config's model for common faults, and print one line for each check."""

from lm_lightning.checks import run_checks
from lm_lightning.cli.building import build
from lm_lightning.cli.options import parse, run_parser
from lm_lightning.errors import require


def main(argv: list[str]) -> None:
    config = parse(run_parser("check", "Test a config's model for leaks, dead parameters and other faults."), argv)
    model, _ = build(config)
    print(f"{type(model).__name__}, {model.parameter_counts()['total']:,} parameters")
    failed = []
    for name, status, detail in run_checks(model):
        print(f"{status}  {name:<31} {detail}", flush=True)
        if status == "FAIL":
            failed.append(name)
    require(not failed, f"the model failed: {'; '.join(failed)}")
