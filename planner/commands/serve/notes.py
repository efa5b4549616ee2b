"""A serving setup in words, and where vLLM needs more, or does less, than the plan shows."""

from collections.abc import Iterator, Mapping

from liverange.commands.serve import vllm
from liverange.commands.serve.setup import ServingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.paging import layers_by_kind, padded_counts
from liverange.jobs.devices import Budget
from liverange.jobs.runtime import CUDA_CONTEXT
from liverange.support.units import format_size


def described(setup: ServingSetup, model: Architecture) -> str:
    weights = setup.recipe(model).weights
    listed = ", and listed modules as listed" if weights and weights.exceptions else ""
    scales = (
        f" ({weights.scales}; embeddings and head not quantised{listed})"
        if weights and weights.scales
        else ""
    )
    parts = [
        f"{setup.precision} precision",
        f"{weights.name if weights else setup.precision} weights{scales}",
        f"{setup.kernels} kernels",
        *([f"the accounting of vLLM {setup.vllm_version}"] if setup.vllm_version else []),
        f"{setup.attention} attention",
        f"prefill {setup.chunk:,} tokens a step" if setup.chunk else "whole prompts at once",
        "logits for all tokens" if setup.logits == "all" else "logits for the last token",
        f"tp {setup.tp}, pp {setup.pp}" if setup.ranks * setup.pp > 1 else "one device",
    ]
    if setup.ep > 1:
        replicas = f" ({setup.ep // setup.tp} data-parallel ranks, each with this batch)"
        parts.append(f"ep {setup.ep}{replicas * (setup.ep > setup.tp)}")
    if setup.max_seqs:
        parts.append(f"up to {setup.max_seqs:,} sequences a step")
    if model.causal:
        pages = f" in pages of {setup.block_size} tokens" if setup.block_size != 1 else ""
        parts.append(
            f"{'latent ' if model.blocks_of(LatentAttention) else ''}{setup.kv_dtype} cache{pages}"
        )
    policies = (_policy(kept, len(layers)) for kept, layers in layers_by_kind(model).items())
    return f"{', '.join(parts)}.{''.join(policies)}"


def _policy(kept: Kept, layers: int) -> str:
    if kept.is_recurrent:
        return f" {layers} layers keep a state for each sequence, whatever its length."
    span = "chunk" if kept.is_chunked else "window"
    return (
        f" {layers} layers cache only their {span} of {kept.window:,} tokens."
        if kept.window
        else ""
    )


def vllm_notes(
    model: Architecture, setup: ServingSetup, dims: Mapping[str, int | str], budget: Budget | None
) -> Iterator[str]:
    if setup.kernels != "vllm":
        return
    batch = dims.get("batch")
    if isinstance(batch, int) and setup.max_seqs and batch > setup.max_seqs:
        yield (
            f"vLLM runs only {setup.max_seqs:,} sequences at a time, and the rest wait. "
            f"To run them all, add --max-seqs {batch}."
        )
    counts = (
        padded_counts(kinds, range(len(model.layers))) if (kinds := layers_by_kind(model)) else {}
    )
    if (padded := sum(counts.values())) > (count := sum(map(len, kinds.values()))):
        yield f"vLLM pads its groups of layers to one size, so {count} take the room of {padded}."
    if budget and budget.device and (share := setup.utilization):
        graphs = 0 if setup.accounting.is_current else vllm.cuda_graphs(model, setup.pp)
        left, needed = int(budget.size * (1 - share)), CUDA_CONTEXT + graphs
        if left < needed:
            yield (
                f"--utilization {share:g} leaves {format_size(left)} for the CUDA context"
                f"{' and graphs' * bool(graphs)}, which can take {format_size(needed)}. "
                "vLLM may then fail to start."
            )
