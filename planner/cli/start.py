"""The program's entry. It imports next to nothing, so that Ctrl-C is quiet from the start."""

import os
import sys
from types import FrameType

_INTERRUPTED = 128 + 2  # As a shell reports SIGINT.
_SHOW_CURSOR = b"\r\x1b[K\x1b[?25h"


def start() -> int:
    try:
        import gc
        import signal

        gc.set_threshold(2_000_000, 5, 10)  # Graphs are many small objects, and little is garbage.
        before = signal.getsignal(signal.SIGINT)
        if before is signal.default_int_handler:  # A job in the background ignores the signal.
            signal.signal(signal.SIGINT, _interrupt)
        try:
            from liverange.cli.main import main

            return main()
        finally:
            signal.signal(signal.SIGINT, before)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _interrupt(_: int, frame: FrameType | None) -> None:
    """Within an import, the exception would be dropped with a traceback, or become another."""
    while frame is not None:
        if "importlib._bootstrap" in frame.f_code.co_filename:
            if sys.stderr and os.isatty(2):
                os.write(2, _SHOW_CURSOR)  # The line of progress hides it.
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
