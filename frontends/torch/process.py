"""`FILE.py:FUNCTION`, traced in a process of its own. Nothing here imports torch.

A user's file imports its siblings, changes folder, sets torch's defaults and prints. In a child
process none of that reaches the planner or the next model. The child (`worker.py`) holds the
module and its tracers, and sends back recordings, which are plain data.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from liverange.frontends.torch.recording import Recording
from liverange.frontends.torch.request import Outline, Request, Sizes
from liverange.support.errors import FileError
from liverange.support.progress import report_progress
from liverange.support.protection import InputFiles, note_input, note_inputs

READY = b"liverange worker\n"
MAX_RUNNING = 2
"""Each holds a copy of torch. A plan that outlives its process starts another if it needs one."""

_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from liverange.frontends.torch.worker import main; main()"
)
_lock = threading.RLock()
_running: list[Any] = []
"""The `weakref.finalize` that ends each process, the oldest first."""


class FileFunction:
    """A `Subject` whose code runs in a child process."""

    notes, is_config, context = (), False, None

    def __init__(self, path: Path, function: str) -> None:
        if not path.is_file():
            raise FileError(f"there is no file {path}. Check the part before the colon.", "model")
        note_input(path)
        self.path, self.name = path, f"{path.name}:{function}"
        self._function, self._folder, self._environment = function, os.getcwd(), dict(os.environ)
        self._read: dict[str, int | None] = {}
        """The files that the code has read, with the times at which they were last changed."""
        with _lock:
            self.sizes = self.defaults = self._start()

    def tracer(self, request: Request) -> "RemoteTracer":
        return RemoteTracer(self, request)

    def call(self, request: Request, method: str, *arguments: Any) -> Any:
        """Call a method of the child's `Tracer` for this request."""
        with _lock:
            if not self._stop.alive:
                self._expect_unchanged()
                self._start()
            return self._exchange((request, method, arguments))

    def _start(self) -> Sizes:
        _running[:] = [stop for stop in _running if stop.alive]
        while len(_running) >= MAX_RUNNING:
            _running.pop(0)()
        scratch = tempfile.mkdtemp(prefix="liverange-trace-")
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
            env=self._environment,
        )
        self._stop = weakref.finalize(self, _end, self._process, scratch)
        _running.append(self._stop)
        report_progress(f"Importing torch and {self.path.name}")
        for line in self._process.stdout or ():  # A site's start-up code may print first.
            if line.endswith(READY):
                break
        try:
            sizes: Sizes = self._exchange((self.path, self._function, scratch))
        except BaseException:
            self._stop()
            raise
        return sizes

    def _exchange(self, message: object) -> Any:
        try:
            kind, value, files = self._reply_to(message)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._stop()
            raise FileError(
                f"{self.name} ended its process (status {self._process.returncode}). It may have "
                "crashed or run out of memory. Check that Python can run it."
            ) from None
        except BaseException:  # After Ctrl-C, the next reply would belong to this message.
            self._stop()
            raise
        self._read |= {file: _changed_at(file) for file in files}
        note_inputs(InputFiles(set(files)))
        if kind == "error":
            raise value
        return value

    def _reply_to(self, message: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies, "both are pipes"
        pickle.dump(message, requests)
        requests.flush()
        while (reply := pickle.load(replies))[0] == "progress":
            report_progress(reply[1])
        return reply

    def _expect_unchanged(self) -> None:
        for file, time in self._read.items():
            if _changed_at(file) != time:
                raise FileError(f"{file} has changed since it was loaded. Plan the model again.")


class RemoteTracer:
    def __init__(self, subject: FileFunction, request: Request) -> None:
        self._subject, self._request = subject, request
        self._recordings: dict[tuple[object, ...], Recording] = {}

    def outline(self) -> Outline:
        outline: Outline = self._subject.call(self._request, "outline")
        return outline

    def modules(self, patterns: Sequence[str], flag: str) -> list[str]:
        return list(self._subject.call(self._request, "modules", patterns, flag))

    def recording(self, sizes: Sizes, whole: bool = False) -> Recording:
        key = (whole, *sorted(sizes.items()))
        if key not in self._recordings:
            self._recordings[key] = self._subject.call(self._request, "recording", sizes, whole)
        return self._recordings[key]

    def like(self, other: Recording, sizes: Sizes) -> Recording | None:
        found: Recording | None = self._subject.call(self._request, "like", other, sizes)
        return found


def _changed_at(file: str) -> int | None:
    with suppress(OSError):
        return os.stat(file).st_mtime_ns
    return None


def _end(process: subprocess.Popen[bytes], scratch: str) -> None:
    """It is killed, since the user's exit handlers could save a model that has no values."""
    try:
        with suppress(OSError), process:
            process.kill()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
