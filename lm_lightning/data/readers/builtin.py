"""The default corpus: Python's reference manual and the docstrings of its standard library."""

import ast
import hashlib
import os
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from lm_lightning.errors import require

_LEFT_OUT = {"test", "tests", "idle_test", "encodings", "pydoc_data"}  # `encodings` is generated tables
_SECTION = re.compile(r"\n\n+(?=[^\n]+\n[=*-]{4,}\n)")  # a heading is underlined


def builtin_text() -> str:
    """Collect the text by parsing source files, without importing them. One interpreter always gives the same text."""
    library = Path(sysconfig.get_path("stdlib"))
    seen: set[str] = set()
    groups = []
    for group in (*_manual_sections(library), *_docstrings(library)):
        fresh = []
        for paragraph in re.split(r"\n\s*\n", group):
            if (words := " ".join(paragraph.split())) and words not in seen:
                seen.add(words)
                fresh.append(paragraph.strip("\n").rstrip())
        if fresh:
            groups.append("\n\n".join(fresh).encode("utf-8", "backslashreplace"))
    require(groups, f"this Python has no source files in {library} to make a corpus of: pass --data.path")
    # Shuffle by hash, so that the end of the text, which is held out, is a fair sample.
    groups.sort(key=lambda group: hashlib.sha256(group).digest())
    return b"\n\n".join(groups).decode() + "\n"


def _manual_sections(library: Path) -> Iterator[str]:
    for statement in _parse(library / "pydoc_data" / "topics.py").body:
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Dict):
            for topic in ast.literal_eval(statement.value).values():
                yield from _SECTION.split(topic)


def _docstrings(library: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(library):
        # Folders such as site-packages are not part of the standard library.
        folders[:] = sorted(name for name in folders if name not in _LEFT_OUT and name.isidentifier())
        for name in sorted(names):
            if name.endswith(".py"):
                yield from _docstrings_within(_parse(Path(folder, name)))


def _docstrings_within(node: ast.AST) -> Iterator[str]:
    """Visit only statements, which is several times as fast as `ast.walk`."""
    documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
    if documented and (docstring := ast.get_docstring(node)):  # type: ignore[arg-type]
        yield docstring
    for block in ("body", "handlers", "orelse"):
        for child in getattr(node, block, ()):
            yield from _docstrings_within(child)


def _parse(path: Path) -> ast.Module:
    """A missing or invalid file gives an empty module, because distributions remove or patch parts of the library."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
