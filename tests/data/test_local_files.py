import json
import os
import shutil

import pytest

from lm_lightning.cli import building, options
from lm_lightning.data import LocalText, MixedStream, Source
from lm_lightning.errors import UserError
from tests.data.corpora import one_pass, windows, write_folder
from tests.data.readers.reading import write

pytestmark = pytest.mark.usefixtures("small_parts")
SETTINGS = {"tokenizer": "bytes", "seq_len": 16}
NAMES = ["a.md", "drafts/b.md", "old/drafts/c.txt", "redrafts.txt", "urls[1].csv"]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in NAMES:
        write(tmp_path / "notes" / name, f"text\nThe words of {name}\n")
    return tmp_path / "notes"


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("*.md", ["a.md", "drafts/b.md"]),
        ("**/*.md", ["a.md", "drafts/b.md"]),
        ("drafts", ["drafts/b.md", "old/drafts/c.txt"]),
        ("old/**", ["old/drafts/c.txt"]),
        ("notes/drafts/", ["drafts/b.md"]),
        (["urls[1].csv", "./a.md"], ["a.md", "urls[1].csv"]),
    ],
)
def test_excluded_files_are_left_out_and_named(notes, exclude, left_out):
    mixed = MixedStream([{"path": "notes", "exclude": exclude}])
    for (files,) in (LocalText("notes", exclude=exclude).text.collections, mixed.text.collections):
        assert files.passed_over == [(os.path.join("notes", name), "excluded") for name in left_out]  # noqa: PTH118
        assert (len(files.files["train"]), files.notices()) == (len(NAMES) - len(left_out), [])
    with pytest.raises(UserError, match="leaves out every file"):
        LocalText("notes", exclude="*").check("fit")


@pytest.mark.parametrize(
    ("settings", "name", "notice"),
    [
        ({"exclude": "*.tex"}, "x.txt", "*.tex matches no file"),
        ({}, "x.txt", "x.txt holds <|endoftext|>, which is read as plain text"),
        ({}, "dev/x.md", "named like a split: dev/x.md"),
        ({"exclude": "*.csv", "template": "{a}"}, "x.md", "only text files"),
        ({"exclude": ["*.md", "*.txt"], "delimiter": "%"}, "x.md", "only tables"),
    ],
)
def test_what_may_surprise_the_user_gets_a_notice(notes, settings, name, notice):
    write(notes / name, "One.<|endoftext|>Two.")
    assert notice in " ".join(LocalText("notes", **settings).text.collections[0].notices())


def test_a_run_resumes_on_a_copied_renamed_and_touched_folder(tmp_path):
    folder = tmp_path / "first"
    write_folder(folder, 3, 20)
    write(folder / "first.py", "class First(datasets.GeneratorBasedBuilder): ...")
    original = LocalText(str(folder), **SETTINGS)
    state, expected = original.state_dict(), windows(original, 3)
    shards = set(tmp_path.glob("cache/*/shards/*"))
    shutil.copytree(folder, tmp_path / "second [2]", copy_function=shutil.copy)
    shutil.rmtree(folder)
    copy = LocalText(f"{tmp_path}/second [2]/", **SETTINGS)
    copy.load_state_dict(state)
    assert windows(copy, 3) == expected
    assert set(tmp_path.glob("cache/*/shards/*")) == shards


def test_touching_a_file_during_a_run_changes_nothing(tmp_path):
    folder = write_folder(tmp_path / "text", 1, 20)
    corpus = LocalText(folder, **SETTINGS)
    assert corpus.text.collections
    os.utime(tmp_path / "text/0.jsonl", (1, 1))
    assert one_pass(corpus) == one_pass(LocalText(folder, **SETTINGS))


def test_a_label_skips_wildcards_but_not_the_brackets_of_a_real_folder(tmp_path):
    (tmp_path / "notes [2024]").mkdir()
    assert Source(f"{tmp_path}/notes [2024]/[ab]*.md").label == "notes-2024"
    assert Source(f"{tmp_path}/books/[ab]").label == "books"


def test_a_template_or_delimiter_that_looks_like_yaml_stays_text(notes):
    parser = options.run_parser("inspect", "")
    for template, delimiter in [("Q: {a}\nA: {b}", "---"), (r"### Q\n{a}", "[EOS]")]:
        flags = ["--data.path", "notes", "--data.template", template, f"--data.delimiter={delimiter}"]
        sources = json.dumps([{"path": "notes", "template": template, "delimiter": delimiter}])
        for argv in (flags, ["--config", "configs/data/mixed.yaml", "--data.sources", sources]):
            config = options.parse(parser, ["--config", "configs/gclm.yaml", *argv])
            (source,) = building.build_corpus(parser.parse_string(parser.dump(config))).sources()
            assert (source.path, source.template, source.delimiter) == ("notes", template, delimiter)
