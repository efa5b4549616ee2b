"""Which rows a cross-check can give, and those of a model that the published forms do not know."""

from collections.abc import Iterator, Sequence

from liverange.commands.check import by_block
from liverange.commands.serve.run import ServingRun
from liverange.formulas._mirror.setups import Serving, Setup, Training
from liverange.formulas.arguments import part
from liverange.formulas.pipeline import stage_layers
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.blocks.sparse import SparseAttention
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.frontends.transformer.stacks import STACKS

_VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
_POOLED = ("kv_cache",)

Gap = tuple[tuple[str, ...], str]
"""Rows that are left out, and what the closed forms lack for them."""


def format_gaps(weights: WeightFormat | None, has_pool: bool = False) -> Iterator[Gap]:
    if weights and weights.exceptions:
        rows = ("parameters", "weights", "prefill_activations", *_POOLED * has_pool)
        yield rows, "a checkpoint's list of modules"


def serving_gaps(run: ServingRun) -> Iterator[Gap]:
    model, setup = run.model, run.setup
    weights, pooled = setup.recipe(model).weights, _POOLED * bool(setup.utilization)
    yield from format_gaps(weights, bool(pooled))
    if pooled and model.towers:
        yield ("prefill_activations", *pooled), "a pool beside a tower"
    if setup.sizes == "varying" and STACKS[setup.kernels].grows_cache:
        yield ("prefill_activations", *pooled), "the copy of a cache that grows"
    if not STACKS[setup.kernels].pages_cache:
        return
    if (cache := setup.recipe(model).cache) and cache.samples_in_place:
        yield ("prefill_activations", *pooled), "the sampler and the profiling run of newer vLLM"
    if any(block.keeps not in (None, Kept()) for block in model.blocks):
        yield ("kv_cache",), "vLLM's groups of layers"
    if model.blocks_of(LatentAttention):
        yield ("prefill_activations", *pooled), "vLLM's expansion of a latent cache"
    if weights and weights.name == "mxfp4" and model.expert_count:
        yield ("weights", *pooled), "the padding of MXFP4 experts"
    if any(block.rotary and block.rotary.stretch > 1 for block in model.blocks_of(Attention)):
        yield ("weights", *pooled), "a rotary table that is scaled"


def is_split_as_usual(run: ServingRun) -> bool:
    count, stages = len(run.model.layers), run.setup.pp
    usual = [stage_layers(count, stages, 1, stage)[0] for stage in range(stages)]
    return run.setup.ep == 1 and run.setup.stage_layers(run.model) == usual


def tower_bytes(model: Architecture, setup: Setup, stage: int) -> int:
    if stage and not STACKS[setup.kernels].towers_on_every_stage:
        return 0
    ranks = 1 if setup.kernels == "transformers" else setup.tp
    shards = setup.dp if isinstance(setup, Training) and setup.zero == 3 else 1
    values = sum(part(t.in_layers // ranks + t.besides, shards) for t in model.towers)
    return values * setup.format_of("table").bits // 8


def training_bytes(model: Architecture, setup: Training, stage: int) -> dict[str, int]:
    """Scales, adapters and ZeRO's shards are rounded tensor by tensor, which these forms do not."""
    if setup.lora or (setup.zero == 3 and setup.dp > 1):
        return {}
    chunks = stage_layers(len(model.layers), setup.pp, setup.interleave, stage)
    return {"parameters": _weight_bytes(model, setup, stage, chunks, setup.ep, setup.tp)}


def serving_bytes(run: ServingRun, setup: Serving, stage: int) -> dict[str, int]:
    model, ep, found = run.model, run.setup.ep, {}
    layers = run.setup.stage_layers(model)[stage]
    mixers = [model.layers[index].mixer for index in layers]
    if setup.weights in (None, setup.stored):
        rotaries = {mixer.rotary for mixer in mixers if isinstance(mixer, Attention)}
        table = sum(rotary.width for rotary in rotaries if rotary) * model.context
        found["weights"] = _weight_bytes(
            model, setup, stage, [layers], ep, 1 if ep > 1 else setup.tp
        )
        found["weights"] += table * setup.stored.bits // 8 * setup.is_paged
    has_index = setup.is_paged and any(isinstance(mixer, SparseAttention) for mixer in mixers)
    if setup.pool_room is None and not has_index:
        each = sum(
            by_block.sequence_bytes(mixer, setup.tp, setup.stored.bits // 8) for mixer in mixers
        )
        for mixer in mixers:
            tokens = min(setup.seq, (mixer.keeps and mixer.keeps.window) or setup.seq)
            slots = part(tokens, setup.block_size) * setup.block_size
            each += slots * by_block.token_values(mixer, setup.tp) * _VALUE_BYTES[setup.kv_dtype]
        found["kv_cache"] = setup.batch * each
    return found


def _weight_bytes(
    model: Architecture, setup: Setup, stage: int, chunks: Sequence[range], ep: int, expert_tp: int
) -> int:
    vocab = setup.own_vocab(model.vocab)
    values = sum(by_block.parameters(model, c, setup.tp, vocab, ep, expert_tp) for c in chunks)
    return values * setup.stored.bits // 8 + tower_bytes(model, setup, stage)
