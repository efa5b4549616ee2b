"""Text files as people save them, and writes that are whole or not at all."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from liverange.support.errors import FileError, LimitError, UsageError
from liverange.support.protection import expect_no_input, is_same_file, note_input, note_written

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20
_MOST_LINKS = 40


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16 or UTF-32."""
    note_input(path)
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise LimitError(f"{path} is larger than {limit:,} bytes, the limit for this kind of file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise FileError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def expect_writable(path: PathLike) -> None:
    """Before the work, so that a mistake costs no search and leaves no other output behind."""
    if os.fspath(path) in ("", "-") or "\0" in os.fspath(path):
        raise UsageError(f"{path!r} is no name for an output file. Give a path, or /dev/stdout.")
    expect_no_input(path)
    if os.path.isdir(path) or os.fspath(path).endswith(os.sep):
        raise FileError(f"cannot write {path}: it is a folder. Name a file in it.")
    if _descriptor(path) is not None or _is_device(path):
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise FileError(f"cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only. Choose another path.")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise FileError(f"cannot write {path}: it is read-only. Choose another path.")


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete, and never an input's.

    A pipe or a device stays what it is, and a stream that is already open goes on where it is.
    """
    try:
        if os.path.exists(path) and not os.access(path, os.W_OK) and _descriptor(path) is None:
            raise PermissionError(errno.EACCES, "it is read-only")
        expect_no_input(path)
        with _opened(path) as file:
            yield file
        note_written(path)
    except OSError as error:
        if not isinstance(error, BrokenPipeError) or _descriptor(path) != 1:  # As under `| head`.
            raise FileError(
                f"cannot write {path}: {error.strerror}. Choose another path."
            ) from None


@contextmanager
def _opened(path: PathLike) -> Iterator[BinaryIO]:
    descriptor = _descriptor(path)
    if descriptor is None and not _is_device(path):
        with _replacing(Path(os.path.realpath(path))) as file:
            yield file
        return
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with open(path if descriptor is None else os.dup(descriptor), "wb") as file:
        yield file


@contextmanager
def _replacing(final: Path) -> Iterator[BinaryIO]:
    draft, is_there = final.with_name(f".{os.urandom(8).hex()}.part"), final.exists()
    mode = 0o600 if is_there else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if is_there:
                _copy_access(final, draft)
            yield file
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    """The group, the owner, the mode and access lists, as far as this user and this disk allow."""
    found = old.stat()
    with suppress(OSError, AttributeError):
        os.chown(new, -1, found.st_gid)
        os.chown(new, found.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(old, new)


def _is_device(path: PathLike) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def _descriptor(path: PathLike) -> int | None:
    """The open stream that a path stands for. To open `/dev/stdout` anew would empty its file."""
    name, tables = (
        os.path.abspath(path),
        {os.path.realpath(t) for t in ("/dev/fd", "/proc/self/fd")},
    )
    for _ in range(_MOST_LINKS):
        folder, last = os.path.split(name)
        if last.isdecimal() and len(last) < 10 and os.path.realpath(folder) in tables:
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return next((number for number in (1, 2) if is_same_file(path, f"/dev/fd/{number}")), None)


def write_text(path: PathLike, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode("utf-8", "replace"))
