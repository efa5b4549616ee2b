"""The child process that runs `FILE.py:FUNCTION`. `process.py` starts it and talks to it.

The first message names the function, and each later one a method of a `Tracer`. A reply is
`(kind, value, files read since the last reply)`.
"""

import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, BinaryIO

from liverange.frontends.torch.private_files import PrivateFiles
from liverange.frontends.torch.process import READY
from liverange.support.errors import LiverangeError, UsageError
from liverange.support.progress import listening


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    requests, replies = _take_pipes()
    replies.write(READY)
    replies.flush()
    path, function, scratch = pickle.load(requests)
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(requests, messages, scratch), daemon=True).start()

    from liverange.frontends.torch import checkpoints, subjects

    files = PrivateFiles(scratch)

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value, [] if kind == "progress" else files.newly_read()), replies)
        replies.flush()

    def answer(work: Callable[[], object]) -> None:
        outcome = _outcome(work)
        files.remove_tainted()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        send(*outcome)

    sys.argv = [str(path)]
    subject = cache(partial(subjects.function_in, path, function))
    tracer = cache(lambda request: subject().tracer(request))
    with files.installed(), checkpoints.redirected(files), listening(partial(send, "progress")):
        answer(lambda: subject().sizes)
        for request, method, arguments in iter(messages.get, None):
            answer(lambda: getattr(tracer(request), method)(*arguments))  # noqa: B023


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """The user's code, and any program that it starts, reads nothing and prints to stderr."""
    nothing = os.open(os.devnull, os.O_RDWR)
    if sys.stderr is None:
        os.dup2(nothing, 2)
        sys.stderr = sys.stdout
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    return pipes


def _receive(requests: BinaryIO, messages: SimpleQueue[Any], scratch: str) -> None:
    """If the parent dies, this process ends too, even while the user's code is in a loop."""
    try:
        while True:
            messages.put(pickle.load(requests))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _outcome(work: Callable[[], object]) -> tuple[str, object]:
    try:
        return "value", work()
    except UsageError as error:  # To unpickle a subclass, the parent might have to import torch.
        return "error", UsageError(str(error), error.option, error.code)
    except LiverangeError as error:
        return "error", error
    except Exception:
        return "error", RuntimeError(f"the tracing process failed:\n{traceback.format_exc()}")
