import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lm_lightning import models
from lm_lightning.batch import IGNORE, PADDING, CorpusLayout
from lm_lightning.models.cache import token_positions
from tests.models.families import tiny_config
from tests.models.lively import lively
from tests.models.losses import loss_of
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


@pytest.mark.parametrize("opening", [0, 3, 70])
def test_the_compact_layout_gives_each_document_its_own_logits_and_gradients(opening):
    model = lively("Pretrained", config=TINY["Pretrained"]["config"] | {"max_position_embeddings": 512})
    model.use_compact_layout()
    assert model.is_compact
    lengths = [[75, 330, 80], [90, 200]]
    ids, documents = torch.randint(257, (2, 512)), torch.full((2, 512), PADDING)
    for row, sizes in enumerate(lengths):
        documents[row, : sum(sizes)] = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids[token_positions(ids, None, documents) < opening] = 7
    parts = ids[documents != PADDING].split([size for sizes in lengths for size in sizes])
    alone = torch.cat([model(part[None])[0] for part in parts])
    packed = model(ids, documents=documents)[documents != PADDING]
    assert_close(packed, alone, atol=2e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(logits.sin().mean(), next(model.parameters())) for logits in (packed, alone)]
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_the_compact_layout_gives_way_to_a_sliding_window_that_is_shorter_than_the_batch():
    config = TINY["Pretrained"]["config"] | {"model_type": "mistral", "sliding_window": 8}
    model = lively("Pretrained", config=config, seq_len=8)
    model.use_compact_layout()
    assert model.is_compact
    assert_no_leak(model)


@pytest.mark.parametrize("is_packed", [True, False])
def test_longrope_chooses_its_table_by_each_document_and_not_by_the_window(is_packed):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    config = tiny_config("phi3", original_max_position_embeddings=10, rope_parameters=rope, sliding_window=None)
    model = lively("Pretrained", config=config.to_dict())
    if is_packed:
        assert_no_leak(model)
        return
    targets = IDS.roll(-1, 1).masked_fill(torch.arange(24) >= torch.tensor([[6], [20], [9]]), IGNORE)
    alone = [
        torch.nn.functional.cross_entropy(model(ids[None, :n])[0], wanted[:n], reduction="sum").item()
        for ids, wanted, n in zip(IDS, targets, (6, 20, 9), strict=True)
    ]
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (scores,) = trainer.validate(model, DataLoader([{"inputs": IDS, "targets": targets}], None), verbose=False)
    assert scores["val/loss"] == pytest.approx(sum(alone) / 35, rel=1e-5)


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
    for has_prompts in (False, True):
        model.corpus_layout = CorpusLayout(has_prompts=has_prompts)
        total, nats, _ = loss_of(model, IDS, targets, DOCUMENTS)
        results.append([total, nats, torch.autograd.grad(total, list(model.parameters()))])
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not hooked or rows[-1] <= (targets != IGNORE).sum() + 16
