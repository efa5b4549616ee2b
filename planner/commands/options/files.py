"""The two options that name files of other options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from liverange.frameworks.config_files.entries import Settings
from liverange.support.option_kinds import Kind
from liverange.support.options import Options, option

FILES = ("deepspeed_config", "accelerate_config")


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    topic = "Starting from your files"

    deepspeed_config: Settings | None = option(
        None, Kind(metavar="FILE"), "Take options from DeepSpeed's JSON. Those given here win."
    )
    accelerate_config: Settings | None = option(
        None, Kind(metavar="FILE"), "Take options from Accelerate's YAML. Those given here win."
    )
    file_notes: tuple[str, ...] = field(default=(), init=False, repr=False)

    @classmethod
    def read(cls, *args: Any, **given: Any) -> Self:
        found, notes = cls.from_files(given)
        options = super().read(*args, **given | found)
        object.__setattr__(options, "file_notes", tuple(notes))
        return options

    @classmethod
    def from_files(cls, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """What the files add to these keywords, which are in any spelling, and their notes."""
        deepspeed, accelerate = map(given.get, FILES)
        if deepspeed is None and accelerate is None:
            return {}, []
        from liverange.frameworks.config_files.options import options_from_files

        own = cls.spelt(given)
        if isinstance(dims := own.get("dims"), Mapping) and "batch" in dims:
            own = {**cls.spelt({"batch": dims["batch"]}), **own}
        return options_from_files(deepspeed, accelerate, own)
