"""What `generate` and `chat` share: the options that choose a model and its sampling, and printing as it decodes."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from lm_lightning.errors import printable


def decoding_parser(command: str, description: str, max_new_tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"lm-lightning {command}", description=description)
    weights = parser.add_mutually_exclusive_group(required=True)
    weights.add_argument("--ckpt_path", help="a checkpoint file, or a run folder")
    weights.add_argument("--name", help="a Hugging Face model: a Hub id or a folder")
    parser.add_argument("--model", help="the class, as my.Net, if the checkpoint holds an architecture of your own")
    parser.add_argument("--max_new_tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, help="sample among this many likeliest tokens")
    parser.add_argument(
        "--top_p", type=float, default=1.0, help="sample among the likeliest tokens up to this probability"
    )
    parser.add_argument("--seed", type=int, help="makes the text repeatable")
    return parser


def model_and_sampling(args: argparse.Namespace, saved: dict[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, on the best device, and its `Sampling`. `saved` is the checkpoint, if it has been read."""
    import torch  # late, so that `--help` is quick

    from lm_lightning.checkpoint import restore
    from lm_lightning.inference.generation import Sampling
    from lm_lightning.models import LanguageModel, Pretrained
    from lm_lightning.storage import read_checkpoint

    sampling = Sampling(args.max_new_tokens, args.temperature, args.top_k, args.top_p, args.seed)
    if args.name is None:
        model: LanguageModel = restore(saved or read_checkpoint(args.ckpt_path), args.ckpt_path, args.model)
    else:
        model = Pretrained(name=args.name)
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), sampling


def print_stream(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, and return the whole text."""
    import torch

    text = ""
    with torch.inference_mode():  # not inside `generate`, since tensors cached in this mode cannot be trained on
        for piece in pieces:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            text += piece
    print(flush=True)
    return text
