"""Distillation, held against the formula on whole logits, and run from the command line."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks import distillation as benchmark
from lm_lightning import UserError, checkpoint, load
from lm_lightning.cli import building, options
from lm_lightning.models import GPT
from lm_lightning.objectives import IGNORE, Distillation, Objective
from lm_lightning.ops import loss as fused
from lm_lightning.tokenization import train_bpe
from tests.finetune.chats import write_chat_model, write_colours
from tests.models.lively import lively
from tests.models.tiny import TINY
from tests.objectives.test_objectives import INPUTS, TARGETS, applied_gradients, trainer
from tests.runs import FLOAT32, Job, assert_same_run, column, result, run, saved, tiny, write_corpus
from tests.training.compilers import Compiler
from tests.training.faults import plant

BATCH = {"inputs": INPUTS, "targets": TARGETS}  # its rows have 12, 1, 5 and 0 scored tokens
SCORED = TARGETS != IGNORE


def taught_by(teacher, folder, **settings):
    checkpoint.save(teacher, folder / "teacher.ckpt")
    return Distillation(str(folder / "teacher.ckpt"), **settings)


def whole_loss(student, teacher, alpha=0.9, temperature=1.0):
    """The summed loss, the mean KL and the nats, from whole logits. Ids from 257 on are padding."""
    q, p = student(INPUTS)[SCORED], teacher(INPUTS)[SCORED].detach()
    p = F.pad(p, (0, q.shape[1] - p.shape[1]), value=-math.inf)
    kl = F.kl_div((q / temperature).log_softmax(1), (p / temperature).softmax(1), reduction="sum")
    nats = F.cross_entropy(student(INPUTS).mT, TARGETS, reduction="none")
    return alpha * temperature**2 * kl + (1 - alpha) * nats.sum(), kl / SCORED.sum(), nats


def gradients(model, total):
    return torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(fused.CHUNK_ELEMENTS, "cpu", 4 * 5 * 257)  # five positions at a time


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(257, 257), (257, 320), (320, 257)])
def test_chunks_equal_whole_logits_with_scales_caps_and_padding_rows(
    tmp_path, small_chunks, is_hooked, student_rows, teacher_rows
):
    student = lively("RWKV", vocab_size=student_rows)
    student.head = torch.nn.Linear(32, student_rows)  # with a bias
    if is_hooked:
        student.head.register_forward_hook(lambda module, inputs, output: 2 * output)
    objective = taught_by(lively("GPT", vocab_size=teacher_rows, width=16), tmp_path, alpha=0.7, temperature=2)
    student.logit_scale, student.logit_softcap = 0.5, 3.0
    objective.teacher.logit_scale, objective.teacher.logit_softcap = 2.0, 5.0
    objective.check(student)

    found = objective(student, BATCH, student.states(BATCH))
    total, kl, nats = whole_loss(student, objective.teacher, alpha=0.7, temperature=2)
    assert_close((found.total, found.means["kl"], found.nats, found.count), (total, kl, nats, SCORED.sum()))
    assert_close(gradients(student, found.total), gradients(student, total), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", TINY)
def test_a_teacher_equal_to_the_student_has_nothing_to_teach(tmp_path, name):
    student = lively(name, vocab_size=264)
    loss = taught_by(student, tmp_path, alpha=1, temperature=2)(student, BATCH, student.states(BATCH))
    assert abs(loss.total.item()) < 1e-4
    assert max(gradient.abs().max() for gradient in gradients(student, loss.total)) < 1e-3


def test_a_one_hot_teacher_gives_the_cross_entropy(tmp_path):
    student, objective = lively("GCLM"), taught_by(lively("GPT"), tmp_path, alpha=1)
    objective.teacher.hidden = lambda ids, cache: F.one_hot(TARGETS.clamp(min=0), 257).log()
    objective.teacher.logits = lambda hidden: hidden
    found, wanted = (each(student, BATCH, student.states(BATCH)).total for each in (objective, Objective()))
    assert_close(found, wanted)
    assert_close(gradients(student, found), gradients(student, wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("name", ["GCLM", "RWKV"])
def test_a_gpt_teaches_by_the_mean_over_a_steps_tokens_even_if_a_micro_batch_has_none(tmp_path, name, micro_batch):
    student, teacher = lively(name, optim={"clip": None}), lively("GPT", dropout=0.5)
    total, kl, nats = whole_loss(student, teacher)
    wanted = gradients(student, total / SCORED.sum())
    student.objective = taught_by(teacher, tmp_path)
    assert_close(tuple(applied_gradients(student, micro_batch).values()), wanted, rtol=1e-3, atol=1e-4)
    assert student.results["train/kl"] == pytest.approx(kl.item(), rel=1e-4)
    assert student.results["train/loss"] == pytest.approx(nats[SCORED].mean().item(), rel=1e-4)


@pytest.mark.parametrize("teacher_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_16_bits_give_nearly_the_same_loss(tmp_path, small_chunks, precision, teacher_dtype):
    student, teacher = lively("GCLM"), lively("GPT")
    kl = whole_loss(student, teacher)[1]
    student.objective = taught_by(teacher, tmp_path, teacher_dtype=teacher_dtype)
    trainer(max_steps=1, precision=precision).fit(student, iter([(INPUTS, TARGETS)]))
    assert student.results["train/kl"] == pytest.approx(kl.item(), rel=0.03)


def test_a_compiled_step_stays_compiled_and_has_the_same_gradient(tmp_path, monkeypatch):
    Compiler(monkeypatch)
    student, teacher = lively("GPT", layers=1, optim={"clip": None}), lively("GPT", layers=1, seed=1)
    wanted = gradients(student, whole_loss(student, teacher)[0] / SCORED.sum())
    student.objective = taught_by(teacher, tmp_path)
    monkeypatch.setattr(student.acceleration, "_is_worth_compiling", lambda *_: True)  # as `auto` finds on a GPU
    monkeypatch.setattr(student.acceleration, "release", lambda: None)
    monkeypatch.setattr(student.acceleration, "update", lambda function, *_, **__: function)
    assert_close(tuple(applied_gradients(student, 4).values()), wanted, rtol=1e-3, atol=1e-4)
    assert student.acceleration.is_compiled


def test_memory_beyond_the_weights_and_their_gradients_does_not_grow_with_the_vocabulary(monkeypatch):
    monkeypatch.setitem(fused.CHUNK_ELEMENTS, "cpu", 2**19)
    small, large = (benchmark.measure(vocab_size, tokens=256, width=32) for vocab_size in (2**10, 2**13))
    assert large["chunked"][0] < 1.05 * small["chunked"][0]
    assert large["whole"][0] > 7 * small["whole"][0]


def test_the_teachers_forward_pass_counts_as_flops(tmp_path):
    student, teacher = lively("GCLM"), lively("GPT", width=64)
    alone, student.objective = student.flops_per_token(), taught_by(teacher, tmp_path)
    assert student.flops_per_token() == alone + teacher.flops_per_token() / 3


# From the command line


def student(run_dir, text, teacher, *extra, steps=12):
    """The config has `reduce_vocab`, and names no tokenizer."""
    flags = ["--data.tokenizer", "null", "--objective", "Distillation", "--objective.teacher", teacher]
    return tiny(run_dir, text, *flags, *FLOAT32, *extra, steps=steps)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, story):
    folder = tmp_path_factory.mktemp("teacher") / "run"
    small = ["--model.width", 16, "--model.layers", 1, "--data.tokenizer", "bpe:280", "--data.seq_len", 32]
    run("fit", "--config", "configs/gpt.yaml", *small, "--data.path", story, "--max_tokens", 4000, "--run_dir", folder)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory, story, teacher):
    folder = tmp_path_factory.mktemp("student") / "run"
    run(*student(folder, story, teacher, "--model.dropout", 0.1))
    return folder


def test_the_student_takes_its_teachers_tokenizer_and_learns(teacher, whole):
    assert load(whole).tokenizer.fingerprint == load(teacher).tokenizer.fingerprint
    first, second = column(whole, "val/kl")
    assert second < first


def test_with_no_share_for_the_teacher_the_run_is_a_plain_one(tmp_path, story, teacher):
    run(*student(tmp_path / "taught", story, teacher, "--objective.alpha", 0, "--model.dropout", 0.1, steps=3))
    run(*tiny(tmp_path / "plain", story, *FLOAT32, "--data.tokenizer", "bpe:280", "--model.dropout", 0.1, steps=3))
    for name in ("train/loss", "val/bpb"):
        assert column(tmp_path / "taught", name) == pytest.approx(column(tmp_path / "plain", name), rel=1e-4)


def test_a_resume_is_exact_and_needs_the_same_teacher_and_the_checkpoint_needs_none(tmp_path, story, teacher, whole):
    path, folder = tmp_path / "teacher.ckpt", tmp_path / "run"
    checkpoint.save(load(teacher), path)
    arguments = student(folder, story, path, "--model.dropout", 0.1)
    with pytest.raises(SystemExit):
        run(*arguments, *plant("Signal", step=4))
    changed = load(teacher)
    changed.head.weight.data[0, 0] += 1
    checkpoint.save(changed, path)
    with pytest.raises(UserError, match=r"teacher.* has changed since the run started"):
        run(*arguments)
    shutil.copy(teacher / "checkpoints/last.ckpt", path)
    run(*arguments)
    assert_same_run(folder, whole)

    path.unlink()
    run("validate", "--ckpt_path", folder, "--output", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["val/bpb"] == pytest.approx(result(whole)["val/bpb"])
    assert saved(folder)["state_dict"].keys() == load(folder).state_dict().keys()


def test_two_ranks_train_as_one_does(tmp_path, story, teacher):
    run(*student(tmp_path / "one", story, teacher, steps=3))
    two = ["--data.batch_size", 2, "--config", "configs/trainer/ddp.yaml"]
    Job(student(tmp_path / "two", story, teacher, *two, *FLOAT32, steps=3), 2).finish()
    for name in ("train/kl", "train/grad_norm", "val/kl", "val/bpb"):
        assert column(tmp_path / "two", name) == pytest.approx(column(tmp_path / "one", name), rel=2e-3)


def test_inspect_and_size_use_the_teachers_tokenizer(tmp_path, story, teacher):
    flags = ["--config", "configs/gpt.yaml", "--data.path", story, "--objective", "Distillation"]
    flags += ["--objective.teacher", teacher]
    run("inspect", *flags, "--output", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["vocab_size"] == load(teacher).vocab_size
    model, _ = building.build(options.parse(options.run_parser("fit"), [*map(str, flags), "--size", "50k"]))
    assert model.vocab_size == load(teacher).vocab_size


def test_a_hub_model_teaches_chats_and_their_end_token_even_if_it_pads_with_it(tmp_path, story):
    base, chats = write_chat_model(tmp_path / "base"), write_colours(tmp_path / "chats.jsonl")
    for name, key, value in ("config", "pad_token_id", 257), ("tokenizer_config", "pad_token", "<|end|>"):
        file = tmp_path / "base" / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    flags = ["--config", "configs/data/chat.yaml", "--data.path", chats, "--data.seq_len", 128]
    arguments = student(tmp_path / "run", None, base, *flags, "--objective.alpha", 1, steps=2)
    run(*arguments)

    model, corpus = building.build(options.parse(options.run_parser("fit"), [str(word) for word in arguments[1:]]))
    model.load_state_dict(saved(tmp_path / "run")["state_dict"])
    divergences, last_targets = [], set()
    for batch in corpus.val_dataloader():
        for inputs, targets, documents in zip(batch["inputs"], batch["targets"], batch["documents"], strict=True):
            for number in documents[targets != IGNORE].unique():  # each conversation alone
                ids, wanted = inputs[None, documents == number], targets[documents == number]
                q, p = (each(ids)[0, wanted != IGNORE].log_softmax(1) for each in (model, model.objective.teacher))
                divergences += F.kl_div(q, p, reduction="none", log_target=True).sum(1).tolist()
                last_targets.add(int(wanted[wanted != IGNORE][-1]))
    assert last_targets == {model.tokenizer.as_transformers.pad_token_id}
    assert result(tmp_path / "run")["val/kl"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)


def test_text_that_the_teacher_was_trained_on_is_not_held_out(tmp_path, story, teacher):
    other = write_corpus(tmp_path, seed=1)
    with pytest.raises(UserError, match="is also training text"):
        run(*student(tmp_path / "run", other, teacher, "--data.validation_path", story))


class Mine(GPT):
    pass


def test_a_teacher_that_cannot_teach_is_refused_by_name_before_the_run_starts(tmp_path, story, teacher):
    other_bpe = train_bpe(["other words, other merges. " * 50 + "abcdefghijklmnopqrstuvwxyz " * 9], 280)
    checkpoint.save(lively("GCLM", other_bpe, width=16, global_kernel=8), tmp_path / "other.ckpt")
    checkpoint.save(lively("Pretrained"), tmp_path / "short.ckpt")
    own = Mine(257, 32, width=8, layers=1, heads=2)
    checkpoint.save(own, tmp_path / "wordless.ckpt")
    own.tokenizer = lively().tokenizer
    checkpoint.save(own, tmp_path / "own.ckpt")
    cases = [
        ("null", [], "needs a teacher"),
        (tmp_path / "absent", [], r"The teacher .*absent cannot be used: there is no checkpoint"),
        (story, [], "not a checkpoint"),
        (tmp_path / "wordless.ckpt", [], "has no tokenizer"),
        (tmp_path / "own.ckpt", [], "name the class with --objective.teacher_class"),
        (tmp_path / "short.ckpt", ["--data.seq_len", 200], r"teacher .*short.ckpt .* --data.seq_len 128 or less"),
        (teacher, ["--data.tokenizer", "bytes"], r"\(bytes\) and the teacher's \(bpe:280.*\) differ: id \d+"),
        (teacher, ["--data.tokenizer", "bpe:300"], "bpe:300 would train other tokens"),
        (teacher, ["--model.init_from", tmp_path / "other.ckpt"], r"\(bpe:280\) and the teacher's .* differ"),
        (teacher, ["--objective.alpha", 2], "alpha must be from 0 to 1"),
        (teacher, ["--objective.temperature", 0], "temperature must be above 0"),
    ]
    for name, flags, message in cases:
        with pytest.raises(UserError, match=message):
            run(*student(tmp_path / "run", story, name, *flags))
        assert not (tmp_path / "run").exists()
    named = ["--objective.teacher_class", f"{__name__}.Mine"]
    run(*student(tmp_path / "run", story, tmp_path / "own.ckpt", *named, steps=1))
    assert result(tmp_path / "run")["val/kl"] > 0
