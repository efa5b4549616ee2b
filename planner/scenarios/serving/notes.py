"""A serving setup in words, and where vLLM needs more, or does less, than the plan shows."""

from collections import Counter
from collections.abc import Iterator, Mapping

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.scenarios.serving.setup import ServingSetup


def described(setup: ServingSetup, model: Architecture) -> str:
    weights = setup.recipe(model).weights
    scales = (
        f" ({weights.scales}; embeddings and head not quantised)"
        if weights and weights.scales
        else ""
    )
    parts = [
        f"{setup.precision} precision",
        f"{weights.name if weights else setup.precision} weights{scales}",
        f"{setup.kernels} kernels",
        f"{setup.attention} attention",
        f"prefill {setup.chunk:,} tokens a step" if setup.chunk else "whole prompts at once",
        "logits for all tokens" if setup.logits == "all" else "logits for the last token",
        f"tp {setup.tp}, pp {setup.pp}" if setup.tp * setup.pp > 1 else "one device",
    ]
    if setup.max_seqs:
        parts.append(f"up to {setup.max_seqs:,} sequences a step")
    if model.causal:
        pages = f" in pages of {setup.block_size} tokens" if setup.block_size != 1 else ""
        parts.append(
            f"{'latent ' if model.blocks_of(LatentAttention) else ''}{setup.kv_dtype} cache{pages}"
        )
    windows = [window for window in model.windows if window]
    policy = ""
    if windows:
        policy = f" {len(windows)} layers cache only their window of {windows[0]:,} tokens."
    return f"{', '.join(parts)}.{policy}"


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
    if (padded := _padded_layers(model)) > (count := len(model.layers)):
        yield (
            f"vLLM pads sliding and full layers to groups of one size, {padded} layers for "
            f"{count}. Its cache then holds {1 - count / padded:.0%} fewer tokens "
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
    counts = Counter(model.windows).values()
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return sum(-(-count // group) * group for count in counts)
