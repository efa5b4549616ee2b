"""The one family of errors. Every message gives the cause and, where there is one, the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class LiverangeError(Exception):
    """Input that liverange cannot plan. The command line prints it and exits with status 2."""

    code = "error"
    """What kind of error it is. Programs test this and `option`, and never the words."""

    def __init__(self, message: str, option: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.option = option
        """The keyword whose value is at fault, if one is."""
        self.code = code or self.code


class FileError(LiverangeError):
    """A file is absent, unreadable, unwritable or not what it should be."""

    code = "bad-file"


class GraphError(LiverangeError):
    """A graph is malformed: a cycle, or a tensor defined twice or never."""

    code = "bad-graph"


class ShapeError(LiverangeError):
    """Shapes contradict each other, always or at the given dimensions."""

    code = "shape-mismatch"


class UsageError(LiverangeError):
    """An option, an argument or a setting is wrong."""

    code = "bad-usage"


class LimitError(LiverangeError):
    """Input is past one of the stated limits."""

    code = "past-limit"


def unknown_name(
    kind: str, name: str, valid: Iterable[str], option: str | None = None
) -> UsageError:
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
    return UsageError(f"unknown {kind} {name!r}. {hint}", option, "unknown-name")
