"""The gated delta rule (Yang et al., 2024, arXiv:2412.06464). Each head has a state S that maps keys to values:

    S_t = α_t (I - β_t k_t k_tᵀ) S_(t-1) + β_t k_t v_tᵀ        o_t = S_tᵀ q_t

Step t adds k_t u_tᵀ to the decayed state, where u_t = β_t (v_t - α_t S_(t-1)ᵀ k_t). Within a chunk, the u_t solve a
triangular system whose matrix does not depend on the state, so we invert the matrices of all chunks at once.
"""

import torch
from torch import Tensor

from lm_lightning.ops import fla
from lm_lightning.ops.chunks import decay, decay_between, split_time

CHUNK = 32


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return o and the final state, which is (batch, heads, key, value) in float32.

    q, k and v are (batch, time, heads, size). log_decay, which is log α, and beta are (batch, time, heads).
    """
    dtype = torch.promote_types(v.dtype, torch.float32)
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3], dtype=dtype)
    if half := fla.chosen_dtype(v):
        return fla.gated_delta_rule([q, k, v, log_decay, beta], state, half)
    with torch.autocast(v.device.type, enabled=False):  # while training on a GPU, the matmuls are in TF32
        inputs = [x.to(dtype) for x in (q, k, v, log_decay, beta)]
        output, state = (_step if v.shape[1] == 1 else _chunked)(inputs, state)
    return output.to(v.dtype), state


def _step(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, beta = (x.transpose(1, 2) for x in inputs)  # rows: (batch, heads, 1, size)
    state = state * log_decay.exp()[..., None]
    state = state.addcmul(k.mT, beta[..., None] * (v - k @ state))
    return (q @ state).transpose(1, 2), state


def _chunked(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    batch, time, heads, _ = inputs[0].shape
    steps = min(CHUNK, time)
    # Each becomes (chunks x batch x heads, steps, ...).
    q, k, v, log_decay, beta = (split_time(x, steps).movedim((1, 3), (0, 2)).flatten(0, 2) for x in inputs)
    eye = torch.eye(steps, dtype=v.dtype, device=v.device)
    elapsed = log_decay.cumsum(1)
    between = decay_between(elapsed) * torch.ones_like(eye).tril()
    since_start, until_end = decay(elapsed)[..., None], between[:, -1, :, None]

    # u = solve (v - (k since_start) S), where S is the state that the chunk starts from.
    system = k @ k.mT * (between * beta[..., None])  # only the part below the diagonal is read
    solve = torch.linalg.solve_triangular(system, eye, upper=False, unitriangular=True) * beta[:, None]
    erase = (solve * -since_start.mT) @ k
    per_chunk = (solve @ v, erase, (k * until_end).mT, since_start[:, -1:])
    state, starts, updates = state.flatten(0, 1), [], []
    for write, erase_, keys, whole in zip(*(x.split(batch * heads) for x in per_chunk), strict=True):
        starts.append(state)
        updates.append(torch.baddbmm(write, erase_, state))
        state = torch.baddbmm(state * whole, keys, updates[-1])

    output = torch.baddbmm((q * since_start) @ torch.cat(starts), q @ k.mT * between, torch.cat(updates))
    output = output.unflatten(0, (-1, batch, heads)).movedim((0, 2), (1, 3)).flatten(1, 2)
    return output[:, :time] if time % steps else output, state.unflatten(0, (batch, heads))
