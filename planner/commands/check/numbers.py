"""A config and its options as the plain numbers that the closed forms take."""

from dataclasses import fields
from typing import Any

from liverange.commands.serve.run import ServingRun
from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.setups import FORMATS, Format, Serving, Training
from liverange.formulas.model import Experts, Latent
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Block, Layer
from liverange.frontends.transformer.blocks.experts import Experts as ExpertBlock
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.frontends.transformer.stacks.base import Rotary


def has_design(model: Architecture) -> bool:
    """Terms for activations exist for the first blocks, in layers that differ only in windows and
    in having experts."""
    layers_known = all(
        type(x) is Layer and x.feed_forward and x.norms != "after" for x in model.layers
    )
    mixers = model.blocks_of(Attention)
    return (
        layers_known
        and all(map(_has_terms, model.blocks))
        and len({not m.rotary for m in mixers}) == 1
    )


def _has_terms(block: Block) -> bool:
    if type(block) is ExpertBlock:
        return (
            block.router not in ("softmax_wide", "sigmoid_narrow") and block.activation != "relu2"
        )
    if type(block) is Dense:
        return block.activation != "relu2"
    return type(block) in (Attention, LatentAttention)


def design(model: Architecture) -> Design:
    """For a model that `has_design`."""
    mixers, first = model.blocks_of(Attention), model.layers[0]
    mixer, routed = mixers[0], next(iter(model.blocks_of(ExpertBlock)), None)
    dense = next(iter(model.blocks_of(Dense)), None) or Dense(
        1, routed.activation if routed else ""
    )
    rotary = mixer.rotary or Rotary(0)
    return Design(
        **_fields(model, "hidden vocab tied token_types context caps_logits scales_embeddings"),
        **_fields(mixer, "heads kv_heads head_dim qkv_bias output_bias fused_qkv qk_norm sinks"),
        **_fields(mixer, "softmax_fp32 caps_scores"),
        **_fields(dense, "gated fused_gate activation"),
        layers=len(model.layers),
        ffn=dense.width,
        ffn_bias=dense.bias,
        block=first.norms,
        windows=tuple(model.windows),
        rotary_dim=rotary.width,
        rotation=rotary.layout,
        positions=model.context if model.learns_positions else 0,
        masked_head=not model.causal,
        norm_bias=model.norm == "layer",
        rms={"rms_fp32": "wide", "rms_offset": "offset"}.get(model.norm, "narrow"),
        experts=_experts(model, routed) if routed else None,
        router=routed.router if routed else "",
        latent=_latent(mixer) if isinstance(mixer, LatentAttention) else None,
        table_per_window=len({block.rotary for block in mixers}) > 1,
        embedding_dropout=bool(model.embedding_dropout),
        attention_dropout=bool(mixer.dropout),
        residual_dropout=bool(first.dropout),
    )


def _fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}


def _experts(model: Architecture, block: ExpertBlock) -> Experts:
    dense = (i for i, layer in enumerate(model.layers) if layer.feed_forward != block)
    shared = block.shared.width if block.shared else 0
    return Experts(
        **_fields(block, "count per_token bias"),
        ffn=block.width,
        shared_ffn=shared,
        dense_layers=frozenset(dense),
    )


def _latent(block: LatentAttention) -> Latent:
    rotary = block.head_dim - block.plain_dim
    return Latent(
        **_fields(block, "kv_rank value_dim"), rotary_dim=rotary, query_rank=block.query_rank or 0
    )


def training(model: Architecture, setup: TrainingSetup, batch: int, seq: int) -> Training:
    """Context-parallel ranks count as data-parallel ones with shorter sequences."""
    weights = _format(model, setup.weights) if setup.lora else None
    options: dict[str, Any] = _options(Training, setup) | {"dp": setup.replicas}
    return Training(**options, weights=weights, batch=batch, seq=-(-seq // setup.cp))


def serving(run: ServingRun, batch: int, seq: int) -> Serving:
    options, weights = _options(Serving, run.setup), _format(run.model, run.setup.weights)
    room = run.tensor_budget.size if run.setup.utilization and run.tensor_budget else None
    return Serving(**options, weights=weights, batch=batch, seq=seq, pool_room=room)


def _options(kind: type[Training | Serving], setup: object) -> dict[str, Any]:
    names = (field.name for field in fields(kind) if field.name != "weights")
    options = {name: getattr(setup, name) for name in names if hasattr(setup, name)}
    return options | {"attention": "eager" if options["attention"] == "eager" else "flash"}


def _format(model: Architecture, name: str | None) -> Format | None:
    """A named format is the formulas' own. A checkpoint's is what its config was read to say."""
    if name is not None:
        return FORMATS[name]
    stored = model.stored_as
    if not isinstance(stored, WeightFormat):
        return None
    scale_bits = stored.row_scale_bits or stored.dtype.scale_bits
    bits, group = stored.dtype.bits, stored.dtype.block
    return Format(stored.name, bits, scale_bits, group, stored.experts_only)
