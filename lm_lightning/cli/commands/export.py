"""`export` writes a Hugging Face folder or a GGUF file, and `convert` reads the stand-alone GCLM script's files."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm_lightning.cli.model_options import load_model, model_parser
from lm_lightning.errors import import_extra, require


def export(argv: list[str]) -> None:
    parser = model_parser("export", "Write a model as a folder for transformers, or as a GGUF file for llama.cpp.")
    parser.add_argument("--output", required=True, metavar="PATH", help="a new or empty folder, or a new NAME.gguf")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "q8_0"],
        help="default: the checkpoint's type; q8_0 is for GGUF",
    )
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, and do not merge it")
    args = parser.parse_args(argv)
    if Path(args.output).suffix.lower() == ".gguf":
        _export_gguf(args)
    else:
        _export_folder(args)


def _export_gguf(args: Namespace) -> None:
    require(not args.adapter, "a GGUF file holds the merged model: leave out --adapter, or give --output a folder")
    import_extra("gguf", "gguf")

    from lm_lightning.hf import gguf

    gguf.require_new(Path(args.output))
    if args.name:  # before its weights are downloaded
        from lm_lightning.models.pretrained.loading import read_config

        gguf.check_config(read_config(args.name, {}, trust_remote_code=False))
    model, _ = load_model(args, "cpu")
    gguf.export_gguf(model, args.output, args.dtype)


def _export_folder(args: Namespace) -> None:
    require(args.dtype != "q8_0", "only a GGUF file can hold q8_0: give --output a name that ends in .gguf")

    import torch

    from lm_lightning.hf.adapter import export_adapter
    from lm_lightning.hf.folder import export as export_model
    from lm_lightning.hf.folder import require_empty

    require_empty(Path(args.output))
    model, checkpoint = load_model(args, "cpu", merge=not args.adapter)
    dtype = getattr(torch, args.dtype) if args.dtype else None
    if args.adapter:
        export_adapter(model, args.output, dtype, checkpoint)
    else:
        export_model(model.to(dtype) if dtype else model, args.output, checkpoint)


def convert(argv: list[str]) -> None:
    parser = ArgumentParser("lm-lightning convert", description="Import the stand-alone GCLM script's files.")
    parser.add_argument("model_pt", metavar="MODEL.pt", help="the script's weights")
    parser.add_argument("vocab_map_pt", metavar="VOCAB_MAP.pt", help="its vocabulary map, from the same run")
    parser.add_argument("--output", type=Path, required=True, metavar="CKPT", help="the checkpoint to create")
    parser.add_argument("--add_bytes", action="store_true", help="add byte tokens, so that it can read any text")
    args = parser.parse_args(argv)
    require(not args.output.exists(), f"{args.output} already exists: remove it, or give another --output")

    from lm_lightning.checkpoint import save
    from lm_lightning.convert import convert as read_script

    model = read_script(args.model_pt, args.vocab_map_pt, add_bytes=args.add_bytes)
    save(model, args.output)

    output = shlex.quote(str(args.output))
    print(f"Wrote {output}: a GCLM of {model.parameter_counts()['total']:,} parameters and {model.vocab_size:,} ids")
    print(f"Generate:   lm-lightning generate --ckpt_path {output}")
    print(
        f"Fine-tune:  lm-lightning fit --config configs/gclm.yaml --model.init_from {output} "
        f"--data.seq_len {min(model.seq_len, 256)} --data.path TEXT"
    )
    if not args.add_bytes:
        print("To prompt or score it with text that the script's tokens cannot spell, convert with --add_bytes.")
