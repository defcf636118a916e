"""Mamba-2's scan, the state space dual (Dao and Gu, 2024, arXiv:2405.21060). Each head has a state H:

    H_t = α_t H_(t-1) + B_t x_tᵀ        y_t = H_tᵀ C_t

Within a chunk this is attention with scores C_i · B_j, weighted by the decay from j to i. All heads share B and C, so
the scores, and the matmuls with the state, are computed once for all heads.
"""

import torch
from torch import Tensor

from lm_lightning.ops import fla
from lm_lightning.ops.chunks import decay, decay_between, split_time

CHUNK = 64


def ssd(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return y and the final state, which is (batch, state_size, heads, head_dim) in float32.

    x is (batch, time, heads, head_dim), log_decay is log α and (batch, time, heads), b and c (batch, time, state_size).
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    if state is None:
        state = x.new_zeros(len(x), b.shape[2], *x.shape[2:], dtype=dtype)
    if half := fla.chosen_dtype(x):
        return fla.ssd([x, log_decay, b, c], state, half)
    with torch.autocast(x.device.type, enabled=False):  # while training on a GPU, the matmuls are in TF32
        inputs = [each.to(dtype) for each in (x, log_decay, b, c)]
        y, state = (_step if x.shape[1] == 1 else _chunked)(inputs, state)
    return y.to(x.dtype), state


def _step(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    x, log_decay, b, c = inputs
    state = (state * log_decay.exp()[..., None]).addcmul(b.mT[..., None], x)
    return (c @ state.flatten(2)).view(x.shape), state


def _chunked(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    time = inputs[0].shape[1]
    steps = min(CHUNK, time)
    x, log_decay, b, c = (split_time(each, steps) for each in inputs)  # (batch, chunks, steps, ...)
    elapsed = log_decay.cumsum(2)
    since_start, until_end = decay(elapsed)[..., None], decay(elapsed[:, :, -1:] - elapsed)[..., None]

    written = (b.mT @ (x * until_end).flatten(3)).unflatten(3, x.shape[3:])  # each chunk's own part of the state
    starts = []
    for own, whole in zip(written.unbind(1), since_start[:, :, -1:].unbind(1), strict=True):
        starts.append(state)
        state = own.addcmul(state, whole)
    from_state = (c @ torch.stack(starts, 1).flatten(3)).view(x.shape)

    weights = (c @ b.mT).tril()[:, :, None] * decay_between(elapsed.mT.contiguous())  # (batch, chunks, heads, i, j)
    y = (from_state * since_start + (weights @ x.transpose(2, 3)).transpose(2, 3)).flatten(1, 2)
    return y[:, :time] if time % steps else y, state
