"""Cut text at places that change neither its tokens nor its documents."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import BinaryIO

from lm_lightning.data.readers.base import MAX_RECORD, TOO_LONG, BrokenRecord, Passage, unescape

PASSAGE = 1 << 18  # characters, so at most 1 MiB of UTF-8
NEAR = 1 << 14  # how far to look for a good cut
END_OF_TEXT = r"<\|(?:endoftext|end_of_text|end▁of▁sentence|eot_id|im_end|eos|eod)\|>|</s>|<eos>|<EOS>|\[EOS\]"
"""The tokens with which datasets commonly end a document."""

# The best cut comes first. No BPE pre-tokenizer merges across the first two, but o200k merges a slash into a line end.
_PROSE_CUTS = (re.compile(r"\S\r?\n(?=[^\s/])"), re.compile(r"\S(?= \S)"), re.compile(r"\r\n|[^\r]|\r(?=\r)"))
# This cannot match inside a record: a comma would separate the braces, and no JSON string holds a raw line end.
_RECORD_CUT = re.compile(r"\}[ \t]*[\r\n]\s*(?=\{)")


def cut_prose(text: str) -> int | None:
    return next((match.end() for pattern in _PROSE_CUTS if (match := pattern.search(text))), None)


def cut_records(text: str) -> int | None:
    return match.end() if (match := _RECORD_CUT.search(text)) else None


def cut_documents(delimiter: re.Pattern[str], text: str) -> int | None:
    """The end of the first whole delimiter line in `text`, whose line ends are not normalised yet."""
    for line in re.finditer(r"(?<=\n)(.*?)\r?\n", text):
        if delimiter.search(line[1] + "\n"):
            return line.end()
    return None


def delimiter_pattern(delimiter: str | None) -> re.Pattern[str]:
    r"""Match a line that holds only the delimiter, by default an end-of-text token. `\n` matches every line end."""
    line = END_OF_TEXT if delimiter is None else re.escape(unescape(delimiter).strip())
    return re.compile("\n" if unescape(delimiter or "") == "\n" else rf"(?m)^[ \t]*+(?:{line})[ \t]*+(?:\n|(?<=.)\Z)")


def whole_lines(blocks: Iterable[str], limit: int) -> Iterator[str]:
    """Regroup text into blocks that end at line ends. A line of more than `limit` characters is refused."""
    held: list[str] = []
    lines = 0
    for block in blocks:
        end = block.rfind("\n") + 1
        if end and sum(map(len, held)) + block.find("\n") < limit:
            yield "".join([*held, block[:end]])
            held, lines, block = [], lines + block.count("\n"), block[end:]
        held.append(block)
        if sum(map(len, held)) > limit:
            raise BrokenRecord(lines + 1, TOO_LONG)
    yield "".join(held)


def passages(blocks: Iterable[str], first: bool, last: bool) -> Iterator[Passage]:
    """Regroup consecutive text of one document into passages. The cuts do not depend on the sizes of the blocks."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PASSAGE:
            near = start + PASSAGE - NEAR
            stop = near + (cut_prose(text[near : start + PASSAGE]) or 0)
            yield Passage(text[start:stop], first, False)
            start, first = stop, False
        text = text[start:]
    yield Passage(text, first, last)


def documents(blocks: Iterable[str], delimiter: re.Pattern[str]) -> Iterator[Passage]:
    """The documents between delimiters, except blank ones."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        for block in whole_lines(blocks, MAX_RECORD):
            texts = delimiter.split(block)
            yield from enumerate(texts, number)
            number += len(texts) - 1  # the last document continues in the next block

    for _, texts in groupby(numbered(), lambda item: item[0]):
        for passage in passages((text for _, text in texts), True, True):
            if passage.text.strip() or not (passage.first and passage.last):
                yield passage


def byte_cuts(file: BinaryIO, size: int, codec: str, step: int, cut: Callable[[str], int | None]) -> list[int]:
    """Offsets from 0 to `size` at places that `cut` accepts. All but the last are at least `step` apart."""
    offsets, at = [0], step
    unit = len("aa".encode(codec)) - len("a".encode(codec))
    while at < size and _can_start_anywhere(codec):
        at += -at % unit
        file.seek(at)
        window = file.read(NEAR)
        # The window's edges may split a character. Its bytes are kept as surrogates, so that offsets stay right.
        errors = "surrogateescape" if unit == 1 else "surrogatepass"
        try:
            text = window.decode(codec, errors)
        except UnicodeDecodeError:
            break  # reported when the file is read
        skip = len(text) - len(re.sub(r"^[\ud800-\udfff]+", "", text))
        found = cut(re.sub(r"[\ud800-\udfff]{1,3}\Z", "", text[skip:]))
        if found is None:
            at += NEAR
        elif (at := at + len(text[: skip + found].encode(codec, errors))) < size:
            offsets.append(at)
            at += step
    return [*offsets, size]


def _can_start_anywhere(codec: str) -> bool:
    """True if decoding can start in the middle of a file, as in Unicode encodings and one-byte code pages."""
    if codec.startswith(("utf-8", "utf-16", "utf-32")):
        return True
    return all(codecs.getincrementaldecoder(codec)("replace").decode(bytes([byte])) for byte in range(256))
