import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

from tests.runs import ROOT

PACKAGE = ROOT / "lm_lightning"
FILES = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]


def dotted(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


def imports(path):
    """What a file imports from the package, at any depth of its code, each as the parts of a dotted name."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {tuple(name.split(".")[1:]) for name in names if name.startswith("lm_lightning.")}


def test_imports_point_down_the_table_of_the_layout_page():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/layout.md").read_text(encoding="utf-8"), re.MULTILINE)
    row = {name: index for index, cell in enumerate(cells) for name in re.findall(r"`([\w/]+)(?:\.py|/)`", cell)}

    def part(name):
        return "/".join(name[:2]) if "/".join(name[:2]) in row else name[0]

    assert {part(dotted(path)) for path in FILES} == set(row)
    edges = {(part(dotted(path)), part(name)) for path in FILES for name in imports(path)}
    assert [(own, other) for own, other in edges if own != other and row[other] <= row[own]] == []


def test_the_modules_and_folders_inside_a_folder_form_no_circle():
    modules = {dotted(path)[:depth] for path in FILES for depth in range(1, 5)}
    siblings = defaultdict(set)
    for path in FILES:
        for name in imports(path):
            own = dotted(path)
            depth = next((n for n in range(1, len(own) + 1) if own[:n] != name[:n]), None)
            if depth and own[:2] != ("cli", "commands"):  # the commands are above all else, as the first test shows
                # A name that is no module is defined in its folder's __init__.py
                siblings[own[:depth]].add(name[:depth] if name[:depth] in modules else (*name[: depth - 1], "__init__"))
    TopologicalSorter(siblings).prepare()  # raises on a circle, and names it
