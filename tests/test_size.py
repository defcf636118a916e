"""`--size`."""

import pytest
import torch
import yaml
from torch import nn

from lm_lightning import UserError
from lm_lightning.cli import building, options, sizing
from lm_lightning.models import LanguageModel
from tests.runs import result, run


class Mine(LanguageModel):
    def __init__(self, vocab_size: int, width: int = 8, layers: int = 1, **kwargs):
        super().__init__(vocab_size, **kwargs)
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))


class Shallow(Mine):
    @classmethod
    def shape_at(cls, settings, width, layers):
        return {"layers": 1}

    @classmethod
    def rates_at(cls, settings, size, rates):
        return {"lr": 0.125}


@pytest.fixture
def sized(story):
    def parse(name, size, *flags):
        words = ["--config", f"configs/{name}.yaml", "--data.path", story, "--data.tokenizer", "bytes", "--size", size]
        return options.parse(options.run_parser("fit"), [str(word) for word in (*words, *flags)])

    return parse


def count(config):
    cls, arguments = building.class_and_arguments(config, "model")
    with torch.device("meta"):
        return cls(vocab_size=257, seq_len=256, **arguments).parameter_counts()["non_embedding"]


@pytest.mark.parametrize("name", ["gclm", "gpt", "hybrid", "rwkv4", "rwkv7", "spikewhale"])
def test_every_architecture_meets_a_size_within_ten_percent(sized, name):
    for text, size in {"100k": 1e5, "1.5M": 1.5e6, "85M": 8.5e7}.items():
        assert count(sized(name, text)) == pytest.approx(size, rel=0.1)


def test_a_users_class_needs_no_code_and_may_override_the_rule(sized, tmp_path):
    def parse(cls):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"model": {"class_path": f"{__name__}.{cls}"}}))
        return sized("data/local", "1M", "--config", tmp_path / "mine.yaml")

    mine, shallow = parse("Mine"), parse("Shallow")
    assert [count(mine), count(shallow)] == pytest.approx([1e6, 1e6], rel=0.1)
    assert (
        mine.model.init_args.layers > shallow.model.init_args.layers == 1 and shallow.model.init_args.optim.lr == 0.125
    )


def test_gclm_doubles_the_rules_rates(sized):
    gclm, gpt = (sized(name, "100k").model.init_args.optim for name in ("gclm", "gpt"))
    assert (gclm.lr, gclm.muon_lr, gpt.lr, gpt.muon_lr) == (0.016, 0.08, 0.008, 0.04)


def test_the_size_overrides_the_config_and_flags_override_the_size(sized):
    small, large = sized("gpt", "100k"), sized("gpt", "10M")
    assert (small.max_tokens, large.max_tokens, small.trainer.max_steps) == (1e6, 1e8, -1)
    assert small.global_batch_size < large.global_batch_size
    assert small.model.init_args.optim.lr > large.model.init_args.optim.lr
    flags = ["--model.layers", 5, "--model.optim.lr", 0.5, "--trainer.max_steps", 7, "--global_batch_size", 3]
    own = sized("gpt", "100k", *flags)
    assert (own.model.init_args.layers, own.model.init_args.optim.lr, own.global_batch_size) == (5, 0.5, 3)
    assert (own.trainer.max_steps, own.max_tokens) == (7, None) and count(own) == pytest.approx(1e5, rel=0.1)


@pytest.mark.parametrize("text", ["1.5M", "1.5m", "1500k", "1,500,000", "1.5e6", " 1_500_000 ", 1.5e6])
def test_the_spellings_of_a_size(text):
    assert sizing.parse_size(text) == 1_500_000


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("gpt", "1,5M", "takes a number"), ("gpt", "-1", "takes a number"), ("gclm", "10", "cannot be met: the nearest")],
)
def test_a_size_that_cannot_be_met_is_refused(sized, name, size, message):
    with pytest.raises(UserError, match=message):
        sized(name, size)


def test_a_sized_run_stores_what_the_size_set_so_it_does_not_depend_on_the_rule(tmp_path, story, monkeypatch):
    words = ["--config", "configs/gpt.yaml", "--data.path", story, "--data.tokenizer", "bytes", "--data.seq_len", 32]
    run("fit", *words, "--size", "10k", "--trainer.max_steps", 1, "--run_dir", tmp_path, "--sample_tokens", 0)
    monkeypatch.setattr(sizing, "usual_rates", lambda *_: {"lr": 9.0})
    run("fit", "--config", tmp_path / "config.yaml", "--trainer.max_steps", 2)
    assert result(tmp_path)["step"] == 2 and result(tmp_path)["parameters/non_embedding"] == pytest.approx(1e4, rel=0.1)
