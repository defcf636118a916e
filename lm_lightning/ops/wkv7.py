"""RWKV-7's WKV: a matrix state for each head, which decays, is partly erased, and is written to.

    S_t = S_(t-1) diag(e^ℓ_t) + (S_(t-1) α_t) β_tᵀ + v_t k_tᵀ        y_t = S_t r_t

Within a chunk of steps, this is a triangular system that does not depend on the incoming state. So we solve all chunks
at once, which turns each into an affine map of the state, and then apply the maps one after another.
"""

from typing import Any

import torch
from torch import Tensor

from lm_lightning.ops import fla, kernels
from lm_lightning.ops.chunks import split_time

CHUNK = 32  # we divide by a chunk's total decay, a factor of at most e^(0.607 x 32), which float32 holds easily


def wkv7(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return y and the final state. Runs in float32.

    The inputs are (batch, time, heads, size), the state is (batch, heads, value, key), and log_decay lies in [-1, 0].
    """
    batch, time, heads, size = r.shape
    dtype = torch.promote_types(v.dtype, torch.float32)
    state = v.new_zeros(batch, heads, size, size, dtype=dtype) if state is None else state
    if half := fla.chosen_dtype(v):
        return fla.wkv7([r, log_decay, k, v, alpha, beta], state, half)
    with torch.autocast(v.device.type, enabled=False):
        inputs = [x.to(dtype) for x in (r, log_decay, k, v, alpha, beta)]
        if kernels.supports(inputs[0]):
            y, _, state = _sweep([x.contiguous() for x in inputs], state.contiguous())
            return y, state
        return (_step if time == 1 else _chunked)(inputs, state)


def _step(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    r, log_decay, k, v, alpha, beta = (x.transpose(1, 2) for x in inputs)  # rows: (batch, heads, 1, size)
    state = (state * log_decay.exp()).addcmul_(state @ alpha.mT, beta).addcmul_(v.mT, k)
    return (r @ state.mT).transpose(1, 2), state


def _chunked(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    batch, time, heads, size = inputs[0].shape
    steps = min(CHUNK, time)

    def chunks(x: Tensor) -> Tensor:
        """Reshape to (chunks x batch x heads, steps, size)."""
        return split_time(x, steps).permute(1, 0, 3, 2, 4).reshape(-1, steps, size)

    r, log_decay, k, v, alpha, beta = map(chunks, inputs)
    eye = torch.eye(steps, dtype=v.dtype, device=v.device)
    upto, before = torch.ones_like(eye).tril(), torch.ones_like(eye).tril(-1)

    # With the decay since the chunk's start folded into the vectors, every interaction is a matmul.
    elapsed = upto.expand(len(v), -1, -1) @ log_decay  # equals cumsum(1), which is several times slower
    fade, whole = elapsed.exp(), log_decay.sum(1, keepdim=True).exp()
    grow = fade.reciprocal()
    r, alpha, k, beta = r * fade, alpha * (elapsed - log_decay).exp(), k * grow, beta * grow

    # Row t of p Sᵀ + q is S_(t-1) α_t, where S is the state that the chunk starts from.
    inverse = torch.linalg.solve_triangular(alpha @ beta.mT * -before, eye, upper=False, unitriangular=True)
    p, q = inverse @ alpha, inverse @ (alpha @ k.mT * before) @ v
    beta_end = beta * whole
    gains = torch.baddbmm(torch.diag_embed(whole[:, 0]), p.mT, beta_end)
    offsets = torch.baddbmm(q.mT @ beta_end, v.mT, k * whole)
    states = [state.flatten(0, 1)]
    for gain, offset in zip(gains.split(batch * heads), offsets.split(batch * heads), strict=True):
        states.append(torch.baddbmm(offset, states[-1], gain))
    starts = torch.cat(states[:-1])

    y = torch.baddbmm(r @ starts.mT, r @ beta.mT * upto, torch.baddbmm(q, p, starts.mT))
    y = torch.baddbmm(y, r @ k.mT * upto, v)
    y = y.view(-1, batch, heads, steps, size).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return y[:, :time] if time % steps else y, states[-1].unflatten(0, (batch, heads))


# The Triton kernels, as custom operators that autograd and `torch.compile` can call.


@torch.library.custom_op("lm_lightning::wkv7_sweep", mutates_args=())
def _sweep(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from lm_lightning.ops.kernels.wkv7 import forward

    return forward(inputs, state)


@_sweep.register_fake
def _(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(inputs[0]), torch.empty_like(inputs[0]), torch.empty_like(state)


@torch.library.custom_op("lm_lightning::wkv7_sweep_back", mutates_args=())
def _sweep_back(inputs: list[Tensor], state: Tensor, erased: Tensor, d_y: Tensor, d_last: Tensor) -> list[Tensor]:
    from lm_lightning.ops.kernels.wkv7 import backward

    return backward(inputs, state, erased, d_y, d_last)


@_sweep_back.register_fake
def _(inputs: list[Tensor], state: Tensor, *_: Tensor) -> list[Tensor]:
    return [torch.empty_like(x) for x in (*inputs, state)]


def _save_sweep(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[0], inputs[1], output[1])


def _sweep_backward(ctx: Any, d_y: Tensor, _: Tensor, d_last: Tensor) -> tuple[list[Tensor], Tensor]:
    *inputs, state, erased = ctx.saved_tensors
    *d_inputs, d_state = _sweep_back(inputs, state, erased, d_y.contiguous(), d_last.contiguous())
    return d_inputs, d_state


_sweep.register_autograd(_sweep_backward, setup_context=_save_sweep)
