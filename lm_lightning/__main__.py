"""Picks the subcommand, imports only what it needs, and turns a user's mistake into a short message."""

import atexit
import errno
import gc
import importlib
import logging
import os
import sys
import warnings
from pathlib import Path

from lm_lightning.errors import UserError

COMMANDS = {
    "fit": "train a model, or go on with an interrupted run",
    "validate": "score a checkpoint or a pretrained model on a corpus's validation split",
    "test": "the same, on the test split",
    "generate": "continue a prompt",
    "inspect": "show what a config will train on",
    "prepare": "tokenise a corpus ahead of training",
    "check": "test an architecture for leaks and other faults",
    "compare": "train several configs on equal terms, and report",
    "harness": "run lm-evaluation-harness tasks",
    "export": "write a checkpoint in Hugging Face's format",
    "convert": "make a checkpoint from the stand-alone GCLM script's files",
    "dashboard": "save a W&B workspace",
}
USAGE = (
    "usage: lm-lightning COMMAND [OPTIONS]\n\n"
    + "".join(f"  {name:<11}{purpose}\n" for name, purpose in COMMANDS.items())
    + "\nStart with:  lm-lightning fit --config configs/gclm.yaml\nOptions:     lm-lightning COMMAND --help"
)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EISDIR)


def run(argv: list[str]) -> None:
    """Run one command line in this process. A user's mistake raises `UserError`."""
    if not argv or argv[0] in ("-h", "--help"):
        print(USAGE)
    elif argv[0] in ("fit", "validate", "test"):
        importlib.import_module("lm_lightning.cli.main").main(argv[0], argv[1:])
    elif argv[0] in COMMANDS:
        importlib.import_module(f"lm_lightning.cli.commands.{argv[0]}").main(argv[1:])
    else:
        raise UserError(f"{argv[0]!r} is not a command; the commands are {', '.join(COMMANDS)}")


def main() -> None:
    sys.path.append(str(Path.cwd()))  # `python -m` finds a user's own module there; the console script should too
    _show_notices()
    try:
        if sys.argv[1:2] and sys.argv[1] in COMMANDS and not {"-h", "--help"} & set(sys.argv):
            _import_libraries()
        run(sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        sys.exit(f"error: {error.filename or 'cannot write'}: {error.strerror}. Earlier checkpoints are whole")


def _import_libraries() -> None:
    """Their objects all live until the exit, and the garbage collector would spend seconds searching them."""
    gc.disable()
    importlib.import_module("lightning")
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's extension would print a list of leaked objects
    gc.enable()


def _show_notices() -> None:
    """Our own notices as plain lines, from one rank, and none of the library warnings that do not apply."""
    follower = any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    logger = logging.getLogger("lm_lightning")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.WARNING if follower else logging.INFO)
    logger.propagate = False
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    for message in (".*does not have many workers", ".*`IterableDataset` has `__len__`", ".*LeafSpec", ".*eval mode"):
        warnings.filterwarnings("ignore", message)


if __name__ == "__main__":
    main()
