"""Open a text file, and cut text at places that change neither its tokens nor its documents."""

import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from lm_lightning.data.readers.base import BLOCK, MAX_RECORD, TOO_LONG, BadRecord, Passage, compression_of, unescape
from lm_lightning.errors import UserError, explained, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PASSAGE = 1 << 18  # characters, so at most 1 MiB of UTF-8
HEAD = 4096  # the bytes that show what kind of file it is
NEAR = 1 << 14  # how far to look for a good cut
END_OF_TEXT = r"<\|(?:endoftext|end_of_text|end▁of▁sentence|eot_id|im_end|eos|eod)\|>|</s>|<eos>|<EOS>|\[EOS\]"
"""The tokens with which datasets commonly end a document."""

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "gzip": gzip.open,
    "xz": lzma.open,
    "zstd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),  # for `zstd --long=31`
}
# The encodings with a byte-order mark, each with the codec that drops it. UTF-32's mark starts with UTF-16's.
_MARKED = {
    "utf-32-le": "utf-32",
    "utf-32-be": "utf-32",
    "utf-16-le": "utf-16",
    "utf-16-be": "utf-16",
    "utf-8": "utf-8-sig",
}
_NOT_TEXT = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data: run git lfs pull",
    rb"%PDF-\d|\{\\rtf1": "a PDF or RTF document: extract its text first",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Office document: unpack it, or save it as text or CSV",
    rb"\x1f\x8b|\xfd7zXZ|\(\xb5/\xfd": "compressed: end its name with .gz, .xz or .zst, whichever it is",
    rb"BZh\d1AY&SY|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar(\0|  \0)": "an archive: unpack it first",
    rb"PAR1\x15": "Parquet: give it the extension .parquet",
}
# The best cut comes first. No BPE pre-tokenizer merges across the first two, but o200k merges a slash into a line end.
_PROSE_CUTS = (re.compile(r"\S\r?\n(?=[^\s/])"), re.compile(r"\S(?= \S)"), re.compile(r"\r\n|[^\r]|\r(?=\r)"))
# This cannot match inside a record: a comma would separate the braces, and no JSON string holds a raw line end.
_RECORD_CUT = re.compile(r"\}[ \t]*[\r\n]\s*(?=\{)")


@contextmanager
def open_text(
    path: str | Path, encoding: str | None, *, remote: BinaryIO | None = None, span: range | None = None
) -> Iterator[TextIO]:
    """Open a file as text, with every line end as LF. Errors in reading it become a `UserError` with its name.

    Args:
        path: The file, which is decompressed if its extension says so.
        encoding: The encoding of a file that is not UTF-8 and has no byte-order mark.
        remote: The open file, if it is not on this machine. `path` is then only its name.
        span: The bytes to read, between two offsets from `byte_cuts`. By default the whole file.
    """
    compression = compression_of(path)
    with explained(f"{path} cannot be read", OSError), remote or Path(path).open("rb") as file:
        data = _DECOMPRESSORS[compression](file) if compression else file
        try:
            codec, mark = _codec_of(data, path, encoding)
            if span:
                start = max(span.start, mark)
                text = io.TextIOWrapper(pa.PythonFile(file, "r").get_stream(start, span.stop - start), codec)
            else:
                text = io.TextIOWrapper(data, _MARKED[codec] if mark else codec)
            yield text
            if compression == "xz" and not data.read(1) and file.read(BLOCK).strip(b"\0"):
                raise lzma.LZMAError("unreadable data follows the end")  # lzma takes a damaged header for the end
        except UnicodeDecodeError as error:
            raise UserError(
                f"{path} is not {codec.upper()} (byte {data.tell() - len(error.object) + error.start}): unless it is "
                "damaged, pass its encoding, such as --data.encoding cp1252 or --data.encoding cp1251"
            ) from None
        except EOFError:
            raise UserError(f"{path} is cut short: copy or download it again") from None
        except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            remedy = f"copy or download it again. If it is not in {compression} format, correct its extension"
            raise UserError(f"{path} is damaged ({error}): {remedy}") from None


def _codec_of(data: BinaryIO, path: str | Path, encoding: str | None) -> tuple[str, int]:
    """A file's codec, and the length of its byte-order mark. Refuses the files that people pass by mistake."""
    head = data.read(BLOCK if encoding else HEAD)
    data.seek(0)
    for codec in _MARKED:
        mark = "\ufeff".encode(codec)
        if head.startswith(mark):
            return codec, len(mark)
    for signature, what in _NOT_TEXT.items():
        require(not re.match(signature, head), f"{path} is {what}")
    codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-le"
    is_wide = codec.startswith(("utf-16", "utf-32"))
    if head.count(0) > 1 + len(head) // 100:
        remedy = "if it is UTF-16, pass --data.encoding utf-16-le or --data.encoding utf-16-be"
        require(is_wide, f"{path} is not a text file, as it is full of zero bytes: {remedy}")
    elif encoding and (not head.isascii() or (is_wide and b"\n" in head)) and is_utf8(head):
        return "utf-8", 0  # a folder may hold UTF-8 files beside the ones that `encoding` is for
    return codec, 0


def is_utf8(head: bytes) -> bool:
    """`head` is the start of a file. A long one may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < HEAD)
    except UnicodeDecodeError:
        return False
    return True


def cut_prose(text: str) -> int | None:
    for pattern in _PROSE_CUTS:
        if match := pattern.search(text):
            return match.end()
    return None


def cut_records(text: str) -> int | None:
    match = _RECORD_CUT.search(text)
    return match.end() if match else None


def cut_documents(delimiter: re.Pattern[str], text: str) -> int | None:
    """The end of the first whole delimiter line in `text`, whose line ends may still be CRLF."""
    for line in re.finditer(r"(?<=\n)(.*?)\r?\n", text):
        if delimiter.search(line[1] + "\n"):
            return line.end()
    return None


def byte_cuts(path: Path, encoding: str | None, step: int, cut: Callable[[str], int | None]) -> list[int]:
    """Offsets from 0 to the file's size, at places that `cut` accepts. All but the last are at least `step` apart."""
    size = path.stat().st_size
    with path.open("rb") as file:
        codec, mark = _codec_of(file, path, encoding)
        if not _can_start_anywhere(codec):
            return [0, size]
        unit = len("a".encode(codec))
        # A window's edges may split a character. Its bytes become surrogates, so that offsets stay right.
        errors = "surrogateescape" if unit == 1 else "surrogatepass"
        offsets, at = [0], step + mark
        while at < size:
            at = file.seek(at + -at % unit)
            try:
                window = file.read(NEAR).decode(codec, errors)
            except UnicodeDecodeError:
                break  # reported when the file is read
            whole = re.sub(r"^[\ud800-\udfff]+", "", window)
            found = cut(re.sub(r"[\ud800-\udfff]{1,3}\Z", "", whole))
            if found is None:
                at += NEAR
                continue
            at += len(window[: len(window) - len(whole) + found].encode(codec, errors))
            if at < size:
                offsets.append(at)
            at += step + mark
    return [*offsets, size]


def _can_start_anywhere(codec: str) -> bool:
    """True if decoding can start in the middle of a file, as in Unicode encodings and one-byte code pages."""
    if codec.startswith(("utf-8", "utf-16", "utf-32")):
        return True
    return all(codecs.getincrementaldecoder(codec)("replace").decode(bytes([byte])) for byte in range(256))


def blocks(text: TextIO) -> Iterator[str]:
    return iter(partial(text.read, PASSAGE), "")


def passages(texts: Iterable[str], first: bool, last: bool) -> Iterator[Passage]:
    """Regroup consecutive text of one document into passages. The cuts do not depend on the sizes of the texts."""
    text = ""
    for block in texts:
        text, start = text + block, 0
        while len(text) - start > PASSAGE:
            near = start + PASSAGE - NEAR
            stop = near + (cut_prose(text[near : start + PASSAGE]) or 0)
            yield Passage(text[start:stop], first, False)
            start, first = stop, False
        text = text[start:]
    yield Passage(text, first, last)


def delimiter_pattern(delimiter: str | None) -> re.Pattern[str]:
    r"""Match a line that holds only the delimiter, by default an end-of-text token. `\n` matches every line end."""
    if unescape(delimiter or "") == "\n":
        return re.compile("\n")
    line = END_OF_TEXT if delimiter is None else re.escape(unescape(delimiter).strip())
    return re.compile(rf"(?m)^[ \t]*+(?:{line})[ \t]*+(?:\n|(?<=.)\Z)")


def documents(text: TextIO, delimiter: re.Pattern[str]) -> Iterator[Passage]:
    """The documents between delimiters, except blank ones."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = lines = 0
        for block in blocks(text):
            rest_of_line = text.readline(MAX_RECORD)
            lines += block.count("\n") + 1
            if len(rest_of_line) == MAX_RECORD:
                raise BadRecord(TOO_LONG, lines)
            pieces = delimiter.split(block + rest_of_line)
            yield from enumerate(pieces, number)
            number += len(pieces) - 1  # the last document continues in the next block

    for _, pieces in groupby(numbered(), lambda item: item[0]):
        for passage in passages((piece for _, piece in pieces), True, True):
            if passage.text.strip() or not (passage.first and passage.last):
                yield passage
