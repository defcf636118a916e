import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer

from lm_lightning.batch import IGNORE
from lm_lightning.data import LocalText
from lm_lightning.data.sampling.loader import Rank, ScoredText, ScoringLoader
from lm_lightning.tokenization import load_tokenizer
from lm_lightning.tokenization.raw_bytes import ByteTokenizer
from tests.data.corpora import rows_of, windows, write_folder

documents = st.lists(st.text("ab 你🌍", min_size=1, max_size=12), min_size=1, max_size=3)


@given(
    st.lists(documents, min_size=1, max_size=2),
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(1, 4),
    st.integers(1, 5),
)
def test_each_token_is_scored_once_for_any_window_stride_batch_size_and_ranks(sources, width, stride, size, ranks):
    stride = min(stride, width)
    texts = [ScoredText.of(texts, load_tokenizer("bytes"), [256], [256]) for texts in sources]
    loaders = [ScoringLoader(texts, width, stride, size, Rank(index, ranks)) for index in range(ranks)]
    scored, sizes = [[] for _ in sources], [0] * len(sources)
    for batches in zip(*loaders, strict=True):
        for batch in batches:
            assert torch.equal(batch["is_text"], (batch["targets"] != IGNORE) & (batch["targets"] != 256))
            for row, source in enumerate(batch["source"].tolist()):
                sizes[source] += int(batch["bytes"][row].sum())
                for at, target in enumerate(batch["targets"][row].tolist()):
                    if target != IGNORE:
                        before = [256, *scored[source]]
                        assert batch["inputs"][row, : at + 1].tolist() == before[-at - 1 :]
                        assert at + 1 >= min(len(before), width - stride + 1)
                        scored[source].append(target)
    assert all(len(loader) == len(list(loader)) >= 1 for loader in loaders)
    assert scored == [[token for text in texts for token in (256, *text.encode())][1:] for texts in sources]
    assert sizes == [len("".join(texts).encode()) for texts in sources]


@given(st.lists(st.text("aﬁ½e\u0301\u3000", min_size=1), min_size=1, max_size=3))
def test_bytes_are_those_of_the_text_when_a_tokenizer_normalises(texts):
    class Normalising(ByteTokenizer):
        def encode_batch(self, texts):
            return super().encode_batch([unicodedata.normalize("NFKC", text) for text in texts])

    scored = ScoredText.of(texts, Normalising(), [256], [256])
    assert scored.bytes.sum() == len("".join(texts).encode())
    assert scored.bytes.min() >= 0 and not scored.bytes[~scored.is_text].any()


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(1)), []
        self.tokenizer, self.seq_len = load_tokenizer("bytes"), 24

    def training_step(self, batch):
        self.rows += rows_of(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("bytes", batch["bytes"].sum().float(), reduce_fx="sum", batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.usefixtures("small_parts")
def test_a_plain_trainer_adopts_the_tokenizer_resumes_exactly_and_scores_other_text(tmp_path):
    def trainer(**options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return Trainer(accelerator="cpu", accumulate_grad_batches=2, enable_model_summary=False, **quiet, **options)

    path, model, first = write_folder(tmp_path / "text", 2, 30), Recorder(), trainer(max_steps=3)
    first.fit(model, LocalText(path, batch_size=2))
    first.save_checkpoint(tmp_path / "a.ckpt")
    trainer(max_steps=5).fit(model, LocalText(path, batch_size=3), ckpt_path=tmp_path / "a.ckpt")
    assert model.rows == windows(LocalText(path, tokenizer="bytes", seq_len=24, batch_size=1), 3 * 4 + 2 * 6)

    other = LocalText(write_folder(tmp_path / "other", 1, 30, "other"))
    (result,) = trainer().validate(model, other, ckpt_path=tmp_path / "a.ckpt", verbose=False)
    assert result["bytes"] == len("".join(other.held_out_text()).encode())
