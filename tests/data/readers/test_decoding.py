import gzip
import lzma
from collections import Counter

import pytest
import zstandard

from lm_lightning.data import FineWeb, LocalText, SourceUnavailable
from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, jsonl, write

TEXTS = ["Café, “twice”\nover", "007", "NA", "你好 🌍"]
CLEAN = {
    "a.txt": ("\n".join(TEXTS), ["\n".join(TEXTS)]),
    "a.jsonl": (jsonl({"text": text} for text in TEXTS), TEXTS),
    "a.json": ("[\n" + ",\n".join(jsonl([{"text": text}]) for text in TEXTS) + "]", TEXTS),
    "a.csv": ('id,text\n1,"Café, “twice”\nover"\n2,007\n3,NA\n4,你好 🌍\n', TEXTS),
}
PACKERS = {".gz": gzip.compress, ".zst": zstandard.compress, ".xz": lzma.compress}
SAVED_AS = {
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "cr": ("", lambda text: text.replace("\n", "\r").encode()),
    "utf-16-le": ("", lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le")),
    "utf-16-be": ("", lambda text: ("\ufeff" + text).encode("utf-16-be")),
    "utf-32": ("", lambda text: text.encode("utf-32")),
    "packed UTF-16": (".gz", lambda text: gzip.compress(text.encode("utf-16"))),
    "padded": (".gz", lambda text: gzip.compress(text.encode()) + bytes(3000)),
    **{
        f"two frames{suffix}": (suffix, lambda text, pack=pack: pack(text.encode()[:9]) + pack(text.encode()[9:]))
        for suffix, pack in PACKERS.items()
    },
}
FRENCH = "Le cœur a ses raisons que la raison ne connaît point. Déjà l’été était fini.\n"
RUSSIAN = "Вчера вечером мы долго гуляли по городу и говорили о новых книгах.\nСегодня идёт дождь.\n"


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_saved_another_way_gives_the_same_text(tmp_path, way):
    suffix, save = SAVED_AS[way]
    for name, (content, expected) in CLEAN.items():
        path = write(tmp_path / (name + suffix).upper(), save(content))
        assert documents(path) == documents(path, 7) == expected


@pytest.mark.parametrize(("text", "encoding"), [(FRENCH, "cp1252"), (RUSSIAN, "cp1251"), ("Café", "cp1252")])
def test_a_legacy_encoding_is_refused_with_the_offset_and_the_flag_to_pass(tmp_path, text, encoding):
    text = "plain\n" * 200_000 + text
    path = write(tmp_path / "old.txt", text.encode(encoding))
    offset = next(index for index, byte in enumerate(path.read_bytes()) if byte > 127)
    for target in (1 << 30, 500_000):
        with pytest.raises(UserError, match=rf"old.txt is not UTF-8 \(byte {offset}\).*--data.encoding {encoding}"):
            documents(path, target)
        assert documents(path, target, encoding=encoding) == [text]


def test_a_named_encoding_does_not_garble_the_unicode_files_beside_the_old_ones(tmp_path):
    for encoding in ("utf-8", "utf-16", "cp1251"):
        assert documents(write(tmp_path / "a.txt", RUSSIAN.encode(encoding)), encoding="cp1251") == [RUSSIAN]
    assert documents(write(tmp_path / "a.txt", "Café".encode("cp1252")), encoding="cp1252") == ["Café"]


def test_a_multibyte_legacy_file_is_never_entered_in_the_middle(tmp_path):
    text = "表示されたソースを読む。" * 50
    assert documents(write(tmp_path / "a.txt", text.encode("cp932")), 101, encoding="cp932") == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_not_taken_for_ascii(tmp_path, encoding):
    path = write(tmp_path / "a.txt", "Some words\n".encode(encoding))
    with pytest.raises(UserError, match=f"--data.encoding {encoding}"):
        documents(path)
    assert documents(path, encoding=encoding) == ["Some words\n"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("", b"%PDF-1.7\n", "PDF"),
        ("", b"PK\x03\x04abc", "zip"),
        ("", bytes(500), "not a text file"),
        ("", RUSSIAN.encode() + b"\xff" + RUSSIAN.encode(), "damaged"),
        (".gz", gzip.compress(b"words") + b"and more", "damaged"),
        (".xz", lzma.compress(b"words") + b"and more" * 9000, "damaged"),
        *((suffix, pack(FRENCH.encode() * 99)[:-5], "cut short") for suffix, pack in PACKERS.items()),
        *((suffix, FRENCH.encode(), "correct its extension") for suffix in PACKERS),
        *(("", pack(FRENCH.encode()), "compressed") for pack in PACKERS.values()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_sound_text_is_refused_for_what_it_is(tmp_path, suffix, content, message):
    with pytest.raises(UserError, match=f"a.txt{suffix} .*{message}"):
        documents(write(tmp_path / f"a.txt{suffix}", content))


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UserError, match="klingon is unknown"):
        LocalText(encoding="klingon")


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_file_on_the_hub_gives_the_same_text_and_an_outage_is_not_taken_for_damage(hub, suffix):
    card = [{"config_name": "default", "data_files": "a.*"}]
    hub.publish("me/mine", {name + suffix: PACKERS[suffix](CLEAN[name][0].encode()) for name in CLEAN}, card)
    files = FineWeb("me/mine", retry_seconds=0).text.collections[0]
    for name, (_, expected) in CLEAN.items():
        (span,) = files.spans(name + suffix)
        hub.outage = 503
        with pytest.raises(SourceUnavailable):
            list(files.read(span, Counter()))
        hub.outage = None
        assert [passage.text for passage in files.read(span, Counter())] == expected


def test_real_books_read_as_python_reads_them(shared):
    books = {"alice_bom_crlf": "utf-8-sig", "alice_utf16": "utf-16", "pushkin_ruslan_cp1251": "cp1251"}
    for name, encoding in books.items():
        path = shared / "data" / "books" / f"{name}.txt"
        assert documents(path, 20_001, encoding="cp1251") == [path.read_text(encoding)]
    with pytest.raises(UserError, match=r"--data\.encoding cp1251"):
        documents(path)


def test_zstd_with_a_long_window_is_read(tmp_path):
    settings = zstandard.ZstdCompressionParameters(window_log=30, compression_level=1)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    assert documents(write(tmp_path / "a.txt.zst", packer.compress(FRENCH.encode()) + packer.flush())) == [FRENCH]
