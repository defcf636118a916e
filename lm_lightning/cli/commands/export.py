"""Write a checkpoint's model and tokenizer as a folder that transformers loads."""

import argparse


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("lm-lightning export", description=__doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help="the checkpoint to export")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="cast the weights (default: the checkpoint's type)"
    )
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, and do not merge it")
    parser.add_argument("--model", metavar="CLASS", help="the checkpoint's class, such as my.Net, if it is your own")
    args = parser.parse_args(argv)

    import torch

    from lm_lightning.checkpoint import restore
    from lm_lightning.hf.folder import export, export_adapter
    from lm_lightning.storage import read_checkpoint

    model = restore(read_checkpoint(args.ckpt_path), args.ckpt_path, args.model, merge=not args.adapter)
    dtype = getattr(torch, args.dtype) if args.dtype else None
    if args.adapter:
        export_adapter(model, args.output, dtype)
    else:
        export(model.to(dtype) if dtype else model, args.output)
