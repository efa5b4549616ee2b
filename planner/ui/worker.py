"""One thread that plans, since the planner's caches are not made for two at once.

A page numbers its requests. A newer one ends the one before it, at the next step of progress.
"""

import gc
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from liverange.report.document import Json
from liverange.report.words import printable
from liverange.support.progress import listening
from liverange.ui.settings import Mistakes

_PROGRESS_SECONDS = 0.1
_IDLE_SECONDS = 2
_MOST_PAGES = 100


class _Dropped(BaseException):
    """No `except Exception` on the way may take it for a failure."""


@dataclass
class Asker:
    """One request, as the work sees it. Each method ends the work if no one waits for it."""

    serial: int
    messages: SimpleQueue[Json | None] = field(default_factory=SimpleQueue)
    dropped: threading.Event = field(default_factory=threading.Event)
    _told_at: float = 0

    def wait(self, seconds: float = 0) -> None:
        if self.dropped.wait(seconds):
            raise _Dropped

    def send(self, **message: object) -> None:
        self.wait()
        self.messages.put(message)

    def tell(self, progress: str) -> None:
        self.wait()
        if progress and time.monotonic() - self._told_at > _PROGRESS_SECONDS:
            self._told_at = time.monotonic()
            self.send(progress=printable(progress))


Work = Callable[[Asker], None]


def _do(work: Work, asker: Asker) -> None:
    try:
        asker.wait()
        with listening(asker.tell):
            work(asker)
        asker.send(done=True)
    except _Dropped:
        pass
    except Mistakes as found:
        asker.messages.put({"errors": {f: printable(m) for f, m in found.by_field.items()}})
    except Exception as error:  # A fault of ours must not end the server.
        traceback.print_exc()
        failed = f"liverange failed on this ({type(error).__name__}). Its terminal has more."
        asker.messages.put({"errors": {"": failed}})
    finally:
        asker.messages.put(None)


class Worker:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Work, Asker] | None] = SimpleQueue()
        self._latest: dict[str, Asker] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="planner", daemon=True).start()

    def stream(self, page: str, serial: int, work: Work) -> Iterator[Json]:
        """The work's messages. They end without `done` if a newer request has taken its place."""
        asker = Asker(serial)
        with self._lock:  # Requests can overtake each other.
            older, newer = sorted([self._latest.pop(page, asker), asker], key=lambda a: a.serial)
            if older is not newer:
                older.dropped.set()
            self._latest = dict([*self._latest.items(), (page, newer)][-_MOST_PAGES:])
        self._jobs.put((work, asker))
        try:
            yield from iter(asker.messages.get, None)
        finally:
            asker.dropped.set()  # The page may have gone.

    def close(self) -> None:
        for asker in self._latest.values():
            asker.dropped.set()
        self._jobs.put(None)

    def _run(self) -> None:
        while job := self._next():
            _do(*job)

    def _next(self) -> tuple[Work, Asker] | None:
        try:
            return self._jobs.get(timeout=_IDLE_SECONDS)
        except Empty:
            gc.collect()  # Old graphs are cycles, and now no one waits.
            return self._jobs.get()
