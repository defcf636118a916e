"""The cache folder and its shards on faulty disks, cluster filesystems and Windows."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from lm_lightning.data import FineWeb, LocalText, SourceUnavailable
from lm_lightning.data import cache as cache_module
from lm_lightning.data.cache import DOWNLOADS, STREAMED, CacheFolder
from tests.data.corpora import one_pass, settle, write_folder

pytestmark = pytest.mark.usefixtures("small_parts")
SETTINGS = {"tokenizer": "bytes", "seq_len": 200, "val_bytes": 600}


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("damage", [bytes(1024), b"\xff" * 1024, b"#"], ids=["zeros", "0xFF", "one byte"])
def test_damage_inside_a_shard_is_noticed_and_only_that_shard_is_rebuilt(tmp_path, caplog, damage):
    path = write_folder(tmp_path / "text", 2, 30)
    expected = one_pass(LocalText(path, **SETTINGS))
    shards = list(tmp_path.glob("cache/v1/shards/*"))
    largest = max(shards, key=lambda shard: shard.stat().st_size)
    overwrite(largest, 300, damage)
    assert one_pass(LocalText(path, **SETTINGS)) == expected
    assert caplog.messages == [f"The cached shard {largest} is damaged: building it again"]


def test_a_damaged_shard_that_cannot_be_rebuilt_is_named(hub, tmp_path, monkeypatch, caplog):
    one_pass(FineWeb(**SETTINGS))
    settle()
    shard = next(tmp_path.glob("cache/v1/streamed/*"))
    for path in [shard, *tmp_path.glob("cache/v1/downloads/*")]:
        overwrite(path, 100, bytes(8))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceUnavailable, match="HF_HUB_OFFLINE"):
        one_pass(FineWeb(**SETTINGS))
    assert f"{shard} is damaged" in caplog.text


def test_downloads_are_fetched_again_only_if_damaged_or_evicted(tmp_path):
    cache, fetched = CacheFolder(str(tmp_path), limit_bytes=4 * 250), []

    def download(key):
        return cache.download(key, lambda: fetched.append(key) or key.encode() * 100)

    assert download("a") == download("a") == b"a" * 100
    overwrite(cache.path(DOWNLOADS, "a"), 50, b"\0")
    assert download("a") == b"a" * 100 and fetched == ["a", "a"]
    os.utime(cache.path(DOWNLOADS, "a"), (0, 0))
    download("b"), download("c")
    assert sorted(path.name for path in cache.path(DOWNLOADS).iterdir()) == ["b", "c"]


def test_two_nodes_that_do_not_see_each_others_locks_can_write_the_same_file(tmp_path):
    cache = CacheFolder(str(tmp_path), 1)
    with cache.writing("shards", "key") as first:
        first(b"same ")
        with cache.writing("shards", "key") as second:
            second(b"same tokens")
        assert cache.path("shards", "key").read_bytes() == b"same tokens"
        first(b"tokens")
    assert cache.path("shards", "key").read_bytes() == b"same tokens"
    assert not list(cache.path("partial").iterdir())


def test_what_a_killed_run_left_half_written_is_deleted_later(tmp_path):
    cache = CacheFolder(str(tmp_path), 1)
    cache.remember("facts", "first", lambda: 1)
    for name in ("old", "recent"):
        cache.path("partial", name).write_bytes(b"half")
    os.utime(cache.path("partial", "old"), (0, 0))
    cache.remember("facts", "second", lambda: 2)
    assert [path.name for path in cache.path("partial").iterdir()] == ["recent"]


def test_eviction_works_where_an_open_file_cannot_be_deleted(tmp_path, monkeypatch):
    cache, opened, real_open, real_unlink = CacheFolder(str(tmp_path), 0), [], Path.open, Path.unlink
    for key in ("idle", "in use"):
        cache.remember(STREAMED, key, lambda: 1)

    def tracked_open(path, *args):
        opened.append(real_open(path, *args))
        return opened[-1]

    def windows_unlink(path):
        if any(file.name == str(path) and not file.closed for file in opened):
            raise PermissionError(13, "The file is being used by another process")
        real_unlink(path)

    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "sys", SimpleNamespace(platform="win32"))
        patch.setattr(Path, "open", tracked_open)
        patch.setattr(Path, "unlink", windows_unlink)
        with cache.path(STREAMED, "in use").open("rb"):
            cache.evict(STREAMED)
    assert [path.name for path in cache.path(STREAMED).iterdir()] == ["in use"]
