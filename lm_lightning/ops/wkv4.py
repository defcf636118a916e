"""RWKV-4's WKV: a decaying average of the values, weighted by e^key, for each channel.

The state is the weighted `mean` of the past values and the logarithm of their total weight, `mass`. With λ the decay
and u the bonus:

    wkv_t = lerp(mean, v_t, σ(u + k_t - mass))
    mean' = lerp(mean, v_t, σ(k_t - (mass - λ)))
    mass' = logaddexp(mass - λ, k_t)

Every factor lies in [0, 1], so no key or decay can overflow. Both recurrences are associative, so a parallel scan
solves them with linear work in about 2 log2(time) vectorised steps. The backward pass is the same scan, reversed.
"""

from typing import Any

import torch
from torch import Tensor

from lm_lightning.ops import kernels

State = tuple[Tensor, Tensor]  # mean and mass, each (batch, 1, channels)


def wkv4(decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor, state: State | None = None) -> tuple[Tensor, State]:
    """Return wkv and the final state. k and v are (batch, time, channels). Runs in float32."""
    dtype = torch.promote_types(v.dtype, torch.float32)
    decay, bonus, k, v = (x.to(dtype) for x in (decay, bonus, k, v))
    mean, mass = state or (torch.zeros_like(v[:, :1]), torch.full_like(k[:, :1], -1e30))
    if k.shape[1] == 1:
        faded = mass - decay
        after = mean.lerp(v, torch.sigmoid(k - faded)), torch.logaddexp(faded, k)
        return mean.lerp(v, torch.sigmoid(k - mass + bonus)), after
    y, mean, mass = _WKV.apply(decay, bonus, k, v, mean, mass)
    return y, (mean, mass)


class _WKV(torch.autograd.Function):
    """`means` and `masses` have time + 1 steps. Step t is the state before token t."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        masses = _log_scan(state[1], k, decay)
        lead = k - masses[:, :-1]
        written, read = (lead + decay).sigmoid_(), lead.add_(bonus).sigmoid_()  # the token's share of each average
        kept = 1 - written
        means = _linear_scan(state[0], written * v, kept, False)
        news = v - means[:, :-1]
        ctx.save_for_backward(kept, read, news)
        return torch.addcmul(means[:, :-1], read, news), means[:, -1:].clone(), masses[:, -1:].clone()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_mean: Tensor, d_mass: Tensor) -> tuple[Tensor, ...]:
        kept, read, news = ctx.saved_tensors
        d_v = d_y * read
        d_past = d_y - d_v
        d_means = _linear_scan(d_mean, d_past, kept, True)
        d_written_v = torch.addcmul(d_means[:, 1:], d_means[:, 1:], kept, value=-1)
        d_v += d_written_v
        d_read = d_past.mul_(read).mul_(news)  # with respect to the argument of its sigmoid
        d_lead = torch.addcmul(d_read, d_written_v.mul_(kept), news)
        d_drops = _linear_scan(-d_mass, d_lead, kept, True)  # minus the gradient of the masses
        d_decay = (d_drops[:, :-1] - d_read).sum((0, 1))
        d_k = d_drops[:, :-1] - d_drops[:, 1:]  # adding c to a mass and its key only adds c to the next mass
        return d_decay, d_read.sum((0, 1)), d_k, d_v, d_means[:, :1], -d_drops[:, :1]


# The scans are custom operators so that `torch.compile` does not unroll them. They must not mutate their arguments:
# Inductor gives wrong gradients for an operator that works in place on the result of a `cat`.


@torch.library.custom_op("lm_lightning::wkv4_log_scan", mutates_args=())
def _log_scan(start: Tensor, terms: Tensor, decay: Tensor) -> Tensor:
    """x[0] = start and x[t + 1] = logaddexp(x[t] - decay, terms[t]), along axis 1."""
    if kernels.supports(terms):
        from lm_lightning.ops.kernels.wkv4 import log_scan

        return log_scan(start, terms, decay)

    def solve(x: Tensor, decay: Tensor) -> None:
        if x.shape[1] > 1:
            odd, even = x[:, 1::2], x[:, 2::2]
            torch.logaddexp(x[:, :-1:2] - decay, odd, out=odd)
            solve(odd, 2 * decay)
            torch.logaddexp(x[:, 1:-1:2] - decay, even, out=even)

    x = torch.cat([start, terms], 1)
    solve(x, decay)
    return x


@torch.library.custom_op("lm_lightning::wkv4_linear_scan", mutates_args=())
def _linear_scan(start: Tensor, terms: Tensor, links: Tensor, reverse: bool) -> Tensor:
    """x[0] = start and x[t + 1] = links[t] x[t] + terms[t], along axis 1. `reverse` starts from the end."""
    if kernels.supports(terms):
        from lm_lightning.ops.kernels.wkv4 import linear_scan

        return linear_scan(start, terms, links, reverse)

    def solve(x: Tensor, links: Tensor) -> None:
        if x.shape[1] > 1:
            first = x[:, 1::2], links[:, ::2], x[:, :-1:2]  # target, factor, source
            last = x[:, 2::2], links[:, 1::2], x[:, 1:-1:2]
            if reverse:
                first, last = last[::-1], first[::-1]
            torch.Tensor.addcmul_(*first)
            solve(x[:, 1::2], links[:, 1:-1:2] * links[:, 2::2])
            torch.Tensor.addcmul_(*last)

    x = torch.cat([terms, start] if reverse else [start, terms], 1)
    solve(x, links)
    return x


@_log_scan.register_fake
@_linear_scan.register_fake
def _(start: Tensor, terms: Tensor, *_: Any) -> Tensor:
    return torch.cat([start, terms], 1)
