"""Keeps credentials out of a report, which quotes a script's arguments and lines."""

import re
from collections.abc import Sequence

_HIDDEN = "***"
_NAME = r"(?<![a-z])(?:(?<!eos_)(?<!pad_)(?<!bos_)token|api[-_]?key|secret|password)"
_FLAG = re.compile(rf"-.*{_NAME}", re.IGNORECASE)
_ASSIGNED = re.compile(rf"({_NAME}\s*=\s*)(\"[^\"]*\"?|'[^']*'?|[\w-]+$)", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def redacted(text: str) -> str:
    return _HUB_TOKEN.sub(_HIDDEN, _ASSIGNED.sub(rf"\1{_HIDDEN}", text))


def redacted_arguments(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words)
    return [_HIDDEN if _FLAG.fullmatch(before) else redacted(word) for before, word in pairs]
