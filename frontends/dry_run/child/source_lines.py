"""Whose code a frame is in: the user's, a library's, PyTorch's or ours."""

import glob
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from enum import Enum
from functools import cache

import torch

_OURS = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_START = os.getcwd() + os.sep

Line = tuple[str, int]
"""A file and the number of a line."""


class Owner(Enum):
    USER = "user"
    LIBRARY = "library"
    TORCH = "torch"
    NOBODY = "nobody"
    """Python's own code, generated code and ours."""


@cache
def owner(path: str) -> Owner:
    if path.startswith((_OURS, "<")) or "torchinductor_" in path:
        return Owner.NOBODY
    if path.startswith(_TORCH):
        return Owner.TORCH
    if _installed_in(path):
        return Owner.LIBRARY
    return Owner.NOBODY if path.startswith(_STANDARD) else Owner.USER


def _installed_in(path: str) -> str:
    """The folder of installed packages that has a file, if any."""
    folders = (os.path.join(folder, "") for folder in sys.path if folder)
    return next((f for f in folders if path.startswith(f) and _has_packages(f)), "")


@cache
def _has_packages(folder: str) -> bool:
    return bool(glob.glob("*.dist-info", root_dir=folder))


def innermost(lines: Iterable[Line]) -> tuple[Line | None, Line | None]:
    """The user's line nearest to the top of a stack, and the line of a library above it."""
    library = None
    for line in lines:
        whose = owner(line[0])
        if whose is Owner.USER:
            return line, library
        if whose is Owner.LIBRARY and library is None:
            library = line
    return None, library


def current() -> tuple[Line | None, Line | None]:
    frames = traceback.walk_stack(sys._getframe())
    return innermost((frame.f_code.co_filename, number) for frame, number in frames)


@cache
def short(line: Line) -> str:
    """Such as `train.py:31` or `transformers/trainer.py:1918`."""
    path, number = line
    return f"{path.removeprefix(_installed_in(path) or _START)}:{number}"


def own_modules() -> list[str]:
    """The user's files that have been imported."""
    modules = (module for module in list(sys.modules.values()) if type(module) is type(sys))
    paths = (vars(module).get("__file__") for module in modules)
    return [path for path in paths if isinstance(path, str) and owner(path) is Owner.USER]


def here() -> str:
    """For a message: where the script is now."""
    user, library = current()
    if user and library:
        return f"{short(library)} (called from {short(user)})"
    line = user or library
    return short(line) if line else "the backward pass"
