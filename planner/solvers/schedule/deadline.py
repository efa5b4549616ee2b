"""The moment at which a search gives up."""

from time import monotonic


class OutOfTime(Exception):
    """Unwinds a search to where its best result is kept."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = monotonic() + seconds

    def check(self) -> None:
        if monotonic() >= self._end:
            raise OutOfTime
