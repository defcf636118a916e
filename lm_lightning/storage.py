"""Files that are either whole or absent, and the checkpoint file format."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lm_lightning.errors import UserError, require

KEY = "lm_lightning"
"""Our part of a checkpoint, beside Lightning's own keys."""
FORMAT = 1


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """Write beside the target, then rename. A failure or a kill at any moment leaves the earlier file whole."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # one left by a kill may be a hard link to a file that is still wanted
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it in a RuntimeError
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"cannot write {path}: {cause.strerror or cause}. Earlier files are whole; "
            "free some space or choose a folder that can be written, and run the command again"
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, checked against its checksums. Nothing in the file is run."""
    require(Path(path).is_file(), f"there is no checkpoint file at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would accept flipped bits in the weights
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds pickled Python objects, which could run code, so it was not loaded") from error
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"{path} is truncated, damaged or not a checkpoint") from error
    require(
        isinstance(checkpoint, dict) and KEY in checkpoint,
        f"{path} is not an lm_lightning checkpoint; for the GCLM script's model.pt, use the convert command",
    )
    require(
        checkpoint[KEY]["format"] <= FORMAT,
        f"{path} has checkpoint format {checkpoint[KEY]['format']}, and this version reads up to {FORMAT}: upgrade it",
    )
    return checkpoint
