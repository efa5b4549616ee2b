"""The one family of errors. Every message gives the cause and, where there is one, the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class LiverangeError(Exception):
    """Input that liverange cannot plan. The command line prints it and exits with status 2."""


class FileError(LiverangeError):
    """A file is absent, unreadable, unwritable or not what it should be."""


class GraphError(LiverangeError):
    """A graph is malformed: a cycle, or a tensor defined twice or never."""


class ShapeError(LiverangeError):
    """Shapes contradict each other, always or at the given dimensions."""


class UsageError(LiverangeError):
    """An option, an argument or a setting is wrong."""


class LimitError(LiverangeError):
    """Input is past one of the stated limits."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """The error for a misspelt name, with the nearest valid ones."""
    name, names = str(name), list(valid)
    folded = {candidate.lower(): candidate for candidate in names}
    near = [folded[match] for match in get_close_matches(name.lower(), folded, n=3, cutoff=0.6)]
    near = near or [original for low, original in folded.items() if name.lower() in low][:5]
    if near:
        hint = f"Did you mean {' or '.join(map(repr, near))}?"
    elif names:
        hint = f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."
    else:
        hint = "There is none to choose from."
    return UsageError(f"unknown {kind} {name!r}. {hint}")
