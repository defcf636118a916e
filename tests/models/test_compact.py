"""The compact layout keeps one copy of an opening that neighbouring documents share."""

from itertools import chain

import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.batch import PADDING
from lm_lightning.models.pretrained.compact import Layout


@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_each_token_sees_exactly_its_own_documents_tokens_up_to_itself(texts):
    ids = torch.tensor([[token for text in texts for token in text] + [0]])
    documents = torch.tensor([[number for number, text in enumerate(texts) for _ in text] + [PADDING]])
    layout = Layout.of(ids, documents, torch.float32)
    prefixes = [[tuple(text[: end + 1]) for end in range(len(text))] for text in texts]
    for place, prefix in zip(layout.origins[0, :-1], chain(*prefixes), strict=True):
        is_visible = layout.blocks[0].bias[place] == 0
        assert tuple(layout.ids[0, is_visible].tolist()) == prefix
        assert layout.positions[0, is_visible].tolist() == list(range(len(prefix)))
    kept = sum(len(set(own) - set(before)) for before, own in zip([[], *prefixes], prefixes, strict=False))
    assert layout.ids.count_nonzero() == kept
