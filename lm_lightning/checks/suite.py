"""The checks. They run the model at its real size, on the CPU, on a few short rows."""

import copy
import logging
import math
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lm_lightning import checkpoint, storage
from lm_lightning.checks.tracing import Trace, difference, trace
from lm_lightning.errors import UserError, first_few, require
from lm_lightning.models import LanguageModel
from lm_lightning.optim.build import build_optimizer

log = logging.getLogger(__name__)

WINDOW = 67  # longer than a chunk of 64 steps, and a prime, so that no other axis is mistaken for time
SHORT_WINDOW = 17  # for the checks that do not depend on length
SAME_SHAPE, OTHER_SHAPE = 1e-4, 1e-3  # tolerances; a kernel for another shape rounds differently
MODES = ("eval", "training")
OVERFIT_STEPS, OVERFIT_LOSS = 200, 1.0
PROSE = "The river was high that spring, and the people who lived near it moved their things to the upper floors."


class Result(NamedTuple):
    name: str
    status: Literal["pass", "FAIL", "skip"]
    detail: str


class Failed(Exception):
    """The model failed the check. The message says where to look."""


class Skipped(Exception):
    """The check does not apply to this model."""


def run_checks(model: LanguageModel) -> Iterator[Result]:
    """Run each check in turn. The model and torch's random state are left unchanged."""
    time = min(WINDOW, model.seq_len, model.max_len or WINDOW)
    require(time >= 4, f"the checks need windows of 4 tokens or more, not {time}: raise --data.seq_len")
    ids = torch.randint(model.vocab_size, (2, time + 1), generator=torch.Generator().manual_seed(0))
    noisy = randomised(model)
    for name, check, as_built in CHECKS:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            subject = copy.deepcopy(model).cpu().float() if as_built else noisy
            result = _attempt(name, check, subject.eval(), ids)
        yield result


def require_causal(model: LanguageModel) -> None:
    """Refuse a model that reads later tokens. One that loads its own weights, as `Pretrained` does, checks itself."""
    if type(model).has_weights:
        return
    with torch.random.fork_rng(devices=[]):
        ids = torch.randint(model.vocab_size, (2, 1 + min(WINDOW, model.seq_len)), generator=torch.manual_seed(0))
        try:
            check_future(randomised(model), ids)
        except Failed as verdict:
            if "not finite" not in str(verdict):  # then the noise on the weights has overflowed, which shows no leak
                raise UserError(f"the model reads later tokens, so its score would mean nothing: {verdict}") from None
            log.warning(f"{type(model).__name__} could not be checked for reading later tokens: {verdict}")
        except Exception as error:  # the model's own code may raise anything, and it may run only on a GPU
            log.warning(f"{type(model).__name__} could not be checked for reading later tokens: {error!r}")


def _attempt(name: str, check: Callable[[LanguageModel, Tensor], str], model: LanguageModel, ids: Tensor) -> Result:
    try:
        return Result(name, "pass", check(model, ids))
    except Skipped as verdict:
        return Result(name, "skip", str(verdict))
    except Failed as verdict:
        return Result(name, "FAIL", str(verdict))
    except Exception as error:  # the model's own code may raise anything, and the other checks should still run
        frames = traceback.extract_tb(error.__traceback__)
        frame = [frame for frame in frames if not frame.filename.startswith(str(Path(torch.__file__).parent))][-1]
        reason = str(error).strip().partition("\n")[0]
        return Result(name, "FAIL", f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {reason}")


@torch.no_grad()
def randomised(model: LanguageModel) -> LanguageModel:
    """A float32 copy with noise on each parameter. Without noise, a layer that starts at zero would hide any fault."""
    noisy, generator = copy.deepcopy(model).cpu(), torch.Generator().manual_seed(0)
    for parameter in noisy.parameters():
        spread = 0.5 * max(parameter.shape[-1], 16) ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=spread)
    return noisy.float()


def trace_in_mode(model: LanguageModel, ids: Tensor, mode: str) -> Trace:
    """Trace in `eval` mode without gradients, or in `training` mode with them. Batch norm leaks only in training."""
    for module in model.train(mode == "training").modules():
        if isinstance(module, nn.Dropout):  # inside an expert, its mask's shape would depend on the data
            module.eval()
    with torch.set_grad_enabled(model.training):
        return trace(model, ids)


def fail_if(problem: str, context: str) -> None:
    if problem:
        raise Failed(f"{context}, {problem}")


def mean_loss(model: LanguageModel, ids: Tensor) -> tuple[Tensor, float]:
    """The training objective and the cross-entropy, both per token."""
    loss = model.training_loss({"inputs": ids[:, :-1], "targets": ids[:, 1:]})
    return loss.total / loss.count, float(loss.nats.mean())


def gradients(model: LanguageModel, loss: Tensor) -> dict[str, Tensor | None]:
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values()), allow_unused=True), strict=True))


def fail_if_any_gradient(grads: dict[str, Tensor | None], bad: Callable[[Tensor | None], object], fault: str) -> None:
    if names := [name for name, grad in grads.items() if bad(grad)]:
        raise Failed(f"{fault} for {first_few(names, 3)}")


def not_finite(grad: Tensor | None) -> bool:
    return grad is not None and not grad.isfinite().all()


def check_future(model: LanguageModel, ids: Tensor) -> str:
    ids, time = ids[:, :-1], ids.shape[1] - 1
    for mode in MODES:
        before = trace_in_mode(model, ids, mode)
        for cut in (time - 1, time // 3):
            changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.vocab_size], 1)
            problem = difference(before, trace_in_mode(model, changed, mode), SAME_SHAPE, time=cut)
            fail_if(problem and f"earlier {problem}", f"when tokens from position {cut} on change in {mode} mode")
    return f"{time} positions, in eval and training mode"


@torch.no_grad()
def check_length(model: LanguageModel, ids: Tensor) -> str:
    whole, lengths = trace(model, ids[:, :-1]), (1, ids.shape[1] // 2)
    for time in lengths:
        fail_if(difference(whole, trace(model, ids[:, :time]), OTHER_SHAPE, time=time), f"in a window cut to {time}")
    return f"prefixes of {lengths[0]} and {lengths[1]} tokens"


def check_rows(model: LanguageModel, ids: Tensor) -> str:
    ids = ids[:, :-1][:, :SHORT_WINDOW]
    with torch.no_grad():
        fail_if(difference(trace(model, ids), trace(model, ids[:1]), OTHER_SHAPE, rows=1), "when a row runs alone")
    changed = torch.stack([ids[0], (ids[1] + 1) % model.vocab_size])
    for mode in MODES:
        problem = difference(trace_in_mode(model, ids, mode), trace_in_mode(model, changed, mode), SAME_SHAPE, rows=1)
        fail_if(problem, f"when another row changes in {mode} mode")
    return "a row alone, and beside others"


@torch.no_grad()
def check_first_loss(model: LanguageModel, ids: Tensor) -> str:
    uniform = math.log(model.vocab_size)
    if model.has_weights and model.tokenizer:
        loss = mean_loss(model, torch.tensor([model.tokenizer.encode(PROSE)[: ids.shape[1]]]))[1]
        sane, advice = loss < uniform + 1, "check that the weights and the tokenizer belong together"
    else:
        loss = mean_loss(model, ids)[1]
        sane, advice = abs(loss - uniform) < 1, "look at the scale of the head, and for a norm before it"
    detail = f"{loss:.2f}, where a uniform guess scores {uniform:.2f}"
    if not sane:
        raise Failed(f"{detail}: {advice}")
    return detail


def check_gradients(model: LanguageModel, ids: Tensor) -> str:
    grads = gradients(model, mean_loss(model.train(), ids)[0])
    fail_if_any_gradient(grads, lambda grad: grad is None or not grad.any(), "no gradient")
    fail_if_any_gradient(grads, not_finite, "a gradient that is not finite")
    return f"{len(grads)} tensors"


def check_overfit(model: LanguageModel, ids: Tensor) -> str:
    """Use plain Adam and no dropout, so that the result depends only on the architecture."""
    ids, first = ids[:, :SHORT_WINDOW], None
    build_optimizer(model.parameter_groups(), model.optim)  # raises if the config names an unknown group
    lr = max(0.3 / model.features(ids[:, :1]).hidden.shape[-1], 3e-4)
    optimizer = torch.optim.Adam(model.parameters(), lr=min(lr, 1e-2), betas=(0.8, 0.95), fused=True)
    for step in range(OVERFIT_STEPS):
        objective, loss = mean_loss(model, ids)
        first = first or loss
        if loss < min(OVERFIT_LOSS, first / 2):
            return f"from {first:.2f} to {loss:.2f} in {step} steps"
        if not math.isfinite(loss):
            break
        objective.backward()
        optimizer.step()
        optimizer.zero_grad()
    raise Failed(
        f"the loss went from {first:.2f} to {loss:.2f} in {step + 1} steps: "
        "look for a path from the ids to the head that is cut, saturated or unstable"
    )


@torch.no_grad()
def check_cache(model: LanguageModel, ids: Tensor) -> str:
    if not model.uses_cache:
        raise Skipped("uses_cache is false, so generation recomputes the prefix")
    ids, time = ids[:, :-1], ids.shape[1] - 1
    whole, ones = trace(model, ids), [1] * min(time // 4, 4)
    rest = time - 2 * len(ones)
    problem = difference(whole, trace(model, ids, [rest, *ones, *ones]), OTHER_SHAPE)
    fail_if(problem, "token by token after a prompt")
    problem = difference(whole, trace(model, ids, [*ones, rest, len(ones)]), OTHER_SHAPE)
    fail_if(problem, "with several tokens after a cache")
    return "single tokens and longer pieces"


def check_bfloat16(model: LanguageModel, ids: Tensor) -> str:
    ids = ids[:1, :SHORT_WINDOW]
    exact = mean_loss(model, ids)[1]
    with torch.autocast("cpu", torch.bfloat16):
        objective, loss = mean_loss(model, ids)
    detail = f"loss {loss:.3f}, and {exact:.3f} in float32"
    if not abs(loss - exact) < 0.05 * exact:
        raise Failed(f"{detail}: keep long sums and exponentials in float32")
    fail_if_any_gradient(gradients(model, objective), not_finite, "a gradient that is not finite")
    return detail


@torch.no_grad()
def check_checkpoint(model: LanguageModel, ids: Tensor) -> str:
    ids = ids[:, :-1][:, :SHORT_WINDOW]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        checkpoint.save(model, Path(folder, "check.ckpt"))
        torch.manual_seed(1234)  # a random tensor that was not saved then differs after loading
        stored = storage.read_checkpoint(Path(folder, "check.ckpt"))
        loaded = type(model).from_stored(stored[storage.KEY]["settings"], model.named_classes(model.settings()))
        loaded.load_weights(stored["state_dict"], "the checkpoint")
        loaded.float().eval()
        problem = difference(trace(model, ids), trace(loaded, ids), SAME_SHAPE)
    fail_if(problem and f"{problem}: is each of its tensors a parameter or a buffer?", "after loading")
    return "the same logits"


CHECKS = [  # name, function, and whether it needs the initial weights instead of randomised ones
    ("no leak from the future", check_future, False),
    ("independent of length", check_length, False),
    ("independent of other rows", check_rows, False),
    ("sane first loss", check_first_loss, True),
    ("every parameter has a gradient", check_gradients, False),
    ("overfits one batch", check_overfit, True),
    ("cached decoding", check_cache, False),
    ("bfloat16", check_bfloat16, False),
    ("save and load", check_checkpoint, False),
]
