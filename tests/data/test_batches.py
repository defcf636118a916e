"""What a corpus hands to a model: scoring windows, BOS, and positions under a plain `Trainer`."""

import json
import tempfile
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lm_lightning import UserError
from lm_lightning.batch import IGNORE
from lm_lightning.data import Corpus, LocalText, NumberedWindows
from lm_lightning.data.loaders import Rank, ScoringLoader
from lm_lightning.data.text.held_out import HeldOut
from lm_lightning.data.text.scoring import ScoringProtocol, TextWindows
from lm_lightning.data.text.shards import Markers
from lm_lightning.tokenization import load_tokenizer
from lm_lightning.tokenization.plain import ByteTokenizer
from lm_lightning.training.run.folder import split_report
from tests.data.corpora import as_rank, rows_of, windows, write_folder, write_records

pytestmark = pytest.mark.usefixtures("small_parts")
shared_fixtures = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}
documents = st.lists(st.text("ab 你🌍", min_size=1, max_size=12), min_size=1, max_size=3)
EOS, BOS = 256, 257


class WithBos(ByteTokenizer):
    def __init__(self, bos_id=BOS):
        super().__init__()
        self.vocab_size, self.bos_id = 258, bos_id


def held_out(folder, texts):
    path = Path(tempfile.mkdtemp(dir=folder), "text")
    path.write_text("".join(json.dumps([text, True, True]) + "\n" for text in texts))
    return HeldOut(path=path, bytes=len("".join(texts).encode()))


@settings(**shared_fixtures)
@given(
    st.lists(documents, min_size=1, max_size=2),
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from([None, BOS, EOS]),
)
def test_each_token_is_scored_once_for_any_window_stride_batch_size_and_ranks(
    tmp_path, sources, width, stride, size, ranks, bos
):
    stride = min(stride, width)
    protocol = ScoringProtocol.full(width, stride, Markers(EOS, "after", bos))
    cut = TextWindows([held_out(tmp_path, texts) for texts in sources], WithBos(bos), protocol)
    loaders = [ScoringLoader(cut, size, Rank(index, ranks)) for index in range(ranks)]
    scored, sizes = [[] for _ in sources], [0] * len(sources)
    for batches in zip(*loaders, strict=True):
        for batch in batches:
            assert torch.equal(batch["is_text"], (batch["targets"] != IGNORE) & (batch["targets"] != EOS))
            for row, source in enumerate(batch["source"].tolist()):
                sizes[source] += int(batch["bytes"][row].sum())
                for at, target in enumerate(batch["targets"][row].tolist()):
                    if target == IGNORE:
                        continue
                    before = [bos or EOS]
                    for token in scored[source]:
                        before += [EOS, BOS] if token == EOS and bos == BOS else [token]
                    context = before[-at - 1 :]
                    context[0] = bos or context[0]
                    assert batch["inputs"][row, : at + 1].tolist() == context
                    assert context[:2] != [BOS, BOS]
                    assert at + 1 + (bos == BOS) >= min(len(before), width - stride + 1)
                    scored[source].append(target)
    assert all(len(loader) == len(list(loader)) >= 1 for loader in loaders)
    assert scored == [[token for text in texts for token in (EOS, *text.encode())][1:] for texts in sources]
    assert sizes == [len("".join(texts).encode()) for texts in sources]


@settings(**shared_fixtures)
@given(st.lists(st.text("aﬁ½e\u0301\u3000", min_size=1), min_size=1, max_size=3))
def test_bytes_are_those_of_the_text_when_a_tokenizer_normalises(tmp_path, texts):
    class Normalising(ByteTokenizer):
        def encode_batch(self, texts):
            return super().encode_batch([unicodedata.normalize("NFKC", text) for text in texts])

    protocol = ScoringProtocol.full(7, None, Markers(EOS, "after"))
    (batch,) = ScoringLoader(TextWindows([held_out(tmp_path, texts)], Normalising(), protocol), 1000, Rank())
    assert batch["bytes"].sum() == len("".join(texts).encode())
    assert batch["bytes"].min() >= 0 and not batch["bytes"][~batch["is_text"]].any()


def test_a_large_validation_file_is_scored_whole_in_constant_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.text.scoring.KEPT_BYTES", 0)
    monkeypatch.setattr("lm_lightning.data.sources.collection.WHOLE_CHARS", 20_000)
    monkeypatch.setattr("lm_lightning.data.sources.local.PART_BYTES", 200_000)
    monkeypatch.setattr("lm_lightning.data.text.shards.BATCH_CHARS", 20_000)
    monkeypatch.setattr("lm_lightning.data.text.running.COMPRESSED_BYTES", 20_000)
    train = write_folder(tmp_path / "train", 1, 30)

    def peak(lines):
        texts = [f"line {number} {'of the validation text ' * 40}\n" for number in range(lines)]
        path = tmp_path / f"{lines}.txt"
        path.write_text("".join(texts))
        expected = np.frombuffer("".join(texts).encode(), np.uint8)
        corpus = LocalText(train, str(path), tokenizer="bytes", seq_len=2000, batch_size=2)
        tracemalloc.start()
        corpus.check("fit")
        corpus.state_dict()
        split_report(corpus, "validation")
        done = 0
        for batch in corpus.val_dataloader():
            targets = batch["targets"][batch["is_text"]].numpy()
            assert np.array_equal(targets, expected[done : done + len(targets)])
            done += len(targets)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert done == len(expected)
        return most

    small, large = peak(1000), peak(4000)  # 1 MB and 4 MB
    assert large < small + 1_000_000


def test_a_damaged_copy_of_the_held_out_text_is_made_again(tmp_path):
    path = write_folder(tmp_path / "text", 1, 40)
    expected = list(LocalText(path).held_out_text())
    (stored,) = tmp_path.glob("cache/*/held-out-text/*")
    stored.write_bytes(stored.read_bytes().replace(b"doc", b"dog"))
    assert list(LocalText(path).held_out_text()) == expected
    stored.unlink()
    assert list(LocalText(path).held_out_text()) == expected


@pytest.mark.parametrize("where", ["before", "after", "none"])
def test_training_windows_and_documents_start_with_bos_which_is_never_a_target(tmp_path, where):
    texts = [f"<{number}>" for number in range(30)]
    train, validation = write_records(tmp_path / "a.jsonl", texts), write_records(tmp_path / "b.jsonl", ["x"])
    corpus = LocalText(train, validation, seq_len=10, insert_separator=where)
    corpus.adopt(WithBos(), None)
    corpus.batch_size = corpus.train_windows
    batch = next(iter(corpus.train_dataloader()))
    inputs, targets = batch["inputs"], batch["targets"]
    assert (inputs[:, 0] == BOS).all() and (inputs[:, 1] != BOS).all() and (targets != BOS).all()
    assert torch.equal(targets[:, :-1], inputs[:, 1:].masked_fill(inputs[:, 1:] == BOS, IGNORE))
    assert (inputs[targets == ord("<")] == BOS).all()
    assert torch.equal(batch["is_text"], (targets != IGNORE) & (targets != EOS))
    assert torch.equal(batch["bytes"], batch["is_text"].long())
    assert len("".join(texts)) - 10 < batch["bytes"].sum() <= len("".join(texts))


def test_a_bos_that_is_also_the_separator_is_written_once(tmp_path):
    path = write_folder(tmp_path / "text", 1, 30)
    plain = windows(LocalText(path, tokenizer="bytes", seq_len=16), 3)
    corpus = LocalText(path, seq_len=16)
    corpus.adopt(WithBos(EOS), None)
    assert windows(corpus, 3) == [[EOS, *row[1:]] for row in plain]


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(1)), []
        self.tokenizer, self.seq_len = load_tokenizer("bytes"), 24

    def training_step(self, batch):
        self.rows += rows_of(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("targets", (batch["targets"] != IGNORE).sum().float(), reduce_fx="sum", batch_size=1)
        if "bytes" in batch:
            self.log("bytes", batch["bytes"].sum().float(), reduce_fx="sum", batch_size=1)

    def predict_step(self, batch):
        return int(batch["bytes"].sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", accumulate_grad_batches=2, enable_model_summary=False, **quiet | options)


def test_a_plain_trainer_adopts_the_tokenizer_resumes_exactly_and_scores_other_text(tmp_path):
    path, model = write_folder(tmp_path / "text", 2, 30), Recorder()
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(max_steps=4, callbacks=saving, enable_checkpointing=True).fit(model, LocalText(path, batch_size=2))
    del model.rows[3 * 4 :]
    trainer(max_steps=5).fit(model, LocalText(path, batch_size=3), ckpt_path=tmp_path / "step=3.ckpt")
    assert model.rows == windows(LocalText(path, tokenizer="bytes", seq_len=24, batch_size=1), 3 * 4 + 2 * 6)

    other = LocalText(write_folder(tmp_path / "other", 1, 30, "other"))
    (result,) = trainer().validate(model, other, ckpt_path=tmp_path / "step=3.ckpt", verbose=False)
    assert result["bytes"] == len("".join(other.held_out_text()).encode())
    assert sum(trainer().predict(model, other, ckpt_path=tmp_path / "step=3.ckpt")) == result["bytes"]


def test_the_position_belongs_to_the_global_step_in_every_hook(tmp_path):
    seen = {}

    def record(hook):
        def method(self, trainer, *_):
            (source,) = trainer.datamodule.state_dict()["sources"]
            seen.setdefault(hook, set()).add(source["windows"] - 2 * 3 * trainer.global_step)

        return method

    hooks = ["on_train_start", "on_train_batch_start", "on_after_backward", "on_before_optimizer_step"]
    hooks += ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"]
    watcher = type("Watcher", (Callback,), {hook: record(hook) for hook in hooks})()
    corpus = LocalText(write_folder(tmp_path / "text", 2, 30), batch_size=3)
    trainer(max_steps=5, limit_train_batches=4, val_check_interval=3, callbacks=watcher).fit(Recorder(), corpus)
    assert seen == {hook: {0} for hook in hooks}
    assert corpus.bookmark.position[0].windows == 5 * 6


class Counting(Corpus):
    """Window j counts up from j."""

    def sources(self):
        return []

    def window(self, number):
        tokens = np.arange(number, number + 5)
        return {"inputs": tokens[:-1], "targets": tokens[1:], "documents": np.zeros(4, np.int64)}

    def training_windows(self):
        return NumberedWindows(self.window)

    def scoring_windows(self, split):
        return [self.window(number) for number in range(100, 107)]


def test_a_corpus_of_numbered_windows_is_dealt_to_ranks_resumed_and_scored(tmp_path):
    assert [row[0] for row in windows(as_rank(Counting(batch_size=2), 1, 3), 2)] == [2, 3, 8, 9]
    assert "documents" in next(iter(Counting().train_dataloader()))

    model, first = Recorder(), trainer(max_steps=2)
    first.fit(model, Counting(batch_size=2))
    first.save_checkpoint(tmp_path / "a.ckpt")
    corpus = Counting(batch_size=3)
    trainer(max_steps=3).fit(model, corpus, ckpt_path=tmp_path / "a.ckpt")
    assert [row[0] for row in model.rows] == list(range(2 * 4 + 6))
    assert trainer().validate(model, corpus, verbose=False) == [{"targets": 7 * 4}]
    assert (corpus.summary(), corpus.train_windows) == ("counting", None)
    assert split_report(corpus, "validation")["xz_bpb"] is None


def test_a_corpus_and_a_plain_module_may_use_everyday_names_for_their_own_things():
    corpus, model = Counting(batch_size=2, tokenizer="bytes"), Recorder()
    corpus.name = corpus.position = corpus.progress = corpus.report = corpus.branch = "the user's own"
    model.tokenizer = "another library's tokenizer"
    trainer(max_steps=2).fit(model, corpus)
    assert [row[0] for row in model.rows] == list(range(8))
    assert corpus.state_dict()["sources"][0]["windows"] == 8 and corpus.tokenizer.name == "bytes"


def test_a_resume_on_other_numbered_windows_is_refused():
    state, edited = Counting().state_dict(), Counting()
    edited.load_state_dict(state)
    edited.window = lambda number: Counting().window(number + (number == 7))
    with pytest.raises(UserError, match="content is not what the run was started with"):
        edited.load_state_dict(state)
