"""nanoGPT's published CPU recipe for character-level text, rebuilt from its settings: `python -m ... FILE`.

Prints the seconds spent in training steps and the loss over the whole held-out tenth, as JSON.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, WINDOW, BATCH, STEPS, WARMUP = 128, 4, 4, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        self.qkv, self.mix_out, self.up, self.ffn_out = (nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, -1))
        x = x + self.mix_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.ffn_out(F.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(WINDOW, WIDTH)
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        hidden = self.body(self.tokens(ids) + self.positions.weight)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten())


def rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / (WARMUP + 1)
    return 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))


def main() -> None:
    torch.manual_seed(1337)
    alphabet, ids = torch.tensor(list(Path(sys.argv[1]).read_bytes())).unique(return_inverse=True)
    train, held_out = ids.tensor_split([int(0.9 * len(ids))])
    model, windows = Model(len(alphabet)), train.unfold(0, WINDOW + 1, 1)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    start = time.perf_counter()
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        batch = windows[torch.randint(len(windows), (BATCH,))]
        model(batch[:, :-1], batch[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        scored = held_out.unfold(0, WINDOW + 1, WINDOW)
        nats = sum(model(batch[:, :-1], batch[:, 1:]).item() * len(batch) for batch in scored.split(64))
    print(json.dumps({"perf/train_seconds": seconds, "val/loss": nats / len(scored)}))


if __name__ == "__main__":
    main()
