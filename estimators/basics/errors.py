"""The errors that a user can cause."""

import inspect
import re
import warnings
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class FsdError(Exception):
    """A wrong call or bad input. The message names the cause."""

    @staticmethod
    def unknown(kind: str, name: str, known: Iterable[str]) -> "FsdError":
        """The error for an unknown name of a `kind`, with the nearest as a suggestion."""
        choices = sorted(known)
        nearest = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        listing = f"Choose from: {', '.join(choices)}." if choices else "There are none."
        return FsdError(f"Unknown {kind} {name!r}.{hint} {listing}")


class Unsupported(FsdError):
    """This estimator cannot handle this network, data or distance. The harness records a skip."""


class FarOffWarning(UserWarning):
    """A summary leaves out a part of the data that may make up much of the true FSD."""


class NotFiniteWarning(RuntimeWarning):
    """An estimate is NaN or infinite."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the nearest line outside fsdbench."""
    frame, level = inspect.currentframe(), 1
    between = ("fsdbench.", "contextlib", "torch.utils._contextlib")
    while frame and frame.f_globals.get("__name__", "").startswith(between):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def is_interruption(error: BaseException) -> bool:
    """Whether memory or time ran out, or the device failed. That says nothing about the network.

    These come as subclasses of `RuntimeError`, but for the CPU's allocator and CUDA's libraries.
    """
    if isinstance(error, NotImplementedError | RecursionError):
        return False
    if type(error) is RuntimeError:
        return bool(re.search("t allocate memory|out of memory|bad_alloc|ALLOC_FAILED", str(error)))
    from_compiler = type(error).__module__.startswith(("torch._", "torch.jit"))
    return isinstance(error, MemoryError | TimeoutError | RuntimeError) and not from_compiler


def lacks_transform(error: RuntimeError) -> bool:
    """Whether torch says that it cannot differentiate or batch something in the network."""
    phrases = "not implemented|not support|not yet|must implement|vmap|functorch|derivative"
    named = type(error) is RuntimeError and re.search(phrases, str(error), re.IGNORECASE)
    return isinstance(error, NotImplementedError) or bool(named)


def describe(error: BaseException) -> str:
    """An exception as one message: ours speak for themselves, others need their type."""
    if isinstance(error, ValidationError):
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
        return "; ".join(f"{place}: {text}" if place else text for place, text in faults[:3])
    return str(error) if isinstance(error, FsdError) else f"{type(error).__name__}: {error}"
