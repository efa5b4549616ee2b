"""What `train` and `serve` share when their model is traced."""

from collections.abc import Mapping
from typing import Any

from liverange.frontends.torch.request import Subject
from liverange.results.plan_parts import Context
from liverange.support.errors import UsageError
from liverange.support.options import flag


def refuse(asked: Mapping[str, Any], remedies: Mapping[str, str], subject: Subject) -> None:
    """`asked` has the options that were given, and `remedies` those that cannot apply."""
    for name in (name for name in remedies if name in asked):
        value = "" if asked[name] is True else f" {asked[name]}"
        raise UsageError(
            f"{flag(name)}{value if not isinstance(asked[name], tuple) else ''} cannot apply to "
            f"{subject.name}, whose own code is traced. {remedies[name]}"
        )


def attention_of(asked: Mapping[str, Any], subject: Subject) -> str | None:
    """transformers' name for it. Its sdpa takes the flash kernel wherever that can run."""
    if not subject.is_config:
        refuse(asked, {"attention": "The module's code chooses its attention."}, subject)
    return {"flash": "sdpa"}.get(asked.get("attention", ""), asked.get("attention"))


def context_of(subject: Subject) -> Context | None:
    """Where a table of positions ends, the trace itself fails."""
    return Context(subject.context, is_learned=False) if subject.context else None
