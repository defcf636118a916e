import numpy as np
import pytest

from lm_lightning.data import Corpus, NumberedWindows
from lm_lightning.errors import UserError
from lm_lightning.objectives import NextToken
from tests.runs import result, run, saved


class Greeting(Corpus):
    usual_tokenizer = "bytes"

    def __init__(self, shift: int = 0, **kwargs):
        super().__init__(**kwargs)
        ids = np.array(list(b"hello there")) + shift
        self.window = {"inputs": ids[:-1], "targets": ids[1:]}

    def training_windows(self):
        return NumberedWindows(lambda number: self.window)

    def scoring_windows(self, split):
        return [self.window]


class Monitored(NextToken):
    monitor = "val/half"

    def __call__(self, model, batch, hidden):
        loss = super().__call__(model, batch, hidden)
        return loss._replace(means={"half": loss.total / loss.count / 2})


def test_a_generated_corpus_is_inspected_and_scored_through_its_runs_config(tmp_path, capsys):
    flags = ["--model", "GPT", "--model.width", 16, "--model.layers", 1, "--data", f"{__name__}.Greeting"]
    flags += ["--objective", f"{__name__}.Monitored", "--trainer.max_steps", 1, "--sample_tokens", 0]
    run("inspect", *flags)
    assert "sample: 'hello ther'" in capsys.readouterr().out

    run("fit", *flags, "--run_dir", tmp_path)
    capsys.readouterr()
    with pytest.raises(UserError, match=r"Greeting, add --config with the config\.yaml of its run folder"):
        run("validate", "--ckpt_path", tmp_path)
    run("validate", "--ckpt_path", tmp_path, "--config", tmp_path / "config.yaml")
    assert "; val/half " in capsys.readouterr().out


def test_ids_beyond_the_vocabulary_and_an_attribute_called_text_are_refused():
    with pytest.raises(UserError, match="ids from 232 to 316, and the tokenizer bytes has 0 to 256"):
        Greeting(shift=200).check("fit")
    with pytest.raises(UserError, match=r"Greeting sets self\.text"):
        Greeting().text = "hello"


def test_a_corpus_may_keep_its_own_text_under_a_private_name_and_must_number_its_training_windows():
    corpus = Greeting()
    corpus._text = "hello"
    corpus.check("fit")
    corpus.training_windows = lambda: [corpus.window]
    with pytest.raises(UserError, match="must return NumberedWindows"):
        corpus.check("fit")


def test_a_branch_of_a_generated_corpus_may_add_a_validation_set(tmp_path, story):
    flags = ["--model", "GPT", "--model.width", 16, "--model.layers", 1, "--data", f"{__name__}.Greeting"]
    run("fit", *flags, "--trainer.max_steps", 1, "--sample_tokens", 0, "--run_dir", tmp_path / "a")
    branch = ["--ckpt_path", tmp_path / "a", "--data.validation_sets", f"{{story: {story}}}", "--sample_tokens", 0]
    for steps in (2, 3):
        run("fit", *flags, *branch, "--trainer.max_steps", steps, "--run_dir", tmp_path / "b")
    assert result(tmp_path / "b")["val/story/bpb"] > 0
    assert saved(tmp_path / "b")["Greeting"]["sources"][0]["windows"] == 3 * 8
