"""The name by which other tools load the model that a config describes."""

import os
from typing import NamedTuple

from liverange.frontends.transformer import hub


class Checkpoint(NamedTuple):
    name: str | None
    """A folder or a hub id. A preset, a dict and a lone config have no weights."""
    revision: str | None = None


def checkpoint_of(config: object) -> Checkpoint:
    path = os.fspath(config) if isinstance(config, str | os.PathLike) else ""
    if os.path.basename(path) == "config.json" and os.path.isfile(path):
        path = os.path.dirname(path) or "."
    if os.path.isdir(path):
        return Checkpoint(f"./{path}" if path.startswith("-") else path)
    found = None if os.path.exists(path) else hub.repository(path)
    return Checkpoint(found.name, found.revision) if found else Checkpoint(None)
