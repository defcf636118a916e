"""RWKV-4's two scans. Each program scans a few channels over the whole sequence, one tile of steps at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

STEPS, CHANNELS = 64, 16


def log_scan(start: Tensor, terms: Tensor, decay: Tensor) -> Tensor:
    return _launch(start, terms, decay, logarithmic=True, reverse=False)


def linear_scan(start: Tensor, terms: Tensor, links: Tensor, reverse: bool) -> Tensor:
    return _launch(start, terms, links, logarithmic=False, reverse=reverse)


def _launch(start: Tensor, terms: Tensor, links: Tensor, logarithmic: bool, reverse: bool) -> Tensor:
    batch, time, channels = terms.shape
    out = terms.new_empty(batch, time + 1, channels)
    inputs = (x.contiguous() for x in (start, terms, links))
    with torch.cuda.device_of(terms):
        _scan[batch, triton.cdiv(channels, CHANNELS)](
            *inputs, out, time, channels, logarithmic, reverse, STEPS, CHANNELS
        )
    return out


@triton.jit
def _scan(
    start: tl.tensor,
    terms: tl.tensor,
    links: tl.tensor,
    out: tl.tensor,
    time: tl.tensor,
    channels: tl.tensor,
    logarithmic: tl.constexpr,
    reverse: tl.constexpr,
    tile_steps: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)[None, :]
    step = tl.arange(0, tile_steps)[:, None]
    out += row * (time + 1) * channels + channel
    carried = tl.load(start + row * channels + channel, channel < channels, 0)
    tl.store(out + time * channels if reverse else out, carried, channel < channels)
    for first in range(0, time, tile_steps):
        t = (time - 1 - first - step if reverse else first + step).to(tl.int64)
        inside, at = (first + step < time) & (channel < channels), (row * time + t) * channels + channel
        term = tl.load(terms + at, inside, 0)
        if logarithmic:
            decay = tl.broadcast_to(tl.load(links + channel, channel < channels, 0), term.shape)
            link, x = tl.associative_scan((decay, term), 0, _join_logarithmic)
            x = _join_logarithmic(0, carried, link, x)[1]
        else:
            link, x = tl.associative_scan((tl.load(links + at, inside, 0), term), 0, _join_linear)
            x += link * carried
        tl.store(out + (t if reverse else t + 1) * channels, x, inside)
        carried = tl.sum(tl.where(step == tile_steps - 1, x, 0), 0, keep_dims=True)


@triton.jit
def _join_linear(link: tl.tensor, x: tl.tensor, next_link: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return link * next_link, next_link * x + term


@triton.jit
def _join_logarithmic(
    decay: tl.tensor, x: tl.tensor, next_decay: tl.tensor, term: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    x -= next_decay
    return decay + next_decay, tl.maximum(x, term) + tl.log(1 + tl.exp(-tl.abs(x - term)))
