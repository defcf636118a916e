import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lm_lightning.inference import replay
from lm_lightning.inference.decoder import BatchDecoder
from tests.models.lively import lively
from tests.models.tiny import TINY

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("uses_cache", [True, False])
def test_logits_equal_a_fresh_pass_over_the_window_whatever_came_before(uses_cache):
    model = lively()
    model.uses_cache = uses_cache
    decoder, ids = BatchDecoder(model, window=8), torch.randint(256, (3, 20))
    starts = {3: 0, 4: 0, 7: 0, 8: 0, 9: 3, 11: 3, 12: 6, 20: 12, 5: 0}
    for length, start in starts.items():
        torch.testing.assert_close(decoder.next_logits(ids[:, :length]), model(ids[:, start:length])[:, -1])
    for _ in range(2):  # other rows, and then the same ones again
        torch.testing.assert_close(decoder.next_logits(ids.flip(0)[:, :6]), model(ids.flip(0)[:, :6])[:, -1])


def test_a_longer_row_costs_only_its_new_tokens():
    model, lengths = lively(), []
    model.embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    decoder, ids = BatchDecoder(model, window=None), torch.randint(256, (2, 9))
    for length in 5, 6, 9:
        decoder.next_logits(ids[:, :length])
    assert lengths == [5, 1, 3]


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are recorded. Without a GPU, each is a trace: fixed operations on fixed memory."""
    record, recorded = replay.record, []

    def trace(step):
        return make_fx(lambda: step())()

    monkeypatch.setattr(replay, "DEVICES", (DEVICE,))
    monkeypatch.setattr(replay, "MIN_STEPS", 4)
    recorder = record if DEVICE == "cuda" else trace
    monkeypatch.setattr(replay, "record", lambda step: recorded.append(recorder(step)) or recorded[-1])
    return recorded


def assert_decodes(model, window=None, steps=6):
    decoder, ids = BatchDecoder(model.to(DEVICE), window, steps), torch.randint(256, (2, 14), device=DEVICE)
    for length in range(3, 15):
        seen = ids[:, 4 * (length > (window or 14)) : length]
        torch.testing.assert_close(decoder.next_logits(ids[:, :length]), model(seen)[:, -1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", sorted(TINY.keys() - {"Pretrained"}))
def test_a_replayed_graph_decodes_as_a_fresh_pass_does_also_beyond_its_length(name, graphs, caplog):
    assert_decodes(lively(name))
    assert len(graphs) == 2 and not caplog.text


def test_a_graph_ends_where_the_window_slides(graphs, caplog):
    assert_decodes(lively(), window=12, steps=100)
    assert len(graphs) == 1 and not caplog.text


def test_a_model_that_a_graph_gets_wrong_decodes_the_plain_way_and_says_so_once(graphs, caplog):
    model = lively("GPT")
    hidden = model.hidden
    model.hidden = lambda ids, cache: hidden(ids, cache).roll(0 if cache is None or cache.shortfall is None else 1, 2)
    for _ in range(2):
        assert_decodes(model)
    assert len(graphs) == 1 and caplog.text.count("without a CUDA graph: its logits differ") == 1
