import os
from pathlib import Path

import pytest

from lm_lightning.data import FineWeb, LocalText
from lm_lightning.errors import UserError
from tests.data.readers.reading import documents, opened, write


def make(root, names):
    for name in names.split():
        write(root / name, f"The words of {name}")


def listed(root, pattern=""):
    """The train, validation and test names, each joined by spaces, and the reasons by name."""

    def name(file):
        return Path(file).relative_to(root).as_posix()

    found = opened(root / pattern)
    names = [" ".join(map(name, found.files[split])) for split in ("train", "validation", "test")]
    return *names, {name(file): reason for file, reason in found.passed_over}


def test_a_folder_is_read_in_a_fixed_order_and_what_is_passed_over_is_named(tmp_path):
    make(tmp_path, "z.md b/c.PY b/a.txt.gz Makefile a.toml .git/x.txt env/pyvenv.cfg node_modules/x.js cat.png")
    make(tmp_path, "runs/a/config.yaml runs/a/metrics.csv")
    write(tmp_path / "empty.txt", "")
    write(tmp_path / "program", b"\x7fELF\0\0")
    os.mkfifo(tmp_path / "pipe.txt")
    train, _, _, passed = listed(tmp_path)
    assert train == "Makefile a.toml b/a.txt.gz b/c.PY z.md"
    assert passed == {
        ".git": "hidden",
        "cat.png": "unknown type .png",
        "empty.txt": "empty",
        "env": "an environment or cache folder",
        "node_modules": "an environment or cache folder",
        "pipe.txt": "not a regular file",
        "program": "not text",
        "runs/a": "a run folder",
    }


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_each_file_counts_once_through_links_and_a_held_out_name_wins(tmp_path, pattern):
    make(tmp_path, "b/real.txt held.txt")
    links = {"a.txt": "b/real.txt", "valid.txt": "held.txt", "b/up": ".", "c": "b", "gone.txt": "nowhere"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    train, validation, _, passed = listed(tmp_path, pattern)
    assert (train, validation) == ("b/real.txt", "valid.txt")
    assert set(passed) == {"a.txt", "held.txt", "b/up", "c/real.txt", "c/up", "gone.txt"}


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("corpus.train", "corpus.valid", "corpus.test"),
        ("poems_train.txt", "poems_val.txt", "poems_test.txt"),
        ("corpus.jsonl prepare.py", "Validation.JSONL", ""),
        ("a.py b.py c.py d.py train.txt", "dev.txt", ""),
        ("data/train-00000-of-00002.parquet", "data/validation-00000-of-00001.parquet", "data/test/0.parquet"),
        ("train/a.md train/test_scores.csv", "val/a.md", "test/a.md"),
        ("train/a.py train/test/b.py", "validation/a.py", ""),
        ("train/a.jsonl test/score.py prepare.py train/b.jsonl", "", "test/a.jsonl"),
        ("requirements_train.csv", "", "requirements_test.csv"),
        ("contest.csv dev_notes.txt latest.jsonl test.md the-turing-test.txt tsconfig.test.json", "", ""),
        ("app.py dev/notes.txt test/a.txt test/test_a.py test.py test_x.py tests/test.jsonl train.py", "", ""),
        ("README.md a.md b.md requirements/dev.txt test/a.txt test/test_a.py", "", ""),
        ("setup.py src/test/a.py src/train/a.py", "", ""),
    ],
)
def test_splits_are_recognised_by_their_names_and_look_alikes_are_not(tmp_path, train, validation, test):
    make(tmp_path, f"{train} {validation} {test}")
    found = listed(tmp_path)
    assert [set(names.split()) for names in found[:3]] == [set(names.split()) for names in (train, validation, test)]


def test_on_the_hub_any_mention_of_a_split_counts(hub):
    names = {
        "train": ["sample/10BT/000_00000.parquet"],
        "validation": ["en/c4-validation.00000-of-00008.json.gz"],
        "test": ["banking_test.csv", "main/test/0000.parquet", "wikitext-2-raw-v1/test-00000-of-00001.parquet"],
    }
    hub.publish("me/mine", {name: b"rows" for split in names.values() for name in split})
    assert FineWeb("me/mine", config="default").text.collections[0].files == names


def test_a_file_named_outright_is_for_training_whatever_its_name(tmp_path):
    make(tmp_path, "test.jsonl .notes[1].log")
    for name in ("test.jsonl", ".notes[1].log"):
        assert listed(tmp_path, name) == (name, "", "", {})


def test_a_glob_takes_what_it_spells_out_and_keeps_out_of_environments(tmp_path, monkeypatch):
    make(tmp_path, "a.log b.txt x/c.log x/y/d.log .old/e.log venv/f.log")
    assert listed(tmp_path, "**/*.log")[0] == "a.log x/c.log x/y/d.log"
    assert listed(tmp_path, "*")[0] == "b.txt"
    assert listed(tmp_path, "*/y/*.log")[0] == "x/y/d.log"
    monkeypatch.chdir(tmp_path)
    assert opened("*.log").files["train"] == ["a.log"]


def test_penn_treebank_is_read_by_words_and_only_once(tmp_path):
    make(tmp_path, "README " + " ".join(f"ptb.{c}{s}.txt" for c in ("", "char.") for s in ("train", "valid", "test")))
    assert listed(tmp_path)[:3] == ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt")


def test_a_hub_layout_follows_its_card_and_leaves_the_card_out(tmp_path):
    make(tmp_path, "data/part-0.jsonl data/holdout-0.jsonl data/notice.csv LICENSE dataset_infos.json")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: test, path: data/holdout-*}\n---\n# Card"
    write(tmp_path / "README.md", card)
    about = dict.fromkeys(["LICENSE", "README.md", "dataset_infos.json"], "about the dataset")
    assert listed(tmp_path) == ("data/notice.csv data/part-0.jsonl", "", "data/holdout-0.jsonl", about)
    for part in ("data", "data/*.jsonl"):
        assert listed(tmp_path, part)[2] == "data/holdout-0.jsonl"
    assert listed(tmp_path, "data/holdout-*")[0] == "data/holdout-0.jsonl"


def test_a_saved_dataset_gives_its_rows_and_not_its_cached_copies(tmp_path):
    import datasets

    splits = {"train": ["a", "b", "c"], "validation": ["d"]}
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 2, "validation": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "copy"})
    found = opened(tmp_path)
    assert any(Path(file).name.startswith("cache-") for file, _ in found.passed_over)
    assert {name: [text for file in found.files[name] for text in documents(file)] for name in splits} == splits
    assert opened(tmp_path / "validation").files["train"] == found.files["validation"]
    Path(found.files["train"][0]).unlink()
    with pytest.raises(UserError, match="is missing from its dataset"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "path is empty"),
        ("nowhere", "nowhere does not exist"),
        ("*.csv", "no file matches"),
        ("empty.txt", "empty.txt is empty"),
        ("photos", r"no files to read \(passed over: 2 unknown type .png\)"),
    ],
)
def test_a_missing_or_empty_path_is_refused(tmp_path, monkeypatch, path, message):
    make(tmp_path, "photos/a.png photos/b.png")
    write(tmp_path / "empty.txt", "")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        LocalText(path).check("fit")


NOTES = "a.md dev/plan.md dev/log.jsonl eval/x.txt testing.txt dev.txt dev_blog_posts.jsonl blood_test_notes.csv"


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        (f"{NOTES} training_log.csv train.py", "", ""),
        (f"{NOTES} " + " ".join(f"{n}.py" for n in range(20)), "val.txt", "test.txt"),
        ("book.txt a.py b.py c.py val/score.py", "val/a.txt", ""),
        ("corpus.jsonl", "dev.jsonl", "c4-test.00000-of-00008.json.gz"),
        ("train.csv", "dev.txt", "banking_test.csv"),
        ("train/a.txt", "dev/a.txt", "testing/a.txt"),
        ("wiki.train.raw", "wiki.dev.raw", "wiki.test.raw"),
        ("banking_train.csv", "", "banking_test.csv"),
        ("app.py test/a.txt test/test_a.py src/validation/rules.py requirements/dev.txt", "", ""),
    ],
)
def test_notes_are_not_splits_and_other_files_do_not_undo_a_split(tmp_path, train, validation, test):
    make(tmp_path, f"{train} {validation} {test}")
    found = listed(tmp_path)
    assert [set(names.split()) for names in found[:3]] == [set(names.split()) for names in (train, validation, test)]


def test_brackets_in_the_name_of_a_folder_are_not_a_pattern(tmp_path):
    make(tmp_path / "notes [2024]", "a.md b.txt")
    assert listed(tmp_path / "notes [2024]")[0] == "a.md b.txt"
    assert listed(tmp_path / "notes [2024]", "[ab].md")[0] == "a.md"


@pytest.mark.parametrize("files", ["data_files: [{split: train, path: data/NAME/*}]", "data_dir: data/NAME"])
def test_a_copy_of_a_hub_dataset_gives_one_config(tmp_path, files):
    def train(path, config=None):
        return [Path(file).parent.name for file in opened(tmp_path / path, config=config).files["train"]]

    for name in ("main", "socratic", "raw"):
        (tmp_path / "data" / name).mkdir(parents=True)
        write(tmp_path / "data" / name / "train.jsonl", f'{{"text": "{name}"}}')
    configs = [f"- config_name: {name}\n  {files.replace('NAME', name)}\n" for name in ("main", "socratic")]
    write(tmp_path / "README.md", f"---\nconfigs:\n{''.join(configs)}---\n")
    for path in ("", "data"):
        with pytest.raises(UserError, match=r"several configs \(main, socratic\)"):
            train(path)
    assert train("", "socratic") == train("data/socratic") == ["socratic"]
    assert train("**") == ["main", "raw", "socratic"]
    write(tmp_path / "README.md", f"---\nconfigs:\n{''.join(configs)}  default: true\n---\n")
    assert train("") == ["socratic"]
