"""How `generate`, `chat`, `harness` and `export` name a model. Imports are late, so that `--help` is quick."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from lm_lightning.errors import explained, require

if TYPE_CHECKING:
    from lm_lightning.models import LanguageModel


def model_parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(f"lm-lightning {command}", description=description)
    weights = parser.add_mutually_exclusive_group(required=True)
    weights.add_argument("--ckpt_path", metavar="CKPT", help="a checkpoint file, or a run folder")
    weights.add_argument("--name", "--model.name", metavar="ID", help="a Hugging Face model: a Hub id or a folder")
    parser.add_argument("--model", metavar="CLASS", help="the checkpoint's class, such as my.Net, if it is your own")
    return parser


def load_model(args: Namespace, device: str | None = None, *, merge: bool = True) -> tuple["LanguageModel", Any]:
    """The model that the options name, and its checkpoint or {}. The default device is an accelerator, if any."""
    import torch

    from lm_lightning.checkpoint import restore
    from lm_lightning.storage import read_checkpoint

    if args.name is None:
        checkpoint = read_checkpoint(args.ckpt_path)
        model = restore(checkpoint, args.ckpt_path, args.model, merge=merge)
    else:
        require(args.model is None, "--model names the class of a checkpoint: leave it out for a Hugging Face model")
        from lm_lightning.models.pretrained import Pretrained

        checkpoint, model = {}, Pretrained(name=args.name)
    if device is None:
        return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), checkpoint
    with explained(f"cannot move the model to --device {device}", RuntimeError, AssertionError):
        return model.to(device), checkpoint
