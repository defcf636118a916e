"""Writing a comparison's configs, and reading its output folder."""

import csv
import json
from pathlib import Path

import yaml

FLAGS = ["--data.path", "text.txt", "--data.val_bytes=300", "--sample_tokens", "4", "--output", "out"]


def write_config(name, model, arguments, data, **rest):
    if data is not None:
        rest["data"] = {"class_path": "lm_lightning.data.LocalText", "init_args": data}
    model = {"class_path": f"lm_lightning.models.{model}", "init_args": {"width": 16, "layers": 1} | arguments}
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"model": model} | rest))


def table():
    with Path("out/table.csv").open() as file:
        return {row["config"]: row for row in csv.DictReader(file)}


def result(name):
    return json.loads(Path("out/runs", name, "result.json").read_text())


def sheet(name):
    with Path(f"out/{name}.csv").open() as file:
        return list(csv.DictReader(file))
