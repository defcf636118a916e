"""Write a checkpoint's model and tokenizer as a folder that transformers loads."""

import argparse


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("lm-lightning export", description=__doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help="the checkpoint to export")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="cast the weights (default: the checkpoint's type)"
    )
    parser.add_argument("--model", metavar="CLASS", help="the checkpoint's class, such as my.Net, if it is your own")
    args = parser.parse_args(argv)

    import torch

    from lm_lightning.checkpoint import load
    from lm_lightning.hf import export

    model = load(args.ckpt_path, args.model)
    export(model.to(getattr(torch, args.dtype)) if args.dtype else model, args.output)
