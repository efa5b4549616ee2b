"""A config and its options as the plain numbers that the closed forms take."""

from dataclasses import fields
from typing import Any

from liverange.formulas.model import Design, Experts, Latent
from liverange.formulas.setups import FORMATS, Format, Serving, Training
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.scenarios.serving import ServingRun
from liverange.scenarios.training import TrainingRun

_SAME_NAMES = (
    *("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab", "gated", "tied"),
    *("token_types", "block", "qkv_bias", "output_bias", "ffn_bias", "fused_qkv", "fused_gate"),
    *("qk_norm", "sinks", "activation", "rotary_dim", "context", "windows", "softmax_fp32"),
    *("caps_scores", "caps_logits", "scales_embeddings", "rotation"),
)


def design(model: Architecture) -> Design:
    return Design(
        **{name: getattr(model, name) for name in _SAME_NAMES},
        positions=0 if model.rotary_dim else model.context,
        masked_head=not model.causal,
        norm_bias=model.norm == "layer",
        rms={"rms_fp32": "wide", "rms_offset": "offset"}.get(model.norm, "narrow"),
        experts=_experts(model),
        router=model.experts.router if model.experts else "",
        latent=_latent(model),
        table_per_window=model.rotary_tables > 1,
        embedding_dropout=bool(model.embedding_dropout),
        attention_dropout=bool(model.attention_dropout),
        residual_dropout=bool(model.residual_dropout),
    )


def _experts(model: Architecture) -> Experts | None:
    if model.experts is None:
        return None
    return Experts(
        count=model.experts.count,
        per_token=model.experts.per_token,
        ffn=model.experts.width,
        shared_ffn=model.experts.shared_width,
        bias=model.experts.bias,
        dense_layers=frozenset(range(model.layers)) - model.experts.layers,
    )


def _latent(model: Architecture) -> Latent | None:
    if model.latent is None:
        return None
    return Latent(
        kv_rank=model.latent.kv_rank,
        rotary_dim=model.rotary_dim,
        value_dim=model.latent.value_dim,
        query_rank=model.latent.query_rank or 0,
    )


def training(run: TrainingRun, batch: int, seq: int) -> Training:
    weights = _format(run.model, run.setup.weights) if run.setup.lora else None
    return Training(**_options(Training, run.setup), weights=weights, batch=batch, seq=seq)


def serving(run: ServingRun, batch: int, seq: int) -> Serving:
    options, weights = _options(Serving, run.setup), _format(run.model, run.setup.weights)
    room = run.allowance.size if run.setup.utilization and run.allowance else None
    return Serving(**options, weights=weights, batch=batch, seq=seq, pool_room=room)


def _options(kind: type[Training | Serving], setup: object) -> dict[str, Any]:
    names = (field.name for field in fields(kind) if field.name != "weights")
    return {name: getattr(setup, name) for name in names if hasattr(setup, name)}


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
