"""Errors that name a key of a phase file by its path, such as `phases[2].run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from liverange.support.errors import LiverangeError

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class KeyPaths:
    source: str

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Errors raised inside say that they are about this key."""
        try:
            yield
        except LiverangeError as error:
            raise self.error_at(error, *keys) from None

    def error_at(self, error: LiverangeError, *keys: str | int) -> LiverangeError:
        path = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key:.60}" for key in keys)
        where = f"{self.source}, {path[1:]}" if path else self.source
        error.args = (f"{where}: {error}",)
        return error
