"""The option `--sizes`, which `analyze`, `serve` and `train` share."""

from dataclasses import dataclass

from liverange.support.option_kinds import Choice
from liverange.support.options import Options, option


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    topic = "The model and its sizes"

    sizes: str | None = option(
        None,
        Choice(("varying", "fixed")),
        "varying: requests or batches differ in size, up to the dimensions given, and are padded. "
        "fixed: each has just those dimensions. Default: by the runtime or framework.",
    )
