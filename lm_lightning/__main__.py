"""Picks the subcommand, imports only what it needs, and turns a user's mistake into a short message."""

import atexit
import errno
import gc
import importlib
import logging
import os
import pkgutil
import sys
import warnings
from pathlib import Path

from lm_lightning.cli import COMMANDS
from lm_lightning.errors import UserError, printable, require

USAGE = (
    "usage: lm-lightning COMMAND [OPTIONS]\n\n"
    + "".join(f"  {name:<11}{purpose}\n" for name, (_, purpose) in COMMANDS.items())
    + "\nStart with:  lm-lightning fit --config configs/gclm.yaml\nOptions:     lm-lightning COMMAND --help"
)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EISDIR)
HIDDEN_WARNINGS = (
    "not have many workers",
    "has `__len__`",
    "LeafSpec",
    "eval mode",
    "than the logging interval",
)


def run(argv: list[str]) -> None:
    """Run one command line in this process. A user's mistake raises `UserError`."""
    if not argv or argv[0] in ("-h", "--help"):
        print(USAGE)
        return
    command = argv[0]
    require(command in COMMANDS, f"{command!r} is not a command; the commands are {', '.join(COMMANDS)}")
    try:
        pkgutil.resolve_name(f"lm_lightning.cli.commands.{COMMANDS[command][0]}")(argv[1:])
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("lm_lightning."):
            raise
        raise UserError(f"{command} needs {error.name}, which has been removed from this copy") from error


def main() -> None:
    sys.path.append(str(Path.cwd()))  # `python -m` finds a user's own module there; the console script should too
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an encoding such as cp1252 cannot hold every sample
            stream.reconfigure(errors="backslashreplace")
    _show_notices()
    try:
        if sys.argv[1:2] and sys.argv[1] in COMMANDS and not {"-h", "--help"} & set(sys.argv):
            _import_libraries()
        run(sys.argv[1:])
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        sys.exit(printable(f"error: {error.filename or 'cannot write'}: {error.strerror}. Earlier files are whole"))


def _import_libraries() -> None:
    """Import Lightning with the garbage collector off. It would spend seconds on objects that are never freed."""
    gc.disable()
    importlib.import_module("lightning")
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's extension would print a list of leaked objects
    gc.enable()


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def _show_notices() -> None:
    """Print our notices as plain lines, from one rank only, and hide the library warnings that do not apply."""
    follower = any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    logger = logging.getLogger("lm_lightning")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainText())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if follower else logging.INFO)
    logger.propagate = False
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    for message in HIDDEN_WARNINGS:
        warnings.filterwarnings("ignore", f".*{message}")


if __name__ == "__main__":
    main()
