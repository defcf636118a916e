import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lm_lightning import models
from lm_lightning.batch import IGNORE
from lm_lightning.models.cache import token_positions
from tests.models.lively import lively
from tests.models.tiny import TINY

LENGTHS = [[7, 1, 13, 3], [24], [2, 2, 20]]
IDS = torch.randint(257, (3, 24), generator=torch.Generator().manual_seed(0))
DOCUMENTS = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in LENGTHS])


def assert_no_leak(model):
    rows = zip(IDS, LENGTHS, strict=True)
    alone = torch.cat([torch.cat([model(ids[None]) for ids in row.split(lengths)], 1) for row, lengths in rows])
    packed = model(IDS, documents=DOCUMENTS)
    assert_close(packed, alone, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(model(IDS), alone, atol=1e-2)
    first = next(model.parameters())
    gradients = [torch.autograd.grad(logits.sin().mean(), first) for logits in (packed, alone)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", TINY)
def test_packed_documents_get_the_logits_and_gradients_that_they_get_alone(name):
    model = lively(name)
    assert model.separates_documents or name not in ("GPT", "Pretrained", "SpikeWhale")
    assert_no_leak(model)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2},
        {"model_type": "bloom", "hidden_size": 32, "n_layer": 2, "n_head": 2},
        {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2},
        {"model_type": "opt", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 32},
        TINY["Pretrained"]["config"] | {"model_type": "mistral", "sliding_window": 5},
    ],
    ids=lambda config: config["model_type"],
)
def test_no_family_of_transformers_leaks(config):
    assert_no_leak(lively("Pretrained", config=config))


def test_a_subclass_whose_hidden_takes_no_documents_is_padded():
    class Mine(models.GPT):
        def hidden(self, ids, cache=None):
            return super().hidden(ids, cache)

    model = Mine(257, 32, **TINY["GPT"])
    model.load_state_dict(lively("GPT").state_dict())
    assert not model.separates_documents
    assert_no_leak(model)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_positions_restart_in_each_document(lengths):
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    assert token_positions(documents, None, documents)[0].tolist() == [t for n in lengths for t in range(n)]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_skipping_the_head_for_unscored_tokens_changes_no_loss_or_gradient(share, hooked):
    model, rows = lively("GPT"), []
    if hooked:
        model.head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[:-1].numel()))
    targets = IDS.roll(1).where(torch.rand(IDS.shape) < share, IGNORE)
    results = []
    for model.skips_unscored in (False, True):
        total, nats, _ = model.objective(IDS, targets, DOCUMENTS)
        results.append([total, nats, torch.autograd.grad(total, list(model.parameters()))])
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not hooked or rows[-1] <= (targets != IGNORE).sum() + 16
