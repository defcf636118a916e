"""Where text can be cut without changing its tokens or its records."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

PASSAGE = 1 << 18  # characters, so at most 1 MiB of UTF-8
NEAR = 1 << 14  # how far to look for a good cut

# No BPE pre-tokeniser joins across these places. o200k's takes slashes in with the line end before them.
_PROSE_CUTS = (re.compile(r"\S\r?\n(?=[^\s/])"), re.compile(r"\S(?= \S)"), re.compile(r"\r\n|[^\r]|\r(?=\r)"))
# Inside valid JSON a comma would stand between the braces, and no string holds a raw line end.
_RECORD_CUT = re.compile(r"\}[ \t]*[\r\n]\s*(?=\{)")


def cut_prose(text: str) -> int | None:
    return next((match.end() for pattern in _PROSE_CUTS if (match := pattern.search(text))), None)


def cut_records(text: str) -> int | None:
    return match.end() if (match := _RECORD_CUT.search(text)) else None


def passages_of(blocks: Iterator[str]) -> Iterator[tuple[str, bool]]:
    """Regroup text into passages, each with whether it is the last. The cuts do not depend on the blocks' sizes."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PASSAGE:
            near = start + PASSAGE - NEAR
            stop = near + (cut_prose(text[near : start + PASSAGE]) or 0)
            yield text[start:stop], False
            start = stop
        text = text[start:]
    yield text, True


def byte_cuts(file: BinaryIO, size: int, codec: str, step: int, cut: Callable[[str], int | None]) -> list[int]:
    """Offsets from 0 to `size`, at least `step` apart but for the last, each at a place that `cut` accepts."""
    offsets, at = [0], step
    unit = len("aa".encode(codec)) - len("a".encode(codec))
    while at < size and _can_enter(codec):
        at += -at % unit
        file.seek(at)
        window = file.read(NEAR)
        # Undecodable bytes, such as the halves of characters at the window's edges, are kept so as to count them.
        errors = "surrogateescape" if unit == 1 else "surrogatepass"
        try:
            text = window.decode(codec, errors)
        except UnicodeDecodeError:
            break  # reading the piece will report it
        skip = len(text) - len(re.sub(r"^[\ud800-\udfff]+", "", text))
        found = cut(re.sub(r"[\ud800-\udfff]{1,3}\Z", "", text[skip:]))
        if found is None:
            at += NEAR
        elif (at := at + len(text[: skip + found].encode(codec, errors))) < size:
            offsets.append(at)
            at += step
    return [*offsets, size]


def _can_enter(codec: str) -> bool:
    """Whether characters can be told apart from any offset: true of Unicode and of one-byte code pages."""
    if codec.startswith(("utf-8", "utf-16", "utf-32")):
        return True
    return all(codecs.getincrementaldecoder(codec)("replace").decode(bytes([byte])) for byte in range(256))
