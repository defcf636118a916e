"""A digest of the source that a config's model, objective and corpus are made of.

It covers each class's file, and every file that those import, except installed libraries. Comments, docstrings and
layout do not count. Files are parsed and not run, so an import inside a function counts too.
"""

import ast
import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from lm_lightning.errors import explained
from lm_lightning.step.weights import import_class

LIBRARIES = ("torch", "lightning", "transformers", "tokenizers", "tiktoken", "datasets", "numpy", "triton")
"""A run records the versions of these, in place of their source."""
SECTIONS = {"code/model": "model", "code/objective": "objective", "code/corpus": "data"}
CLASS_PATH = re.compile(r'"((?:\w+\.)+)([A-Z]\w*)"')  # an option's value, such as "my.Mixer"

# This process goes on running the package as it was when it started, and so does every run that is forked from it.
AT_START = {str(path): path.read_bytes() for path in Path(__file__).parents[2].rglob("[!.]*.py")}

Import = tuple[str, str]  # a module, and the name that is taken from it, or "*" for all of it


class Parsed(NamedTuple):
    digest: str
    imports: list[Import]
    passed_on: dict[str, Import]  # where each name that it imports at the top level comes from


def source_digests(config: dict[str, Any]) -> dict[str, str]:
    """The values of code/model, code/objective and code/corpus for a resolved config. Nothing is built."""
    digests = {}
    for key, section in SECTIONS.items():
        spec = config[section]
        classes = [import_class(spec["class_path"])]
        if section == "model":
            arguments = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
            classes += map(import_class, classes[0].imported_classes(arguments))
            spec = [spec, config.get("optimizer"), config.get("lr_scheduler")]
        roots = [(cls.__module__, "*") for cls in classes]
        in_options = [(module[:-1], name) for module, name in CLASS_PATH.findall(json.dumps(spec, default=str))]
        packages = {"lm_lightning", *(module.partition(".")[0] for module, _ in roots)}
        files = _reached_from(roots + in_options, packages)
        digests[key] = _digest(json.dumps(files, sort_keys=True))
    return digests


def is_installed(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _reached_from(imports: Iterable[Import], packages: set[str]) -> dict[str, str]:
    """The digest of each module that these imports reach. `packages` are followed even if they are installed."""

    @cache
    def find(module: str) -> ModuleSpec | None:
        """Locate a module without importing it."""
        parent = module.rpartition(".")[0]
        if not parent:
            return _find_top_level(module, module in packages)
        package = find(parent)
        folders = package and package.submodule_search_locations
        return PathFinder.find_spec(module, list(folders)) if folders else None

    digests, seen, waiting = {}, set(), set(imports)
    while waiting:
        module, name = waiting.pop()
        seen.add((module, name))
        spec = find(module)
        if spec is None:
            continue
        parsed = _read(spec)
        origin = parsed.passed_on.get(name, (module, name))
        if spec.submodule_search_locations and origin != (module, name):
            waiting |= {origin} - seen  # so that taking GPT from `models` does not reach the other models
        elif find(f"{module}.{name}"):
            waiting |= {(f"{module}.{name}", "*")} - seen
        elif module not in digests:
            digests[module] = parsed.digest
            waiting |= set(parsed.imports) - seen
    return digests


def _find_top_level(module: str, even_installed: bool) -> ModuleSpec | None:
    """Return None if the module is missing, or is a library's."""
    if module in sys.modules and sys.modules[module].__spec__ is None:  # a script, or a notebook, which has no file
        return ModuleSpec(module, None, origin=vars(sys.modules[module]).get("__file__"))
    spec = None if module in sys.stdlib_module_names or module in LIBRARIES else importlib.util.find_spec(module)
    if spec is None or even_installed:
        return spec
    return None if any(map(is_installed, spec.submodule_search_locations or [spec.origin or ""])) else spec


def _read(spec: ModuleSpec) -> Parsed:
    if not (spec.origin and spec.origin.endswith(".py")):  # such as a folder with no __init__.py
        return Parsed("", [], {})
    with explained(f"cannot read the source in {spec.origin}", OSError, SyntaxError, ImportError):
        return _parse(AT_START.get(spec.origin) or Path(spec.origin).read_bytes(), spec.parent)


@cache
def _parse(source: bytes, package: str) -> Parsed:
    tree = ast.parse(source)
    imports: list[Import] = []
    passed_on: dict[str, Import] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, "*") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = {alias.asname or alias.name: (module, alias.name) for alias in node.names}
            imports += names.values()
            if node in tree.body and "*" not in names:
                passed_on |= names
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return Parsed(_digest(ast.unparse(tree)), imports, passed_on)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
