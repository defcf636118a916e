import lzma

import pytest

from lm_lightning.batch import IGNORE
from lm_lightning.data import WikiText
from lm_lightning.errors import UserError
from lm_lightning.training.run.folder import split_report
from tests.data.corpora import one_pass, write_folder
from tests.data.hub import wikitext_rows


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wiki").mkdir()
    for split, name in {"train": "train", "validation": "valid", "test": "test"}.items():
        text = "".join(row or " \n" for row in wikitext_rows(split))
        (tmp_path / f"wiki/wiki.{name}.raw").write_text(text, encoding="utf-8")
    return str(tmp_path / "wiki")


def scored(loader):
    return [target for batch in loader for target in batch["targets"].flatten().tolist() if target != IGNORE]


@pytest.mark.parametrize("local", [False, True])
def test_the_hub_and_a_folder_give_the_text_of_each_protocol(hub, folder, local):
    options = {"path": folder if local else None, "tokenizer": "bytes", "seq_len": 50}
    full = WikiText(**options)
    assert bytes(scored(full.val_dataloader())) == "".join(wikitext_rows("validation")).encode()
    assert sorted(one_pass(full)) == sorted("".join(wikitext_rows("train")) + "|")
    assert full.train_windows == (len("".join(wikitext_rows("train")).encode()) + 1) // 50

    guide = WikiText(protocol="huggingface", **options)
    data = "\n\n".join(wikitext_rows("test")).encode()
    assert scored(guide.test_dataloader()) == [byte for at, byte in enumerate(data) if at % 50]
    strided = WikiText(protocol="huggingface", stride=20, **options)
    assert bytes(scored(strided.test_dataloader())) == data[1:]
    xz = lzma.compress(data)
    assert split_report(strided, "test") == {
        "corpus": "wikitext" if local else "wikitext-2",
        "split": "test",
        "protocol": "huggingface",
        "window": 50,
        "stride": 20,
        "spelled_bytes": 0,
        "partial": False,
        "xz_bpb": pytest.approx(8 * len(xz) / len(data), rel=0.02),
    }


def test_a_folder_of_other_text_is_not_taken_for_wikitext(tmp_path):
    with pytest.raises(UserError, match="not a WikiText folder"):
        WikiText(write_folder(tmp_path / "notes", 2, 20)).check("validate")


def test_the_real_wikitext_has_the_reference_counts(shared):
    options = {"path": str(shared / "data/wikitext-2-raw"), "seq_len": 1024}
    loader = WikiText(**options).val_dataloader()
    assert (len(scored(loader)), sum(int(batch["bytes"].sum()) for batch in loader)) == (247_289, 1_144_248)
    assert len(scored(WikiText(protocol="huggingface", **options).test_dataloader())) == 287_363
