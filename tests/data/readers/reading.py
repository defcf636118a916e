"""Writing sample files and reading them back through a corpus, for the readers' tests."""

import json
from collections import Counter
from unittest import mock

from lm_lightning.data import MixedStream, Source


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def opened(path, **settings):
    """The files of a corpus with this one source."""
    return MixedStream([Source(str(path), **settings)], tokenizer="bytes").text.collections[0]


def spans(path, part_bytes=1 << 30, **settings):
    with mock.patch("lm_lightning.data.sources.local.PART_BYTES", part_bytes):
        return opened(path, **settings).spans(str(path))


def passages(path, part_bytes=1 << 30, dropped=None, **settings):
    files, dropped = opened(path, **settings), Counter() if dropped is None else dropped
    return [passage for span in spans(path, part_bytes, **settings) for passage in files.read(span, dropped)]


def documents(path, *arguments, **settings):
    """Passages joined into documents, with a check that `first` and `last` pair up."""
    texts, is_open = [], False
    for text, first, last in passages(path, *arguments, **settings):
        assert first != is_open
        texts.append(text if first else texts.pop() + text)
        is_open = not last
    assert not is_open
    return texts
