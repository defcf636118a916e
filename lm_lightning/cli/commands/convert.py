"""Turn the stand-alone GCLM script's model.pt and vocab_map.pt into a checkpoint."""

import argparse
import shlex
from pathlib import Path

from lm_lightning.errors import require


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("lm-lightning convert", description=__doc__)
    parser.add_argument("model_pt", metavar="MODEL.pt", help="the script's weights")
    parser.add_argument("vocab_map_pt", metavar="VOCAB_MAP.pt", help="its vocabulary map, from the same run")
    parser.add_argument("--output", type=Path, required=True, metavar="CKPT", help="the checkpoint to create")
    parser.add_argument("--add_bytes", action="store_true", help="add byte tokens, so that it can read any text")
    args = parser.parse_args(argv)
    require(not args.output.exists(), f"{args.output} already exists: remove it, or give another --output")

    from lm_lightning.checkpoint import save
    from lm_lightning.convert import convert

    model = convert(args.model_pt, args.vocab_map_pt, add_bytes=args.add_bytes)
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
