import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lm_lightning.batch import IGNORE
from lm_lightning.ops.loss import chunked_cross_entropy


def problem(vocab=50):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(3, 12, 8), (vocab, 8), (vocab,)]]
    return tensors, torch.randint(vocab, (3, 12)).masked_fill(torch.rand(3, 12) < 0.3, IGNORE)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("rows", [16, 1000])
@pytest.mark.parametrize(("z_weight", "scale", "softcap"), [(0, 1, None), (0.01, 0.5, 3.0), (0, 40, None)])
def test_loss_and_gradients_equal_the_plain_formula(rows, z_weight, scale, softcap):
    tensors, targets = problem()
    logits = F.linear(*(tensor.double() for tensor in tensors)) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    nats = F.cross_entropy(logits.mT, targets, reduction="none")
    z = logits.logsumexp(-1)[targets != IGNORE].square().sum()

    score = chunked_cross_entropy(*tensors, targets, z_weight=z_weight, scale=scale, softcap=softcap, rows=rows)
    close = {"rtol": 1e-4, "atol": 1e-5 * scale**2, "check_dtype": False}
    torch.testing.assert_close((score.nats, score.z), (nats, z), **close)
    wanted = torch.autograd.grad(0.3 * (nats.sum() + z_weight * z), tensors)
    torch.testing.assert_close(torch.autograd.grad(0.3 * score.objective, tensors), wanted, **close)


@pytest.mark.usefixtures("either_backend")
def test_the_huge_logits_of_a_diverged_model_give_its_true_loss():
    (hidden, weight, _), targets = problem()
    hidden, weight = 1e5 * hidden.detach(), 1e5 * weight.detach()
    wanted = F.cross_entropy(F.linear(hidden, weight).mT, targets, reduction="none")
    torch.testing.assert_close(chunked_cross_entropy(hidden, weight, None, targets).nats, wanted, rtol=1e-3, atol=0)


@pytest.mark.usefixtures("either_backend")
def test_a_vocabulary_of_several_blocks_is_scored_with_no_bias_and_no_gradient():
    hidden, weight, targets = torch.randn(3, 8), torch.randn(20_001, 8), torch.tensor([0, 9_000, 20_000])
    wanted = F.cross_entropy(F.linear(hidden.double(), weight.double()), targets, reduction="none")
    torch.testing.assert_close(chunked_cross_entropy(hidden, weight, None, targets).nats, wanted.float())


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_states_are_scored_in_float32(dtype):
    (hidden, weight, bias), targets = problem()
    exact = chunked_cross_entropy(hidden, weight, bias, targets)
    with torch.autocast(hidden.device.type, dtype):
        half = chunked_cross_entropy(hidden.to(dtype), weight, bias, targets, rows=16)
    assert half.nats.dtype == torch.float32
    torch.testing.assert_close(half.objective, exact.objective, rtol=2e-3, atol=0)
    grads = [torch.autograd.grad(score.objective, (hidden, weight, bias)) for score in (half, exact)]
    torch.testing.assert_close(*grads, rtol=0.05, atol=0.1)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("frozen", [(), (1, 2)])
def test_it_compiles_as_one_graph_with_a_trained_or_frozen_head(frozen):
    torch.compiler.reset()
    tensors, targets = problem()
    tensors = [tensor.detach() if index in frozen else tensor for index, tensor in enumerate(tensors)]
    results = []
    for loss in (torch.compile(chunked_cross_entropy, backend="aot_eager", fullgraph=True), chunked_cross_entropy):
        score, trained = loss(*tensors, targets, z_weight=0.1, rows=16), [x for x in tensors if x.requires_grad]
        results.append([*score, *(torch.autograd.grad(0.3 * score.objective, trained) if trained else ())])
    torch.testing.assert_close(*results)


def test_a_second_backward_pass_is_refused_instead_of_scaling_the_gradients_twice():
    tensors, targets = problem()
    objective = chunked_cross_entropy(*tensors, targets).objective
    objective.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        objective.backward()


def test_no_tensor_has_a_row_of_logits_for_every_token():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    tensors, targets = problem(vocab=1000)
    with Watch():
        chunked_cross_entropy(*tensors, targets, rows=16).objective.backward()
    assert max(sizes) == 16 * 1000
