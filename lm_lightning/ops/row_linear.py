"""A wide linear map of a single row, as in decoding."""

import torch
from torch import Tensor

PARTS = 8


def row_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` as a batch of products. On a CPU, one matrix-vector product can leave all cores but one idle."""
    outputs, width = weight.shape
    column = x.reshape(1, width).T  # with a plain column's strides, MKL takes a path three times as slow
    most, rest = weight.split([outputs - outputs % PARTS, outputs % PARTS])
    batched = torch.bmm(most.reshape(PARTS, outputs // PARTS, width), column.expand(PARTS, -1, -1))
    y = torch.cat([batched.flatten(0, 1), rest @ column]).view(*x.shape[:-1], outputs)
    return y if bias is None else y + bias.to(y.dtype)
