"""Turn a file's bytes into blocks of text, with every line end as LF. Bytes that do not decode are refused."""

import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from lm_lightning.errors import UserError, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 20

_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long=31`
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"(\xb5/\xfd": _open_zstd,
    b"P*M\x18": _open_zstd,  # pzstd's first frame
}
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # UTF-32's mark starts with UTF-16's
_NOT_TEXT = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data: run git lfs pull",
    rb"%PDF-\d": "a PDF: extract its text first",
    rb"\{\\rtf1": "an RTF document: save it as plain text",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Office document: unpack it, or save it as text or CSV",
    rb"BZh\d1AY&SY|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar(\0|  \0)": "an archive: unpack it first",
    rb"PAR1\x15": "Parquet: give it the extension .parquet",
}


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with path.open("rb") as file:
        yield io.StringIO("".join(read_text(file, str(path), encoding)))


def read_text(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """The text of a whole file, which may be compressed."""
    file.seek(0)
    opener = decompressor(file.read(8))
    file.seek(0)
    blocks = _decompressed(file, opener, name) if opener else iter(partial(file.read, BLOCK), b"")
    head = next(blocks, b"")
    codec, mark = codec_of(head, name, encoding)
    yield from decode(chain([head[mark:]], blocks), codec, name, mark)


def decompressor(head: bytes) -> Callable[..., Any] | None:
    """The function that opens a compressed file. Its name is no guide: browsers unpack a download and keep `.gz`."""
    return next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)


def codec_of(head: bytes, name: str, encoding: str | None) -> tuple[str, int]:
    """The codec for a file's first block, and the length of its byte-order mark. Refuses a file that is not text."""
    for codec in _MARKED:
        if head.startswith(mark := "\ufeff".encode(codec)):
            return codec, len(mark)
    for magic, what in _NOT_TEXT.items():
        require(not re.match(magic, head), f"{name} is {what}")
    codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    codec += "-le" if codec in ("utf-16", "utf-32") else ""
    wide = codec.startswith(("utf-16", "utf-32"))
    if head.count(0) > 1 + len(head) // 100:
        remedy = "if it is UTF-16, pass --data.encoding utf-16-le or --data.encoding utf-16-be"
        require(wide, f"{name} is not a text file, as it is full of zero bytes: {remedy}")
    elif encoding and (not head.isascii() or (wide and b"\n" in head)) and is_utf8(head, whole=len(head) < BLOCK):
        return "utf-8", 0  # a folder may hold UTF-8 files beside the ones that `encoding` is for
    return codec, 0


def is_utf8(head: bytes, whole: bool) -> bool:
    """Unless `head` is the whole file, it may end in the middle of a character."""
    try:
        codecs.utf_8_decode(head, "strict", whole)
    except UnicodeDecodeError:
        return False
    return True


def decode(blocks: Iterator[bytes], codec: str, name: str, offset: int) -> Iterator[str]:
    """Decode blocks that start at byte `offset` of the file."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    for block in chain(filter(None, blocks), [b""]):
        offset += len(block)
        try:
            if text := decoder.decode(block, final=not block):
                yield text
        except UnicodeDecodeError as error:
            raise UserError(
                f"{name} is not {codec.upper()} (byte {offset - len(error.object) + error.start}): unless it is "
                "damaged, pass its encoding, such as --data.encoding cp1252 or --data.encoding cp1251"
            ) from None


def _decompressed(file: BinaryIO, opener: Callable[..., Any], name: str) -> Iterator[bytes]:
    try:
        with opener(file) as unpacked:
            yield from iter(partial(unpacked.read, BLOCK), b"")
        if file.read(BLOCK).strip(b"\0"):  # lzma stops silently at a later stream whose header is damaged
            raise lzma.LZMAError("unreadable data follows the end")
    except (gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{name} is damaged ({error}): copy or download it again") from None
    except EOFError as error:
        if "end-of-stream" not in str(error):
            raise  # it comes from `file`, whose owner may want to retry
        raise UserError(f"{name} is cut short: copy or download it again") from None
