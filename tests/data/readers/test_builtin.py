import lzma
import sysconfig

import pytest

from lm_lightning.data.readers import builtin_text
from lm_lightning.errors import UserError
from tests.data.readers.reading import write


def test_the_corpus_is_prose_without_repeats_whose_tail_is_like_the_rest():
    text = builtin_text()
    assert 1.5e6 < len(text.encode()) < 3e6
    assert text.count(" the ") > len(text) / 250
    paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs)
    tenth = len(text) // 10
    head, tail = (len(lzma.compress(part.encode(), preset=1)) for part in (text[:tenth], text[-tenth:]))
    assert tail == pytest.approx(head, rel=0.1)


def test_the_corpus_comes_from_source_that_is_never_run_in_a_fixed_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(UserError, match=r"pass --data\.path"):
        builtin_text()
    write(tmp_path / "pydoc_data/topics.py", 'topics = {"if": "Manual."}')
    write(tmp_path / "a.py", '"Module."\nraise SystemExit\nif x:\n class A:\n  def f():\n   "Method.\\n\\nManual."')
    write(tmp_path / "broken.py", "def")
    for folder in ("test", "json/tests", "site-packages"):
        write(tmp_path / folder / "b.py", '"Left out."')
    text = builtin_text()
    assert sorted(text.split()) == ["Manual.", "Method.", "Module."]
    write(tmp_path / "a.py", '"Method."')
    write(tmp_path / "b.py", '"Module."')
    assert builtin_text() == text
