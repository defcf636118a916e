"""Tell a file's format from its name."""

import os
from pathlib import PurePath
from typing import Literal

Format = Literal["text", "markup", "source", "json", "jsonl", "csv", "tsv", "parquet", "arrow"]

_EXTENSIONS: dict[Format, str] = {
    "text": "txt text raw tokens",
    "markup": "md markdown mdx rst adoc org tex bib html htm xml srt vtt",
    "source": "py pyi pyx toml yaml yml ini cfg conf sh bash zsh fish bat ps1 c h cc cpp cxx hpp cu cuh cs go rs zig "
    "java kt scala swift m js mjs cjs jsx ts tsx vue svelte css scss rb php pl lua r jl hs ml ex exs erl clj lisp el "
    "dart f90 asm s sql proto cmake mk gradle tf nix lean v",
    "json": "json",
    "jsonl": "jsonl ndjson jsonlines",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather",
}
_FORMATS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}
_COMPRESSED = {"gz", "gzip", "zst", "zstd", "xz"}

COLUMNAR = ("parquet", "arrow")
RECORDS = ("json", "jsonl", "csv", "tsv", *COLUMNAR)


def stem_and_extension(name: str | PurePath) -> tuple[str, str]:
    """`A/Wiki.Valid.TXT.gz` gives `("wiki.valid", "txt")`."""
    base = os.path.basename(name)  # noqa: PTH119 (much faster than pathlib, and called several times per file)
    parts = [part.strip() for part in base.lower().split(".")]
    if len(parts) > 1 and parts[-1] in _COMPRESSED:
        parts.pop()
    return (".".join(parts[:-1]), parts[-1]) if len(parts) > 1 else (parts[0], "")


def format_of(name: str | PurePath) -> Format | None:
    return _FORMATS.get(stem_and_extension(name)[1])
