import ast
import re

from tests.runs import ROOT

PACKAGE = ROOT / "lm_lightning"


def imported_parts(path):
    """The top-level modules of the package that a file imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("lm_lightning.")}


def test_imports_point_down_the_table_of_the_layout_page():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/layout.md").read_text(encoding="utf-8"), re.MULTILINE)
    row = {name: index for index, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:\.py|/)`", cell)}
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    del parts[PACKAGE / "__init__.py"]
    assert set(parts.values()) == set(row)
    upward = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path, own in parts.items()
        for other in imported_parts(path) - {own}
        if row[other] <= row[own]
    ]
    assert upward == []
