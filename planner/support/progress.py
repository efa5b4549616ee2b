"""A channel through which long work says how far it is. Silent unless someone listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress", default=None)


def report_progress(text: str) -> None:
    if listener := _listener.get():
        listener(text)


def checkpoint() -> None:
    """Nothing new to say, but a listener that no longer waits may end the work here."""
    report_progress("")


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def reported_as(text: str) -> Iterator[None]:
    """A step of longer work. What its own parts say would only hide how far the whole is."""
    report_progress(text)
    outer = _listener.get()
    with listening(lambda _: outer("") if outer else None):
        yield
