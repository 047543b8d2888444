"""The exception for bad input, and the wording of messages."""

import traceback
import warnings
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user supplied cannot be used. The message says where, and what to change."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for an unknown name, with the nearest known one or else the whole list."""
    spelling = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), spelling, n=1):
        return f"unknown {kind} {name!r}; did you mean {spelling[nearest[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(spelling.values()) or '(none)'}"


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def count(size: int, noun: str) -> str:
    """As in "1 unit" and "2,000 units"."""
    return f"{size:,} {noun}{'' if size == 1 else 's'}"


def warn_of(error: Exception, context: str) -> None:
    """Report an exception that costs only time, with its traceback, and let the run go on."""
    details = "".join(traceback.format_exception(error))
    warnings.warn(f"{context}:\n{details}", RuntimeWarning, stacklevel=2)
