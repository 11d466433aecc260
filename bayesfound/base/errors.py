"""The package's exception and warning, and the phrases that its messages share."""

import difflib
import math
import secrets
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from numbers import Integral, Real


class BayesfoundError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class BayesfoundWarning(UserWarning):
    """Something that a reader of the result must know, such as rows that were left out."""


_estimand = ContextVar("subject", default="")


@contextmanager
def warning_about(estimand: str) -> Iterator[None]:
    """Begin each warning from inside with what it concerns."""
    with _estimand.set(f"{_estimand.get()}{estimand}: "):
        yield


def warn(message: str) -> None:
    """Issue a `BayesfoundWarning` that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("bayesfound."):
        frame, level = frame.f_back, level + 1
    warnings.warn(_estimand.get() + message, BayesfoundWarning, stacklevel=level)


def listing(values: Collection[object], most: int = 8, count: int | None = None) -> str:
    """Join the first few values, and count the rest, of `count` in all if that is given."""
    shown = ", ".join(repr(str(v)) if isinstance(v, str) else str(v) for v in islice(values, most))
    rest = (count or len(values)) - most
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def counted(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or nothing."""
    folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def require_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise BayesfoundError(f"{argument}={value!r} is not available. Use {listing(choices)}.")


def require_integer(argument: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BayesfoundError(
            f"{argument} must be a whole number of at least {least}, not {value!r}."
        )
    if int(value) > most:
        raise BayesfoundError(f"{argument} is {value:,}, and the limit is {most:,}. Lower it.")
    return int(value)


def require_share(argument: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise BayesfoundError(f"{argument} must lie between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)


def chosen_seed(seed: object) -> int:
    """Return the user's seed, or a fresh one that can be reported."""
    return secrets.randbits(32) if seed is None else require_integer("seed", seed, 0)
