"""Files that are either whole or absent, and the checkpoint file format."""

import os
import pickle
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lm_lightning.errors import UserError, require

KEY = "lm_lightning"
"""Our part of a checkpoint, beside Lightning's own keys."""
RUN = "lm_lightning_run"
"""The part of a checkpoint that our callbacks write."""
FORMAT = 2
"""Format 2 added the schedule's state. Format 1 is still read."""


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


def require_replaceable(path: str | Path) -> None:
    """Refuse to write a text file over a folder or a checkpoint."""
    path = Path(path)
    require(not path.is_dir(), f"{path} is a folder: name a file to write")
    is_checkpoint = path.is_file() and (path.suffix == ".ckpt" or zipfile.is_zipfile(path))
    require(not is_checkpoint, f"{path} is a checkpoint, and would be overwritten: name another file to write")


def write_text(path: str | Path, text: str) -> None:
    require_replaceable(path)
    with replacing(path) as file:
        file.write(text.encode())


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    with replacing(path) as file:
        torch.save(checkpoint, file)


def link(source: Path, target: Path) -> None:
    """Give a file a second name, atomically. On a file system without hard links, copy it."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        partial.hardlink_to(source)
        partial.replace(target)
        partial.unlink(missing_ok=True)  # a rename does nothing when both names are the same file already
    except OSError:
        with source.open("rb") as original, replacing(target) as file:
            shutil.copyfileobj(original, file, 1 << 22)


def checkpoint_file(path: str | Path) -> Path:
    """The file itself or, for a run folder or its `checkpoints` folder, the last checkpoint in it."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    return path / "last.ckpt" if (path / "last.ckpt").exists() else path / "checkpoints" / "last.ckpt"


def read_checkpoint(path: str | Path, *, mapped: bool = True) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, after verifying its checksums. Nothing in the file is run.

    With `mapped`, the tensors are views of the file, so that only those in use take memory.
    """
    path = checkpoint_file(path)
    require(path.is_file(), f"there is no checkpoint file at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would accept flipped bits in the weights
            if archive.testzip():
                raise zipfile.BadZipFile
        mapped = mapped and os.name != "nt"  # Windows cannot replace a file that is mapped
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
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
