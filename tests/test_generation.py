import math
from collections import Counter

import pytest
import torch

from lm_lightning import UserError, generate
from lm_lightning.errors import printable
from lm_lightning.inference.decoder import BatchDecoder, context_window
from lm_lightning.inference.generation import Sampling
from lm_lightning.models import GCLM
from lm_lightning.tokenization import ReducedTokenizer, load_tokenizer


def untrained(**options):
    torch.manual_seed(0)
    tokenizer = ReducedTokenizer(load_tokenizer("bytes"), list(b"abc"))
    model = GCLM(tokenizer.vocab_size + 5, 16, width=8, layers=1, global_kernel=4, **options).eval()
    model.tokenizer = tokenizer
    model.head.bias.data[tokenizer.eos_id] = -100
    return model


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.062, 0.685, 0.007, 0.247]),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.85}, [0.158, 0.526, 0, 0.316]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(options, shares):
    sampling, generator = Sampling(**{"temperature": 1} | options), torch.Generator().manual_seed(0)
    counts = Counter(sampling.draw(torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), generator) for _ in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert all(shares[token] for token in counts)


def test_a_seed_repeats_the_text_and_leaves_the_global_state_alone():
    model, state = untrained(), torch.get_rng_state()
    first, again, other = ("".join(generate(model, "ab", max_new_tokens=40, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(state, torch.get_rng_state())


def test_padding_ids_are_never_drawn():
    model = untrained()
    model.head.bias.data[[0, 1, -1]] = 100
    model.head.bias.data[model.tokenizer.encode("c")] = 50
    assert "".join(generate(model, max_new_tokens=30)) == "c" * 30


def test_only_whole_characters_come_out():
    text = "".join(generate(untrained(), "a", max_new_tokens=400, seed=0))
    assert "\ufffd" not in text and not text.isascii()


def test_the_separator_ends_the_text():
    model = untrained()
    model.head.bias.data[model.tokenizer.eos_id] = 100
    assert list(generate(model, "a")) == []


@pytest.mark.parametrize("positions", [None, 0])
def test_decoding_past_the_window_equals_a_full_pass_over_what_is_kept(positions):
    model = untrained(positions=positions)
    decoder, ids = BatchDecoder(model, context_window(model)), torch.randint(3, 200, (1, 50))
    for count in range(1, 51):
        logits, kept = decoder.next_logits(ids[:, :count]), decoder.seen.shape[1]
        assert kept == count if positions == 0 else min(count, 12) <= kept <= 16
        torch.testing.assert_close(logits, model(ids[:, count - kept : count])[:, -1])


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": math.inf},
        {"temperature": math.nan},
        {"seed": 10**30},
        {"top_p": 0},
        {"top_k": 0},
        {"max_new_tokens": 0},
    ],
)
def test_impossible_options_are_refused_by_name(option):
    with pytest.raises(UserError, match=next(iter(option))):
        generate(untrained(), **option)


def test_control_characters_do_not_reach_a_terminal():
    assert printable("a\x1b[2J\n\té") == "a\ufffd[2J\n\té"
