"""Files that are either whole or absent, and the checkpoint file format."""

import hashlib
import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lm_lightning import migrate
from lm_lightning.errors import UserError, require

KEY, RUN = migrate.KEY, migrate.RUN
BASE_FILE = "base-{}.pt"
"""The frozen weights of a LoRA run, by digest. They are written once, and `read_checkpoint` puts them back."""
WEIGHTS = ("state_dict", "current_model_state")
"""Where a checkpoint has weights. `WeightAveraging` puts its average in the first, and the model's in the second."""


@contextmanager
def replacing(path: str | Path, partial: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside the target, then rename. A failure or a kill at any moment leaves the earlier file whole.

    Writers that share no lock each name a `partial` file of their own.
    """
    path = Path(path)
    partial = partial or path.with_name(f".{path.name}.partial")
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


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The options of a nested config under the names of their flags, such as `model.optim.lr`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and (value or key == "init_args"):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    """Write a checkpoint. The tensors that its model lists as frozen go to a file beside it, unless they are there."""
    if frozen := checkpoint.get(KEY, {}).get("frozen"):
        copies = {key: dict(checkpoint[key]) for key in WEIGHTS if key in checkpoint}
        for weights in copies.values():  # the last copy is the model's own, so its frozen tensors are the ones kept
            base = {name: weights.pop(name) for name in frozen}
        digest = digest_of_weights(base)
        if not (base_path := _base_file(Path(path), digest)).exists():
            with replacing(base_path) as file:
                torch.save({"digest": digest, "weights": base}, file)
        checkpoint = checkpoint | copies | {KEY: checkpoint[KEY] | {"base": digest}}
    with replacing(path) as file:
        torch.save(checkpoint, file)


def digest_of_weights(weights: dict[str, torch.Tensor]) -> str:
    def of(name: str) -> bytes:
        tensor = weights[name].detach().cpu().contiguous()
        digest = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
        return digest.digest()

    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256(b"".join(pool.map(of, sorted(weights)))).hexdigest()[:16]


def _base_file(checkpoint: Path, digest: str) -> Path:
    """Where a checkpoint's base is: beside it, or in the `checkpoints` folder of its run. If nowhere, beside it."""
    require(re.fullmatch("[0-9a-f]+", str(digest)), f"{checkpoint} is damaged: it does not name its base by a digest")
    folder, name = checkpoint.resolve().parent, BASE_FILE.format(digest)
    places = (checkpoint.parent / name, folder / name, folder.parent / name, folder.parent / "checkpoints" / name)
    return next(filter(Path.exists, places), places[0])


def link_base(source: Path, description: dict[str, Any], folder: Path) -> None:
    """Give a folder the frozen base, if any, of the checkpoint at `source`, whose `KEY` entry is `description`."""
    if (digest := description.get("base")) and not (target := folder / BASE_FILE.format(digest)).exists():
        link(_base_file(source, digest), target)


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


def without_tensors(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's descriptions and counters, without the parts that can be as large as the model."""
    large = (*WEIGHTS, "averaging_state", "optimizer_states", "callbacks", "objective_state")
    return {key: value for key, value in checkpoint.items() if key not in large}


def read_checkpoint(path: str | Path, *, mapped: bool = True) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, after verifying its checksums. Nothing in the file is run.

    With `mapped`, the tensors are views of the file, so that only those in use take memory.
    """
    path = checkpoint_file(path)
    require(path.is_file(), f"there is no checkpoint file at {path}")
    checkpoint = read_tensors(path, mapped)
    require(
        isinstance(checkpoint, dict) and KEY in checkpoint,
        f"{path} is not an lm_lightning checkpoint; for the GCLM script's model.pt, use the convert command",
    )
    if digest := checkpoint[KEY].get("base"):
        base_path = _base_file(path, digest)
        require(
            base_path.exists(),
            f"{path} holds only LoRA adapters, and the frozen weights that they belong to are missing: "
            f"copy {base_path.name} from the run's checkpoints folder to {path.parent}",
        )
        base = read_tensors(base_path, mapped)
        require(isinstance(base, dict) and base.get("digest") == digest, f"{base_path} is not the base of {path}")
        for key in checkpoint.keys() & WEIGHTS:
            checkpoint[key] = base["weights"] | checkpoint[key]
    return migrate.checkpoint(checkpoint, path)


def read_tensors(path: Path, mapped: bool = False) -> Any:
    """`torch.load` onto the CPU, with checksums verified and nothing run."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would accept flipped bits in the weights
            if archive.testzip():
                raise zipfile.BadZipFile
        mapped = mapped and os.name != "nt"  # Windows cannot replace a file that is mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds pickled Python objects, which could run code, so it was not loaded") from error
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"{path} is truncated, damaged or not a checkpoint") from error
