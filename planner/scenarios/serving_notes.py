"""Where vLLM 0.19 needs more, or does less, than the plan of its kernels shows."""

from collections import Counter
from collections.abc import Iterator, Mapping

from liverange.frontends.transformer.architecture import Architecture
from liverange.scenarios.serving_setup import ServingSetup


def vllm_notes(
    model: Architecture, setup: ServingSetup, dims: Mapping[str, int | str]
) -> Iterator[str]:
    if setup.kernels != "vllm":
        return
    batch, seq = dims.get("batch"), dims.get("seq")
    if isinstance(batch, int) and setup.max_seqs and batch > setup.max_seqs:
        yield (
            f"vLLM runs only {setup.max_seqs:,} sequences at a time, and the rest wait. "
            f"To run them all, add --max-seqs {batch}."
        )
    if (padded := _padded_layers(model)) > model.layers:
        yield (
            f"vLLM pads sliding and full layers to groups of one size, {padded} layers for "
            f"{model.layers}. Its cache then holds {1 - model.layers / padded:.0%} fewer tokens "
            "than shown."
        )
    window = min(filter(None, model.windows), default=None)
    if window and isinstance(seq, int) and seq > window:
        yield (
            "during prefill vLLM's sliding layers also hold the step's tokens, up to "
            f"{setup.chunk:,} over the whole batch. Those are not counted."
        )


def _padded_layers(model: Architecture) -> int:
    """A group has as many layers as the rarer kind, or as the other if that is nearly as rare."""
    counts = Counter(map(model.window, range(model.layers))).values()
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return sum(-(-count // group) * group for count in counts)
