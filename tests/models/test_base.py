"""What the base class does for every model, under a plain Lightning trainer."""

import copy
import math

import lightning as L
import pytest
import torch
from torch import nn

from lm_lightning import UserError, load
from lm_lightning.batch import IGNORE
from lm_lightning.data import LocalText
from lm_lightning.models import GCLM, Features, LanguageModel
from lm_lightning.optim import OptimSettings
from tests.models.losses import loss_of


class Bigram(LanguageModel):
    def __init__(self, vocab_size, penalty=0.0, **kwargs):
        super().__init__(vocab_size, **kwargs)
        self.embedding, self.head, self.blocks = nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size), []
        self.penalty = penalty

    def hidden(self, ids, cache=None):
        return Features(self.embedding(ids), {"size": (self.penalty, self.head.weight.square().mean())})


class Doubled(Bigram):
    def logits(self, hidden):
        return 2 * self.head(hidden)


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)


def batch_of(targets):
    scored = targets != IGNORE
    inputs, source = targets.clamp(min=0).roll(1, 1), torch.zeros(len(targets), dtype=torch.long)
    return {"inputs": inputs, "targets": targets, "bytes": scored.long(), "is_text": scored, "source": source}


class Gradients(L.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        self.seen = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("clip", [None, 0.01])
def test_gradients_are_those_of_the_mean_over_scored_tokens(micro_batch, clip):
    torch.manual_seed(0)
    targets = torch.randint(10, (4, 12)).masked_fill(torch.arange(12) >= torch.tensor([[12], [1], [5], [0]]), IGNORE)
    model, watch = Bigram(10, penalty=0.5, optim=OptimSettings(clip=clip)), Gradients()
    plain = copy.deepcopy(model)
    loss = nn.functional.cross_entropy(plain(batch_of(targets)["inputs"]).mT, targets)
    (loss + 0.5 * plain.head.weight.square().mean()).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), clip or math.inf)

    batches = iter([batch_of(rows) for rows in targets.split(micro_batch)])
    trainer(max_steps=1, accumulate_grad_batches=4 // micro_batch, callbacks=[watch]).fit(model, batches)
    torch.testing.assert_close(watch.seen, {name: parameter.grad for name, parameter in plain.named_parameters()})
    assert model.results["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert model.results["train/loss"] == pytest.approx(loss.item())  # without the auxiliary loss
    assert model.results["train/size"] == pytest.approx(plain.head.weight.square().mean().item())
    assert model.results["train/tokens"] == 18


def test_a_model_with_its_own_logits_is_scored_by_them():
    model, batch = Doubled(10), batch_of(torch.tensor([[1, 2, 3, IGNORE]]))
    wanted = nn.functional.cross_entropy(model(batch["inputs"]).mT, batch["targets"], reduction="sum")
    total = loss_of(model, batch["inputs"], batch["targets"])[0]
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (total, wanted)))


def test_a_uniform_model_over_256_bytes_scores_8_bits_per_byte(story):
    model = Bigram(257)
    nn.init.zeros_(model.head.weight)
    nn.init.zeros_(model.head.bias).data[256] = -100  # the separator
    corpus = LocalText(path=str(story), tokenizer="bytes", reduce_vocab=False, seq_len=50, batch_size=3)
    (scores,) = trainer().validate(model, datamodule=corpus, verbose=False)
    assert scores["val/bpb"] == pytest.approx(8, abs=1e-6)
    assert scores["val/bytes"] == len("".join(corpus.held_out_text()).encode())


def test_a_plain_trainer_fits_saves_and_resumes(tmp_path, story):
    def fit(steps, path=None):
        corpus = LocalText(path=str(story), tokenizer="bytes", seq_len=16, batch_size=2)
        torch.manual_seed(0)
        optim = OptimSettings(schedule="constant", warmup=0)
        model = GCLM(corpus.tokenizer.vocab_size, 16, width=8, layers=1, optim=optim)
        fitter = trainer(max_steps=steps)
        fitter.fit(model, datamodule=corpus, ckpt_path=path)
        fitter.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return load(tmp_path / f"{steps}.ckpt")

    whole = fit(6)
    fit(3)
    torch.testing.assert_close(fit(6, tmp_path / "3.ckpt").state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert GCLM.load_from_checkpoint(tmp_path / "6.ckpt").tokenizer.decode(whole.tokenizer.encode("cat")) == "cat"


def test_weights_that_are_tied_differently_do_not_load_in_silence(caplog):
    separate, tied = Bigram(4), Bigram(4)
    tied.head.weight = tied.embedding.weight
    with pytest.raises(UserError, match=r"embedding\.weight and head\.weight differ there, and are tied here"):
        tied.load_weights(separate.state_dict(), "a.ckpt")
    separate.load_weights(tied.state_dict(), "b.ckpt")
    assert "are tied in b.ckpt" in caplog.text


def test_a_corpus_with_more_ids_than_the_model_is_refused(story):
    corpus = LocalText(path=str(story), tokenizer="bytes", seq_len=16)
    with pytest.raises(UserError, match="does not fit the model"):
        trainer(max_steps=1).fit(Bigram(10), datamodule=corpus)
