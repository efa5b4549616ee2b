"""Why vLLM would not start, each with the flag that cures it. The paths are those of vLLM 0.36."""

from collections.abc import Iterator

from liverange.frameworks.engine import Pool, Server
from liverange.frameworks.vllm.accounting import BLOCK, accounting, before_start, cuda_graphs
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.support.notes import Note
from liverange.support.units import format_size

_UNSTABLE_IN_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


def longest(model: Architecture) -> int:
    return int(model.context * model.rope_factor)


def least_step(model: Architecture) -> int:
    """The tokens of an image or a video that cannot be split between steps."""
    items = (tower.item for tower in model.towers if tower.item)
    return max((item.tokens for item in items if item.is_indivisible), default=1)


def usual_precision(model: Architecture, capability: float | None) -> str:
    """What `--dtype auto` comes to."""
    if (capability or 8) >= 8:
        return "bf16"
    return "fp32" if model.family in _UNSTABLE_IN_FP16 else "fp16"


def refusals(server: Server) -> Iterator[Note]:
    """Those that do not depend on the size of the pool."""
    yield from _of_limits(server)
    yield from _of_formats(server)
    yield from _of_blocks(server)
    budget, share = server.budget, server.setup.utilization
    if budget and share and not accounting(server.setup.vllm_version).measures_cache:
        free = budget.size - before_start(server)
        if 0 < free < budget.size * share:  # v1/worker/utils.py
            yield Note(
                "share-not-free",
                f"vLLM stops because only {format_size(free)} is free beside the CUDA context. "
                f"Add --utilization {100 * free // budget.size / 100:g} or less.",
                "utilization",
            )


def _of_limits(server: Server) -> Iterator[Note]:
    model, setup, _, _, seq = server
    chunk, sequences = setup.chunk or 1, setup.max_seqs or 1
    if seq and seq > longest(model):  # config/model.py
        yield Note(
            "past-context",
            f"vLLM refuses a length above the model's own {longest(model):,} tokens. Lower --seq, "
            f"or if its RoPE is scaled for more, add --set max_position_embeddings={seq}.",
            "seq",
        )
    if chunk < (item := least_step(model)):  # v1/core/encoder_cache_manager.py
        yield Note(
            "step-below-item",
            f"vLLM needs room in one step for an image or a video of {item:,} tokens. "
            f"Add --chunk {item}, or --language-model-only.",
            "chunk",
        )
    if chunk < sequences:  # config/scheduler.py
        yield Note(
            "step-below-sequences",
            f"vLLM needs a token in each step for each of its {sequences:,} sequences. "
            f"Add --max-seqs {chunk}, or raise --chunk.",
            "max_seqs",
        )
    if (setup.block_size or BLOCK) % BLOCK:  # v1/attention/backends/
        text = f"vLLM's attention kernels need a --block-size that is a multiple of {BLOCK}."
        yield Note("block-size", text, "block_size")


def _of_formats(server: Server) -> Iterator[Note]:
    model, setup, capability = server.model, server.setup, server.setup.capability or 8
    weights, usual = model.frozen_format(setup.weights), usual_precision(model, capability)
    if capability < 7.5 and accounting(setup.vllm_version).is_recent:
        text = f"vLLM's wheels have no kernels for compute capability {capability:g}."
        yield Note("card-too-old", f"{text} Try --vllm-version 0.19.", "vllm_version")
    if capability < 8 and setup.precision == "bf16":  # platforms/cuda.py
        text = f"vLLM refuses bf16 below compute capability 8.0. Add --precision {usual}."
        yield Note("no-bf16", text, "precision")
    if setup.precision == "fp16" and model.family in _UNSTABLE_IN_FP16:  # config/model.py
        text = f"vLLM refuses fp16 for {model.family}, as unstable. Add --precision {usual}."
        yield Note("no-fp16", text, "precision")
    if setup.kv_dtype != setup.precision and (capability < 8 or setup.kv_dtype == "fp32"):
        yield Note(
            "cache-format",
            f"vLLM has no {setup.kv_dtype} cache for {setup.precision} on this card. "
            f"Add --kv-dtype {setup.precision}.",
            "kv_dtype",
        )
    if weights and weights.name == "mxfp4" and capability < 8:  # quantization/mxfp4.py
        text = "vLLM needs compute capability 8.0 for MXFP4. Use other --weights or another card."
        yield Note("weight-format", text, "weights")


def _of_blocks(server: Server) -> Iterator[Note]:
    """quantization/utils/fp8_utils.py. From 0.36 on it re-blocks the experts."""
    model, setup = server.model, server.setup
    weights, experts = model.frozen_format(setup.weights), model.blocks_of(Experts)
    if not (weights and weights.columns and setup.tp > 1):
        return
    splits_experts = setup.ep == 1 and not accounting(setup.vllm_version).measures_cache
    widths = [(block.width, "Lower --tp") for block in model.blocks_of(Dense)]
    widths += [(block.width, f"Add --ep {setup.tp}") for block in experts if splits_experts]
    for width, cure in widths:
        if width // setup.tp % weights.columns:
            yield Note(
                "split-block",
                f"vLLM cannot split a width of {width:,} over {setup.tp} ranks, since fp8 blocks "
                f"of {weights.columns} share a scale. {cure}.",
                "tp",
            )


def pool_refusals(server: Server, pool: Pool) -> Iterator[Note]:
    model, setup = server.model, server.setup
    if server.seq is None and pool.concurrency < 1:  # v1/core/kv_cache_utils.py
        yield Note(
            "no-whole-sequence",
            f"vLLM needs room for one sequence of the model's own {longest(model):,} tokens. "
            "Give a shorter --seq, which is its --max-model-len.",
            "seq",
        )
    is_hybrid = any(block.keeps and block.keeps.is_recurrent for block in model.blocks)
    if is_hybrid and not setup.enforce_eager and 0 < pool.blocks < (setup.max_seqs or 1):
        yield Note(  # config/compilation.py
            "too-few-blocks",
            f"vLLM needs a block of recurrent state for each of its {setup.max_seqs:,} sequences, "
            f"and the pool has {pool.blocks:,}. Add --max-seqs {pool.blocks} or less.",
            "max_seqs",
        )


def doubts(server: Server) -> Iterator[Note]:
    model, setup, budget, _, _ = server
    rules, weights = accounting(setup.vllm_version), model.frozen_format(setup.weights)
    for tower in (tower for tower in model.towers if tower.parameters and not tower.item):
        yield Note(
            "tower-not-profiled",
            f"vLLM leaves room to run the {tower.kind} tower, and how much is not known. "
            "For text alone, add --language-model-only.",
            "language_model_only",
        )
    if weights and weights.name == "nf4" and rules.measures_cache:
        text = f"vLLM {rules.version} has no bitsandbytes built in. Try --weights int4."
        yield Note("no-bitsandbytes", text, "weights")
    if setup.kv_dtype == "fp8" and setup.capability == 8.6:
        yield Note(
            "fp8-cache-on-ampere",
            "on this card only FlashInfer has an fp8 cache, and its kernels may fail to build. "
            f"Add --kv-dtype {setup.precision}.",
            "kv_dtype",
        )
    if setup.ep > setup.tp and setup.overhead is None:
        text = "the buffers that data-parallel ranks exchange tokens through are not planned."
        yield Note("all-to-all-buffers", f"{text} Bound them with --overhead.", "overhead")
    if budget and setup.utilization and not rules.is_recent and setup.overhead is None:
        left, needed = int(budget.size * (1 - setup.utilization)), cuda_graphs(server)
        if left - before_start(server) < needed:
            yield Note(
                "graphs-beside-pool",
                f"the CUDA context and graphs may not fit in the {format_size(left)} beside the "
                "pool. Lower --utilization, or add --enforce-eager.",
                "utilization",
            )
