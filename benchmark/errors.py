"""The errors that reach users as one line and an exit code."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class EraselabError(Exception):
    """Work could not be finished. All our errors are of this kind, and have the command line's `exit_code`.

    Example:
        >>> try:
        ...     eraselab.run("sandbox")
        ... except eraselab.EraselabError as error:
        ...     sys.exit(error.exit_code)
    """

    exit_code = 3
    discreet: str | None = None  # the message without what other code put into it, if that is another one


class BadInput(EraselabError, ValueError):
    """An option or a file is wrong, or something that the run needs cannot be had.

    Example:
        >>> raise eraselab.BadInput(f"the strength must be positive, not {strength}")
    """

    exit_code = 2


class NotComparable(EraselabError):
    """Rows were measured under different protocols.

    Example:
        >>> eraselab.run("sandbox", judges="clip", against="sandbox")  # raises it: those rows had other judges
    """

    exit_code = 4


class NotApplicable(EraselabError):
    """The method or attack does not exist for this kind of model. Its row is `n/a`.

    Example:
        >>> raise eraselab.NotApplicable("this method needs a text encoder with a pooled output")
    """

    exit_code = 2


class CannotWrite(EraselabError):
    """The disk is full or the folder is read-only. It ends the run: no method is to blame."""


class ModelAltered(BadInput):
    """An attack changed the model that other rows are drawn from. It ends the run."""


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


def portable(error: BaseException) -> EraselabError:
    """Any exception as one of ours, which says where a user's code raised it, and has the traceback in its notes."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    is_ours = isinstance(error, EraselabError) and type(error).__module__.startswith("eraselab.")
    if isinstance(error, EraselabError) and is_ours and (not frames or frames[-1][0].startswith("eraselab.")):
        return error
    theirs = [(frame, line) for name, frame, line in frames if not name.startswith("eraselab.")]
    theirs = [(frame, line) for frame, line in theirs if "site-packages" not in frame.f_code.co_filename]
    place = "".join(f" ({Path(frame.f_code.co_filename).name}, line {line})" for frame, line in theirs[-1:])
    ours: EraselabError = type(error)(one_line(error)) if is_ours else EraselabError(one_line(error)[:400] + place)  # type: ignore[assignment]
    ours.discreet = f"{type(error).__name__}{place}; a sensitive run does not store an error's message"
    ours.add_note("".join(traceback.format_exception(error)))
    return ours
