"""Where in the user's code something happened, for messages."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

_OURS = os.path.dirname(__file__) + os.sep


_stated: list[str] = []


@contextmanager
def standing_at(place: str) -> Iterator[None]:
    """For an exported program, which has the user's lines only as text."""
    _stated.append(place)
    try:
        yield
    finally:
        _stated.pop()


def here() -> str:
    return _stated[-1] if _stated else _described(traceback.walk_stack(sys._getframe()))


def raised_at(error: BaseException) -> str:
    return _described(reversed(list(traceback.walk_tb(error.__traceback__))))


def function(error: BaseException | None = None) -> object:
    """The code of the innermost function outside PyTorch: now, or when an error was raised."""
    frames = traceback.walk_stack(sys._getframe())
    if error is not None:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    codes = (frame.f_code for frame, _ in frames)
    return next((c for c in codes if not c.co_filename.startswith((_OURS, _torch_folder()))), None)


def _described(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line outside PyTorch, and if a library has it, the user's line that called."""
    lines: list[tuple[str, int]] = []
    for frame, number in frames:
        if frame.f_code.co_name == "calling_the_model":
            break
        lines.append((frame.f_code.co_filename, number))
    outside = [line for line in lines if not line[0].startswith((_OURS, _torch_folder()))]
    outside = outside or [line for line in lines if not line[0].startswith(_OURS)]
    if not outside:
        return "one of its operators"
    path, number = outside[0]
    code = linecache.getline(path, number).strip()
    text = f"{os.path.basename(path)}:{number}" + (f" (`{code:.100}`)" if code else "")
    own = next((line for line in outside if "-packages" not in line[0]), outside[0])
    return text if own == outside[0] else f"{text}, called from {os.path.basename(own[0])}:{own[1]}"


@cache
def _torch_folder() -> str:
    return os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
