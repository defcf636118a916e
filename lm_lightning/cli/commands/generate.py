"""`generate`: continue a prompt."""

import argparse
import itertools
import sys


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lm-lightning generate", description="Continue a prompt.")
    parser.add_argument("--ckpt_path", required=True, help="a checkpoint file")
    parser.add_argument("--prompt", default="", help="the text to continue (default: the start of a document)")
    parser.add_argument("--max_new_tokens", type=int, default=200, help="default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top_k", type=int, help="sample among this many likeliest tokens")
    parser.add_argument(
        "--top_p", type=float, default=1.0, help="sample among the likeliest tokens up to this probability"
    )
    parser.add_argument("--seed", type=int, help="makes the text repeatable")
    parser.add_argument("--model", help="the class, as my.Net, if the checkpoint holds an architecture of your own")
    sampling = vars(parser.parse_args(argv))

    import torch

    from lm_lightning.checkpoint import load
    from lm_lightning.errors import printable
    from lm_lightning.inference.generation import generate

    model = load(sampling.pop("ckpt_path"), sampling.pop("model"))
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    pieces = generate(model, **sampling)
    with torch.inference_mode():  # not inside `generate`, since tensors cached in this mode cannot be trained on
        for piece in itertools.chain([sampling["prompt"]], pieces):
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
