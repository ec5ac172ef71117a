"""The errors that reach users as one line and an exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class EraselabError(Exception):
    """Work could not be finished."""

    exit_code = 3


class BadInput(EraselabError, ValueError):
    """An option or a file is wrong, or something that the run needs cannot be had."""

    exit_code = 2


class NotComparable(EraselabError):
    """Rows were measured under different protocols."""

    exit_code = 4


class NotApplicable(EraselabError):
    """The method or attack does not exist for this kind of model. Its row is `n/a`."""

    exit_code = 2


class CannotWrite(EraselabError):
    """The disk is full or the folder is read-only. It ends the run: no method is to blame."""


def cannot_write(place: object, error: OSError) -> CannotWrite:
    reason = error.strerror or error
    return CannotWrite(f"cannot write to {place}: {reason}; finished work is kept, and the same command resumes")


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a misspelt name, with the nearest real one."""
    known = sorted(known)
    if near := get_close_matches(name.lower(), known, n=1):
        return BadInput(f"unknown {kind} {name!r}; did you mean {near[0]!r}?")
    choices = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
    return BadInput(f"unknown {kind} {name!r}; " + (f"choose from {choices}" if known else "there are none"))


def one_line(error: BaseException) -> str:
    """Any exception as a short line for a table or a terminal."""
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, EraselabError) else f"{type(error).__name__}: {text}"
