"""Copy-on-write for the user's files, in the process that runs `FILE.py:FUNCTION`.

The function is called a dozen times, on tensors without values. So Python's calls that would
change, rename or remove an existing file act on a private copy in a scratch folder, and the code
reads that copy back. New files are real, as downloads must be, unless tensors are saved to them.
"""

import errno
import io
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

_CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WRITES = os.O_WRONLY | os.O_RDWR
_open, _os_open, _stat, _remove, _replace = io.open, os.open, os.stat, os.remove, os.replace
_rmtree = shutil.rmtree


class PrivateFiles:
    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch)
        self._copies: dict[str, str] = {}
        """By real path. A copy that does not exist stands for a file that was removed."""
        self._own = {self._scratch, *_cache_folders()}
        """Files and folders that are changed for real: caches, and what this process created."""
        self._streams: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._tainted: set[str] = set()
        self._read: dict[str, None] = {}
        self._reported = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For the rest of the process: the audit hook that lists files cannot be removed."""
        replacements = {
            **dict.fromkeys(("builtins.open", "io.open"), self._open),
            **dict.fromkeys(("os.remove", "os.unlink"), self._remove),
            **dict.fromkeys(("os.rename", "os.replace"), self._replace),
            **{"os.open": self._os_open, "os.stat": self._stat, "shutil.rmtree": self._rmtree},
            "tempfile.tempdir": self._scratch,
        }
        sys.addaudithook(self._audit)
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(patch(name, replacement))
            yield

    def for_reading(self, path: Any) -> Any:
        if not _is_path(path):
            return path
        return self._copies.get(_real(path), path) if self._copies else path

    def for_tensors(self, path: Any) -> str:
        """Where to save tensors that were meant for this path. They never reach it."""
        real = _real(path)
        if _is_within(real, {self._scratch}):
            return real
        if real not in self._copies:
            folder = tempfile.mkdtemp(dir=self._scratch)
            self._copies[real] = os.path.join(folder, os.path.basename(real))
        return self._copies[real]

    def taint_open_files(self) -> None:
        """A tensor without values is being pickled, perhaps into a new file that is open."""
        self._tainted |= {path for stream, path in self._streams.items() if not stream.closed}

    def remove_tainted(self) -> None:
        while self._tainted:
            with suppress(OSError):
                _remove(self._tainted.pop())

    def note_read(self, path: Any) -> None:
        """Installed libraries are left out: they are thousands of files, and no one's outputs."""
        name = os.path.abspath(os.fsdecode(path))
        if "-packages" not in name and not _is_within(name, {self._scratch, _STANDARD_LIBRARY}):
            self._read[name] = None

    def newly_read(self) -> list[str]:
        start, self._reported = self._reported, len(self._read)
        return [path for path in list(self._read)[start:] if os.path.isfile(path)]

    def _for_writing(self, path: Any, keeps_contents: bool) -> Any:
        if not _is_path(path) or (real := _real(path)) in self._copies:
            return self.for_reading(path)
        if not os.path.lexists(real):
            self._own.add(real)
        if _is_within(real, self._own) or not os.path.isfile(real):
            return path
        with _open(real, "rb") as old, _open(self.for_tensors(real), "wb") as new:
            if keeps_contents:
                shutil.copyfileobj(old, new)
        return self._copies[real]

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+"):
            return _open(self.for_reading(file), mode, *args, **kwargs)
        target = self._for_writing(file, "w" not in mode)
        stream = _open(target, mode, *args, **kwargs)
        if "b" in mode and _is_path(target) and _real(target) in self._own:
            self._streams[stream] = _real(target)
        return stream

    def _os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        if dir_fd is None and flags & _WRITES:
            path = self._for_writing(path, not flags & os.O_TRUNC)
        return _os_open(path if dir_fd else self.for_reading(path), flags, mode, dir_fd=dir_fd)

    def _stat(self, path: Any, **options: Any) -> os.stat_result:
        return _stat(path if options.get("dir_fd") else self.for_reading(path), **options)

    def _remove(self, path: Any, *, dir_fd: Any = None) -> None:
        _remove(path if dir_fd else self._for_writing(path, False), dir_fd=dir_fd)

    def _replace(self, source: Any, target: Any, **folders: Any) -> None:
        old, new = _real(source), _real(target)
        if os.path.isdir(old) and not _is_within(old, self._own):
            raise PermissionError(f"{source} is not renamed while a model is planned")
        source = self._for_writing(source, True)
        is_private = old in self._copies or old in self._tainted
        target = self.for_tensors(new) if is_private else self._for_writing(target, False)
        try:
            _replace(source, target, **folders)
        except OSError as error:  # The scratch folder may be on another disk.
            if error.errno != errno.EXDEV:
                raise
            shutil.copyfile(source, target)
            _remove(source)

    def _rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if _is_within(_real(path), self._own):
            _rmtree(path, *args, **kwargs)

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and _is_path(details[0]) and not details[2] & _WRITES:
            self.note_read(details[0])
        elif event == "exec" and hasattr(details[0], "co_filename"):
            self.note_read(details[0].co_filename)  # A module with cached bytecode is not opened.
        elif event == "os.mkdir" and not os.path.lexists(details[0]):
            self._own.add(_real(details[0]))


def _cache_folders() -> list[str]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hubs = [("HF_HOME", "huggingface"), ("TORCH_HOME", "torch")]
    folders = [os.path.join(os.environ.get(v) or os.path.join(home, n), "hub") for v, n in hubs]
    return [_real(path) for path in (*folders, *map(os.environ.get, _CACHE_VARIABLES)) if path]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _is_within(path: str, places: set[str]) -> bool:
    while path not in places:
        path, name = os.path.split(path)
        if not name:
            return False
    return True
