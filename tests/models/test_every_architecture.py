import pytest
import torch
from torch.testing import assert_close

from lm_lightning import models
from lm_lightning.checks import run_checks
from lm_lightning.checks.suite import randomised
from tests.models.losses import loss_of
from tests.models.tiny import LLAMA, TINY, tiny

CPU = torch.device("cpu")
IDS = torch.randint(257, (4, 33), generator=torch.Generator().manual_seed(0))
every_architecture = pytest.mark.parametrize("name", TINY)


def ready(name, device=CPU, **settings):
    model = randomised(tiny(name, **settings)).to(device).train()
    model.accelerate()
    return model


def loss_and_gradients(model):
    torch.manual_seed(1)
    ids = IDS.to(model.device)
    loss = loss_of(model, ids[:, :-1], ids[:, 1:])[0] / ids[:, 1:].numel()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def bytes_kept_for_backward(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        features = model.features(IDS[:, :-1])
    assert features.hidden.requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.events())


def test_every_architecture_has_a_tiny_version():
    classes = [getattr(models, name) for name in models.__all__]
    assert set(TINY) == {cls.__name__ for cls in classes if models.LanguageModel in cls.__mro__[1:]}


@every_architecture
def test_it_passes_every_check(name):
    assert [result for result in run_checks(tiny(name, seq_len=128)) if result.status != "pass"] == []


@every_architecture
def test_it_trains_through_the_chunked_loss(name):
    assert ready(name).has_linear_head()


@every_architecture
def test_it_trains_with_bfloat16_weights(name):
    (loss, grads), (exact, _) = loss_and_gradients(ready(name).bfloat16()), loss_and_gradients(ready(name))
    assert_close(loss, exact, rtol=0.02, atol=0)
    assert all(grad.isfinite().all() for grad in grads)


@every_architecture
def test_activation_checkpointing_changes_nothing_but_the_memory(name):
    dropout = {"config": LLAMA | {"attention_dropout": 0.2}} if name == "Pretrained" else {"dropout": 0.2}
    plain, lean = ready(name, **dropout), ready(name, activation_checkpointing=True, **dropout)
    assert_close(loss_and_gradients(lean), loss_and_gradients(plain))
    assert bytes_kept_for_backward(lean) < 0.5 * bytes_kept_for_backward(plain)
    assert not torch.equal(plain(IDS[:, 1:]), plain(IDS[:, 1:])), "dropout was on"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@every_architecture
def test_a_gpu_gives_the_same_gradients(name):
    on_gpu = loss_and_gradients(ready(name, torch.device("cuda")))
    on_cpu = loss_and_gradients(ready(name))
    assert_close(on_gpu, on_cpu, rtol=1e-2, atol=1e-3, check_device=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@every_architecture
@torch.no_grad()
def test_a_gpu_decodes_as_the_cpu_reads_a_whole_window(name):
    model, cache = ready(name, torch.device("cuda")).eval(), models.Cache()
    logits = torch.cat([model(piece, cache) for piece in IDS[:, :32].cuda().split([20, 1, 1, 10], 1)], 1)
    assert_close(logits.cpu(), ready(name).eval()(IDS[:, :32]), rtol=1e-2, atol=1e-2)
