"""RWKV-7's recurrence, step by step, with the state in registers. No state is kept for the backward pass.

Let e = S α be what a step erases, and D the gradient of the state:

    forward:   e = S α     S <- S diag(w) + e βᵀ + v kᵀ                   y = S r
    backward:  D += dy rᵀ  dv = D k   de = D β   dk = Dᵀ v   dβ = Dᵀ e    D <- D diag(w) + de αᵀ
    replay:    dα = Sᵀ de  S as in the forward pass                       dr = Sᵀ dy

The rows of a state are independent, and so are its columns once e or de is known. So each program takes either a few
rows and sums over keys, or a few columns and sums over values. Programs never need to synchronise.

The decay's gradient needs both S and D, which run in opposite directions in time. We get it from the column sums of
D * S, which change at each step by the products of the input vectors with their own gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PART = 16  # rows or columns in a program


def forward(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """y, e and the last state. The inputs are r, log_decay, k, v, α and β. All tensors are contiguous."""
    y, erased, last = torch.empty_like(inputs[0]), torch.empty_like(inputs[0]), torch.empty_like(state)
    _launch(_forward, inputs, erased, state, y, last)
    return y, erased, last


def backward(inputs: list[Tensor], state: Tensor, erased: Tensor, d_y: Tensor, d_last: Tensor) -> list[Tensor]:
    """The gradients of the inputs and of the first state."""
    d_r, d_log_decay, d_k, d_v, d_alpha, d_beta, d_erased = (torch.empty_like(d_y) for _ in range(7))
    d_state = torch.empty_like(state)
    _launch(_backward_rows, inputs, d_y, d_last, d_v, d_erased, d_state)
    _launch(_backward_columns, inputs, erased, d_y, d_erased, d_last, d_k, d_beta)
    _launch(_replay, inputs, erased, state, d_y, d_erased, d_state, d_k, d_beta, d_r, d_log_decay, d_alpha)
    return [d_r, d_log_decay, d_k, d_v, d_alpha, d_beta, d_state]


def _launch(sweep: triton.JITFunction, inputs: list[Tensor], *others: Tensor) -> None:
    batch, time, heads, size = inputs[0].shape
    with torch.cuda.device_of(inputs[0]):
        sweep[batch * heads, triton.cdiv(size, PART)](tuple(inputs), others, time, heads, size, PART, num_warps=1)


@triton.jit
def _locate(time: tl.tensor, heads: tl.constexpr, size: tl.constexpr, part: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The offsets of this program's head in a sequence and in the states, the indices it owns, and those it sums."""
    head = tl.program_id(0).to(tl.int64)
    own, every = tl.program_id(1) * part + tl.arange(0, part), tl.arange(0, triton.next_power_of_2(size))
    return (head // heads * time * heads + head % heads) * size, head * size * size, own, every


@triton.jit
def _get(vectors: tl.tensor, at: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(vectors + at + index, index < size, 0)


@triton.jit
def _put(vectors: tl.tensor, at: tl.tensor, index: tl.tensor, size: tl.constexpr, x: tl.tensor) -> None:
    tl.store(vectors + at + index, x, index < size)


@triton.jit
def _forward(
    inputs: tl.tuple, others: tl.tuple, time: tl.tensor, heads: tl.constexpr, size: tl.constexpr, part: tl.constexpr
) -> None:
    r, log_decay, k, v, alpha, beta = inputs
    erased, state, y, last = others
    first, corner, row, key = _locate(time, heads, size, part)
    cell, inside = corner + row[:, None] * size + key[None, :], (row[:, None] < size) & (key[None, :] < size)
    s = tl.load(state + cell, inside, 0)
    for t in tl.range(time, num_stages=4):
        at = first + t * heads * size
        e = tl.sum(s * _get(alpha, at, key, size)[None, :], 1)
        s = s * tl.exp(_get(log_decay, at, key, size))[None, :] + e[:, None] * _get(beta, at, key, size)[None, :]
        s += _get(v, at, row, size)[:, None] * _get(k, at, key, size)[None, :]
        _put(y, at, row, size, tl.sum(s * _get(r, at, key, size)[None, :], 1))
        _put(erased, at, row, size, e)
    tl.store(last + cell, s, inside)


@triton.jit
def _backward_rows(
    inputs: tl.tuple, others: tl.tuple, time: tl.tensor, heads: tl.constexpr, size: tl.constexpr, part: tl.constexpr
) -> None:
    r, log_decay, k, _v, alpha, beta = inputs
    d_y, d_last, d_v, d_erased, d_state = others
    first, corner, row, key = _locate(time, heads, size, part)
    cell, inside = corner + row[:, None] * size + key[None, :], (row[:, None] < size) & (key[None, :] < size)
    d = tl.load(d_last + cell, inside, 0)
    for t in tl.range(time, num_stages=4):
        at = first + (time - 1 - t) * heads * size
        d += _get(d_y, at, row, size)[:, None] * _get(r, at, key, size)[None, :]
        d_e = tl.sum(d * _get(beta, at, key, size)[None, :], 1)
        _put(d_v, at, row, size, tl.sum(d * _get(k, at, key, size)[None, :], 1))
        _put(d_erased, at, row, size, d_e)
        d = d * tl.exp(_get(log_decay, at, key, size))[None, :] + d_e[:, None] * _get(alpha, at, key, size)[None, :]
    tl.store(d_state + cell, d, inside)


@triton.jit
def _backward_columns(
    inputs: tl.tuple, others: tl.tuple, time: tl.tensor, heads: tl.constexpr, size: tl.constexpr, part: tl.constexpr
) -> None:
    r, log_decay, _k, v, alpha, _beta = inputs
    erased, d_y, d_erased, d_last, d_k, d_beta = others
    first, corner, key, row = _locate(time, heads, size, part)
    cell, inside = corner + row[None, :] * size + key[:, None], (row[None, :] < size) & (key[:, None] < size)
    d = tl.load(d_last + cell, inside, 0)
    for t in tl.range(time, num_stages=4):
        at = first + (time - 1 - t) * heads * size
        d += _get(r, at, key, size)[:, None] * _get(d_y, at, row, size)[None, :]
        _put(d_k, at, key, size, tl.sum(d * _get(v, at, row, size)[None, :], 1))
        _put(d_beta, at, key, size, tl.sum(d * _get(erased, at, row, size)[None, :], 1))
        d *= tl.exp(_get(log_decay, at, key, size))[:, None]
        d += _get(alpha, at, key, size)[:, None] * _get(d_erased, at, row, size)[None, :]


@triton.jit
def _replay(
    inputs: tl.tuple, others: tl.tuple, time: tl.tensor, heads: tl.constexpr, size: tl.constexpr, part: tl.constexpr
) -> None:
    r, log_decay, k, v, alpha, beta = inputs
    erased, state, d_y, d_erased, d_state, d_k, d_beta, d_r, d_log_decay, d_alpha = others
    first, corner, key, row = _locate(time, heads, size, part)
    cell, inside = corner + row[None, :] * size + key[:, None], (row[None, :] < size) & (key[:, None] < size)
    s = tl.load(state + cell, inside, 0)
    sums = tl.sum(s * tl.load(d_state + cell, inside, 0), 1)
    for t in tl.range(time, num_stages=4):
        at = first + t * heads * size
        beta_t, k_t = _get(beta, at, key, size), _get(k, at, key, size)
        d_alpha_t = tl.sum(s * _get(d_erased, at, row, size)[None, :], 1)
        s = s * tl.exp(_get(log_decay, at, key, size))[:, None] + beta_t[:, None] * _get(erased, at, row, size)[None, :]
        s += k_t[:, None] * _get(v, at, row, size)[None, :]
        d_r_t = tl.sum(s * _get(d_y, at, row, size)[None, :], 1)
        sums -= _get(alpha, at, key, size) * d_alpha_t
        _put(d_log_decay, at, key, size, sums)
        _put(d_alpha, at, key, size, d_alpha_t)
        _put(d_r, at, key, size, d_r_t)
        sums += beta_t * _get(d_beta, at, key, size) + k_t * _get(d_k, at, key, size) - _get(r, at, key, size) * d_r_t
