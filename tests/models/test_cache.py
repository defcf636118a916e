import pytest
import torch
from torch.testing import assert_close

from lm_lightning import UserError
from lm_lightning.checks.suite import randomised
from lm_lightning.models import Cache
from tests.models.tiny import tiny

IDS = torch.randint(257, (3, 64), generator=torch.Generator().manual_seed(0))


def after(model, prompt):
    cache = Cache()
    model(prompt, cache)
    return cache


@pytest.mark.parametrize(
    ("name", "options"),
    [("GCLM", {}), ("GPT", {}), ("RWKV", {}), ("RWKV7", {}), ("SpikeWhale", {}), ("SpikeWhale", {"derf": True})],
)
@torch.no_grad()
def test_joined_prompts_of_different_lengths_decode_as_they_do_alone(name, options):
    model, lengths = randomised(tiny(name, seq_len=64, **options)).eval(), [1, 12, 5]
    cache = Cache.join([after(model, row[None, :length]) for row, length in zip(IDS, lengths, strict=True)])
    following = torch.tensor(lengths)[:, None] + torch.arange(50)
    pieces = IDS.gather(1, following).split([1, 1, 3, 44, 1], 1)  # the long piece outgrows the key-value buffers
    logits = torch.cat([model(piece, cache) for piece in pieces], 1)
    assert_close(logits, model(IDS).take_along_dim(following[..., None], 1), rtol=1e-4, atol=1e-4)


def test_caches_that_are_empty_or_hold_several_rows_cannot_be_joined():
    model = tiny("GPT")
    with pytest.raises(UserError, match="run the model"):
        Cache.join([after(model, IDS[:1, :4]), Cache()])
    with pytest.raises(UserError, match="batch size of 1"):
        Cache.join([after(model, IDS[:1, :4]), after(model, IDS[:, :4])])
