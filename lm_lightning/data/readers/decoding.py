"""From a file's bytes to blocks of text: decompression, encodings and line ends.

Every stage is a generator of bounded blocks and guards only its own work, so a file's I/O errors pass through.
"""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from lm_lightning.errors import UserError, require

BLOCK = 1 << 20
WIDE = ("utf-16", "utf-32")
_SIP = 1 << 10  # compressed bytes fed at a time, which bounds the output: zstd can grow 32,768-fold

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd", b"\xfd7zXZ\0": "xz"}
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data: run git lfs pull",
    rb"%PDF-\d": "a PDF: extract its text first",
    rb"\{\\rtf1": "an RTF document: save it as plain text",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Office document: unpack it, or save it as text or CSV",
    rb"BZh\d1AY&SY|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar(\0|  \0)": "an archive: unpack it first",
    rb"PAR1\x15": "Parquet: give it the extension .parquet",
}
_COMMON_ENCODINGS = "cp1252 cp1251 cp1250 gb18030 cp932 cp949 big5 euc_jp koi8_r cp1253 cp1254 cp1255 cp1256 cp874"


class Encoding(NamedTuple):
    codec: str
    mark: int  # the length of the byte-order mark


def read_text(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """The text of a whole file, unpacked and decoded, with every line end as LF."""
    head, blocks = _peek(read_blocks(file))
    if compression := compression_of(head):
        head, blocks = _peek(_decompress(blocks, compression, name))
    codec, mark = detect_encoding(head, name, encoding)
    yield from decode(chain([next(blocks)[mark:]], blocks), codec, name, mark)


def read_blocks(file: BinaryIO, size: int | None = None) -> Iterator[bytes]:
    """The next `size` bytes, or all that are left."""
    while block := file.read(BLOCK if size is None else min(BLOCK, size)):
        size = None if size is None else size - len(block)
        yield block


def compression_of(head: bytes) -> str | None:
    """Go by content, because browsers unpack downloads and keep the name."""
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


def detect_encoding(head: bytes, name: str, asked: str | None) -> Encoding:
    """The encoding of the file that starts with `head`, or an error if it is not text.

    A byte-order mark or evident UTF-8 outranks `asked`, so that one folder can hold old and new files.
    """
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return Encoding(codec, len(mark))
    for magic, what in _NOT_TEXT.items():
        require(not re.match(magic, head), f"{name} is {what}")
    codec = codecs.lookup(asked or "utf-8").name.removesuffix("-sig")
    codec += "-le" if codec in WIDE else ""
    wide = codec.startswith(WIDE)
    if head.count(0) > 1 + len(head) // 100:
        if wide:
            return Encoding(codec, 0)
        odd, even = head[1::2].count(0), head[::2].count(0)
        require(min(odd, even) * 10 < max(odd, even), f"{name} is not a text file: it is full of zero bytes")
        guess = "utf-16-le" if odd > even else "utf-16-be"
        raise UserError(f"{name} is not UTF-8; it looks like {guess}: pass --data.encoding {guess}")
    # Lines of ASCII with no zero byte are not UTF-16 either.
    if asked and (not head.isascii() or (wide and b"\n" in head)) and is_utf8(head, whole=len(head) < BLOCK):
        return Encoding("utf-8", 0)
    return Encoding(codec, 0)


def is_utf8(head: bytes, whole: bool) -> bool:
    """Unless `head` is the whole file, it may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=whole)
    except UnicodeDecodeError:
        return False
    return True


def decode(blocks: Iterator[bytes], codec: str, name: str, offset: int) -> Iterator[str]:
    """Decode blocks that begin at byte `offset` of the file."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    for block in chain(filter(None, blocks), [b""]):
        offset += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            at = offset - len(error.object) + error.start
            label = codec.upper() if codec.startswith("utf") else codec
            raise UserError(f"{name} is not {label} (byte {at}); {_advice(error, codec)}") from None
        if text:
            yield text


def _advice(error: UnicodeDecodeError, codec: str) -> str:
    from charset_normalizer import from_bytes

    sample = error.object[max(0, error.start - 20_000) : error.start + 20_000]
    beyond_ascii = re.sub(r"[\0-\x7f]+", "", sample.decode("utf-8", "replace"))
    mostly_utf8 = 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii)
    if mostly_utf8 or codec.startswith(WIDE):
        return "the text around it is, so the file is cut short, damaged or mixes encodings: mend it there"
    lines = b"\n".join(line for line in sample.split(b"\n") if not line.isascii())
    candidates = [name for name in _COMMON_ENCODINGS.split() if name != codec]
    if "cp1252" in candidates and _looks_western(lines):
        guess = "cp1252"
    elif best := from_bytes(lines, cp_isolation=candidates).best():
        guess = best.encoding
    else:
        return "name its encoding with --data.encoding, or save it as UTF-8"
    return f"it looks like {guess}: pass --data.encoding {guess}"


def _looks_western(sample: bytes) -> bool:
    """Scattered accents and curly quotes, for which charset_normalizer tends to name some other Latin code page."""
    text = sample.decode("cp1252", "replace")
    return not re.search(r"[^\0-\x7f]{4}|[\ufffdðþýÐÞÝ]|[a-z][³¹¿¾]|ø[íá]", text)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first BLOCK bytes, however short the reads are, and all the blocks again."""
    head = bytearray()
    while len(head) < BLOCK and (block := next(blocks, None)) is not None:
        head += block
    return bytes(head[:BLOCK]), chain([bytes(head)], blocks)


def _decompress(blocks: Iterator[bytes], compression: str, name: str) -> Iterator[bytes]:
    """Unpack every frame. zstandard's own file reader is no use here: it ends quietly when a file is cut short."""
    import zstandard

    def new_frame() -> Any:
        if compression == "zstd":
            return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        return zlib.decompressobj(wbits=31) if compression == "gzip" else lzma.LZMADecompressor()

    frame, output = new_frame(), bytearray()
    for block in blocks:
        for start in range(0, len(block), _SIP):
            data = block[start : start + _SIP]
            while data := data.lstrip(b"\0") if frame.eof else data:  # zeros may pad the end of a frame
                frame = new_frame() if frame.eof else frame
                try:
                    output += frame.decompress(data)
                except (zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                    raise UserError(f"{name} is damaged ({error}): copy or download it again") from None
                data = frame.unused_data if frame.eof else b""
            if len(output) >= BLOCK:
                yield from (bytes(output[at : at + BLOCK]) for at in range(0, len(output), BLOCK))
                output.clear()
    require(frame.eof, f"{name} is cut short (its {compression} stream has no end): copy or download it again")
    yield bytes(output)
