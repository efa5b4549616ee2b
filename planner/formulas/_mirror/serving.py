"""Serving, stage by stage: weights, the KV cache and the prefill step."""

from fractions import Fraction

from liverange.formulas import textbook
from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.moments import Prefill
from liverange.formulas._mirror.prefill import prefill_peak
from liverange.formulas._mirror.prefill_attention import cache_value_bytes
from liverange.formulas._mirror.setups import Serving
from liverange.formulas._mirror.state import serving_state
from liverange.formulas._mirror.terms import Estimate, Terms
from liverange.formulas.arguments import part
from liverange.formulas.pipeline import stage_layers
from liverange.formulas.tensors import REPEATED_HEADS


def serving_stages(model: Design, setup: Serving) -> list[dict[str, Estimate]]:
    layers = [stage_layers(model.layers, setup.pp, 1, stage)[0] for stage in range(setup.pp)]
    weights = [serving_state(model, setup, stage) for stage in range(setup.pp)]
    peaks = [prefill_peak(Prefill(model, setup), own) for own in layers]
    pool = None
    if setup.pool_room is not None:  # Every stage has as many pages as the tightest has room for.
        rooms = (setup.pool_room - w.total - peak.total for w, peak in zip(weights, peaks))
        token = _token_bytes(model, setup)
        tokens = min(room // (token * len(own)) for room, own in zip(rooms, layers))
        pool = max(tokens, 0) // setup.block_size * setup.block_size
    return [
        {"weights": w, "kv_cache": _cache(model, setup, own, pool), "prefill_activations": peak}
        for w, own, peak in zip(weights, layers, peaks)
    ]


def _token_bytes(model: Design, setup: Serving) -> int:
    """What one layer caches of a token on one rank."""
    values = 2 * part(model.kv_heads, setup.tp) * model.head_dim
    if model.latent:
        values = model.latent.kv_rank + model.latent.rotary_dim
    return values * cache_value_bytes(setup.kv_dtype)


def _cache(model: Design, setup: Serving, layers: range, pool: int | None) -> Estimate:
    terms, tokens, size = Terms(), setup.batch * setup.seq, cache_value_bytes(setup.kv_dtype)
    if not model.causal:
        return Estimate(0, terms)
    formula = textbook.kv_cache(
        tokens=tokens,
        layers=model.layers,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        value_bytes=size,
        tp=setup.tp,
        pp=setup.pp,
    )
    even = Fraction(2 * model.kv_heads * model.head_dim * size, setup.tp)
    spare = len(layers) - Fraction(model.layers, setup.pp)
    terms.add("layers that do not divide evenly over the stages", spare * even * tokens)
    token = _token_bytes(model, setup)
    what = "one latent vector for all heads" if model.latent else REPEATED_HEADS
    terms.add(what, (token - even) * tokens * len(layers))
    if pool is not None:
        terms.add(
            "a pool of what is left, against the batch", (pool - tokens) * token * len(layers)
        )
        return Estimate(formula, terms)
    for layer in layers:
        kept = min(setup.seq, model.window(layer) or setup.seq)
        terms.add("tokens past a sliding window", (kept - setup.seq) * setup.batch * token)
        terms.add("the rest of the last page", -kept % setup.block_size * setup.batch * token)
    return Estimate(formula, terms)
