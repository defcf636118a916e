"""Writing sample files and reading them back, for the readers' tests."""

import io
import json
from collections import Counter

from lm_lightning.data.readers import ReadOptions
from lm_lightning.data.readers.files import read_span, split_file


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def passages(path, target=1 << 30, dropped=None, rules=2, **settings):
    options, dropped = ReadOptions(rules=rules, **settings), Counter() if dropped is None else dropped
    spans = split_file(path, options, target)
    return [passage for start, stop, _ in spans for passage in read_span(path, start, stop, options, dropped)]


def documents(path, *arguments, **settings):
    """Passages joined into documents, with a check that `first` and `last` pair up."""
    texts, is_open = [], False
    for text, first, last in passages(path, *arguments, **settings):
        assert first != is_open
        texts.append(text if first else texts.pop() + text)
        is_open = not last
    assert not is_open
    return texts


class Remote(io.BytesIO):
    """A file that gives short reads, counts the bytes read, and raises `failure` after `allowance` of them."""

    def __init__(self, content, failure=None, allowance=0):
        super().__init__(content)
        self.failure, self.allowance, self.count = failure, allowance, 0

    def read(self, size=-1):
        data = super().read(min(size, 999))
        self.count += len(data)
        if self.failure and self.count > self.allowance:
            raise self.failure
        return data
