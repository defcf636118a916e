import pytest
import torch

from lm_lightning.inference.decoder import BatchDecoder
from tests.models.lively import lively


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
