"""The options of a transformer's run that training and serving share."""

from dataclasses import dataclass

from liverange.support.option_kinds import Choice, Count, Number
from liverange.support.options import Options, option


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(Options):
    topic = "Framework and precision"

    attention: str = option(
        "flash",
        Choice(("eager", "flash", "sdpa")),
        "The attention implementation. sdpa builds a mask for a sliding window.",
    )
    capability: float | None = option(
        None,
        Number("a compute capability such as 7.5", lambda x: 3 <= x < 100),
        "The card's CUDA compute capability, which decides its kernels. Default: the device's, "
        "or with --budget 8.0 or later.",
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(AttentionOptions):
    topic = "Parallelism"

    tp: int = option(1, Count(), "Tensor-parallel size.")
    pp: int = option(1, Count(), "Pipeline-parallel size: the number of stages.")
