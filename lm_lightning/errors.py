"""The one exception that the command line shows without a traceback, and helpers for its messages."""

import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType


class UserError(Exception):
    """A mistake or fault that the user can fix. The message names the cause and the remedy in a line or two."""


def require(condition: object, message: str) -> None:
    """Raise a `UserError` unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_positive(**sizes: float | None) -> None:
    """Refuse any size that is given and is not above zero."""
    for name, size in sizes.items():
        require(size is None or size > 0, f"{name} must be above 0, not {size}")


def require_fraction(**shares: float) -> None:
    for name, share in shares.items():
        require(0 <= share < 1, f"{name} must be from 0 to below 1, not {share}")


@contextmanager
def explained(prefix: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Turn a library's errors of these kinds into a `UserError` that starts with `prefix`."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"{prefix}: {cause}") from error


@contextmanager
def quietly(problem: str) -> Iterator[None]:
    """Hide the notices and progress bars of `transformers`, and explain any error that it raises."""
    from transformers.utils import logging as notices

    with ExitStack() as restore, explained(problem, Exception):
        restore.callback(notices.set_verbosity, notices.get_verbosity())
        notices.set_verbosity(notices.CRITICAL)
        if notices.is_progress_bar_enabled():
            restore.callback(notices.enable_progress_bar)
            notices.disable_progress_bar()
        yield


def first_few(items: Iterable[object], count: int = 5) -> str:
    """List the first items for a message, and say how many more there are."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:count])
    return printable(f"{shown} and {len(names) - count:,} more" if len(names) > count else shown)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'{module} cannot be imported ({error}): install the "{extra}" extra, with pip install ".[{extra}]"'
        ) from error


def printable(text: str) -> str:
    """Replace the control characters that a terminal would obey. Newlines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def is_out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")  # last: cuBLAS, cuFFT
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(t in str(error) for t in texts))
