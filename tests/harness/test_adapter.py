import pytest
import tokenizers
import torch
import transformers
from lm_eval.api.instance import Instance

import lm_lightning
from lm_lightning.errors import UserError
from lm_lightning.harness import HarnessLM
from lm_lightning.models import Pretrained
from lm_lightning.tokenization import train_bpe
from tests.models.families import write_model
from tests.models.lively import lively
from tests.models.tiny import TINY

EOS = 256


def requests(*rows):
    return [Instance("loglikelihood", {}, row, index) for index, row in enumerate(rows)]


@torch.no_grad()
def log_p(model, context, continuation):
    """One token at a time, with no batch."""
    ids = [*context, *continuation]
    steps = range(len(context), len(ids))
    return sum(float(model(torch.tensor([ids[:end]]))[0, -1].log_softmax(0)[ids[end]]) for end in steps)


def ascii_only(model):
    model.head.bias.data[128:] = -100
    return model


@pytest.mark.parametrize("name", TINY)
def test_batched_log_likelihoods_equal_the_plain_sum(name):
    model = lively(name)
    pairs = [("a cat", " sat"), ("Q:", "a"), ("a much longer one", " é"), ("Q:", "b"), ("", "x"), (" ", "y"), ("z", "")]
    expected = [log_p(model, context.strip().encode() or [EOS], rest.encode()) for context, rest in pairs]
    expected[5] = log_p(model, [EOS], b" y")
    scores = HarnessLM(model, batch_size=3).loglikelihood(requests(*pairs), disable_tqdm=True)
    assert [total for total, _ in scores] == pytest.approx(expected, abs=1e-4)


def test_only_the_greedy_continuation_is_called_greedy():
    model = ascii_only(lively())
    best = "".join(lm_lightning.generate(model, "go", max_new_tokens=3, temperature=0))
    wrong = best[:-1] + chr(ord(best[-1]) ^ 1)
    scores = HarnessLM(model).loglikelihood(requests(("go", best), ("go", wrong)))
    assert [greedy for _, greedy in scores] == [True, False]


def test_text_longer_than_the_window_has_each_token_scored_once(caplog):
    model = lively()
    adapter = HarnessLM(model, max_length=4)
    windows = [([EOS], b"0123"), (b"3", b"4567"), (b"567", b"89")]
    expected = sum(log_p(model, *window) for window in windows)
    assert adapter.loglikelihood_rolling(requests(("0123456789",), ("",))) == pytest.approx([expected, 0], abs=1e-4)
    assert not caplog.messages
    [(total, _)] = adapter.loglikelihood(requests(("abcdef", "gh")))
    assert total == pytest.approx(log_p(model, b"def", b"gh"), abs=1e-4)
    assert "1 prompts lose their start" in caplog.text


def test_a_continuation_that_merges_into_the_context_is_still_paid_for():
    model = lively(tokenizer=train_bpe(["ab ab"], 258))
    [(total, _)] = HarnessLM(model).loglikelihood(requests(("a", "b")))
    assert total == pytest.approx(log_p(model, model.tokenizer.encode("a"), model.tokenizer.encode("b")), abs=1e-4)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_batched_generation_equals_generate_past_the_window_and_stops_where_told(batch_size):
    model, prompts = ascii_only(lively()), ["a", "sixteen letters.", "", "in between"]
    expected = ["".join(lm_lightning.generate(model, text, max_new_tokens=40, temperature=0)) for text in prompts]
    stop = expected[0][5:7]
    rows = [(text, {"max_gen_toks": 40}) for text in prompts] + [("a", {"until": stop}), ("a", {"max_gen_toks": 3})]
    answers = HarnessLM(model, batch_size).generate_until(requests(*rows))
    assert answers == [*expected, expected[0].partition(stop)[0], expected[0][:3]]


@pytest.mark.parametrize(("context", "continuation"), [("left the lo", "ck"), ("left the lo", "ck gate"), ("t", "he")])
def test_a_sentencepiece_continuation_gains_no_space_and_loses_no_letter(tmp_path, context, continuation):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator(["left the lock gate"], trainer)
    folder = write_model(
        tmp_path, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    )
    before, after = HarnessLM(Pretrained(name=folder))._encode_pair(context, continuation)
    assert before and backend.decode(before + after) == context + continuation
    assert backend.decode(after).endswith(continuation)


def test_a_model_that_needs_bos_gets_the_answers_of_the_harnesss_own_back_end(tmp_path):
    from lm_eval.models.huggingface import HFLM

    folder = write_model(tmp_path)
    ours, theirs = HarnessLM(Pretrained(name=folder)), HFLM(folder, device="cpu")
    pairs = requests(("the", " lock"), ("", "lock"), ("<bos>a<eos>b", "c"))
    texts = requests(("a barge",), ("<bos>x",))
    prompts = requests(*[(text, {"until": ["zz"], "max_gen_toks": 6}) for text in ("a", "one<eos>two", "three")])
    assert [score for score, _ in ours.loglikelihood(pairs)] == pytest.approx(
        [score for score, _ in theirs.loglikelihood(pairs)], abs=1e-4
    )
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-4)
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)


def test_sampling_follows_the_tasks_options():
    adapter, options = HarnessLM(ascii_only(lively())), {"max_gen_toks": 8, "do_sample": True}
    rows = [("a", options), ("a", options), ("a", options | {"top_k": 1}), ("a", {"max_gen_toks": 8})]
    one, other, narrow, greedy = adapter.generate_until(requests(*rows))
    assert one != other
    assert narrow == greedy
    with pytest.raises(UserError, match="num_beams"):
        adapter.generate_until(requests(("a", {"num_beams": 2})))


def test_a_window_that_the_model_cannot_read_is_refused():
    with pytest.raises(UserError, match="--max_length 33 is more than this model's 32"):
        HarnessLM(lively(), max_length=33)
