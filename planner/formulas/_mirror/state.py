"""Weights, gradients and optimizer state: from an even share of the model to what a rank has."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from liverange.formulas import textbook
from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.setups import Serving, Setup, Training
from liverange.formulas._mirror.terms import Estimate, Terms
from liverange.formulas.arguments import part
from liverange.formulas.counts import expert_parameters, lora_parameters, parameters
from liverange.formulas.model import experts_of
from liverange.formulas.pipeline import stage_layers
from liverange.formulas.tensors import Weight, layer_weights, outer_weights

UNEVEN_STAGES = "this stage's layers, embedding and head against an even share"
_WIDE = "embeddings, head, norms and the like, in a format of their own"
_SCALES = "quantisation scales"
# bitsandbytes: an fp32 scale for each 256 values, and fp32 moments for tensors under 4,096.
_EIGHT_BIT_BLOCK, _EIGHT_BIT_LEAST = 256, 4096

Extra = Callable[[Weight, int], Iterable[tuple[str, int | Fraction]]]
"""The terms for the way in which so many values of a weight are stored."""


@dataclass(frozen=True)
class _Stage:
    model: Design
    setup: Setup
    index: int
    interleave: int = 1
    ep: int = 1
    lora: int = 0
    targets: Collection[str] = ()

    def weights(self, whole_model: bool = False) -> Counter[Weight]:
        model, setup = self.model, self.setup
        pp, index = (1, 0) if whole_model else (setup.pp, self.index)
        chunks = stage_layers(model.layers, pp, self.interleave, index)
        vocab = setup.own_vocab(model.vocab)
        found = Counter(outer_weights(model, vocab, index == 0, index == pp - 1))
        kinds = {bool(experts_of(model, i)): i for chunk in chunks for i in chunk}
        for has_experts, layer in kinds.items():
            alike = sum(bool(experts_of(model, i)) == has_experts for c in chunks for i in c)
            for weight in layer_weights(model, layer, setup.tp, self.lora, self.targets):
                found[weight] += alike
        return found

    def terms(self, rate: Callable[[Weight], Fraction], ranks: int, extra: Extra) -> Terms:
        """`rate` is the formula's bytes for a value, and `ranks` shard the weight under ZeRO."""
        terms, tp = Terms(), self.setup.tp

        def even(weight: Weight) -> Fraction:
            spread = max(ranks, self.ep) if weight.in_experts else ranks
            return rate(weight) * weight.count / (tp * spread)

        if self.setup.pp > 1:
            whole = sum(even(w) * n for w, n in self.weights(whole_model=True).items())
            own = sum(even(w) * n for w, n in self.weights().items() if not w.is_tied_copy)
            terms.add(UNEVEN_STAGES, own - Fraction(whole, self.setup.pp))
        for weight, times in self.weights().items():
            spread = self.ep if weight.in_experts else 1
            count, shards = weight.own // spread, max(ranks // spread, 1)
            shard = part(count, shards)
            sizes = [
                ("a second copy of the tied embedding", even(weight) * weight.is_tied_copy),
                (weight.why_more, rate(weight) * count / shards - even(weight)),
                ("ZeRO's shards rounded up", rate(weight) * (shard - Fraction(count, shards))),
                *extra(weight, shard),
            ]
            for what, size in sizes:
                terms.add(what, size * times)
        return terms

    def weight_terms(self, ranks: int) -> Terms:
        setup = self.setup

        def rate(weight: Weight) -> Fraction:
            asked = None if weight.is_adapter else setup.weights
            return Fraction((asked or setup.stored).bits, 8)

        def extra(weight: Weight, count: int) -> Iterator[tuple[str, Fraction]]:
            own = setup.format_of(weight.kind)
            values = Fraction(count * own.bits, 8)
            yield _WIDE, values - count * rate(weight)
            yield _SCALES, own.size(count, weight.row) - values

        return self.terms(rate, ranks, extra)


def training_state(model: Design, setup: Training, index: int) -> dict[str, Estimate]:
    stage = _Stage(model, setup, index, setup.interleave, setup.ep, setup.lora, setup.lora_targets)
    formula = textbook.model_state(
        parameters(model),
        precision=setup.precision,
        optimizer=setup.optimizer,
        fp32_gradients=setup.fp32_gradients,
        tp=setup.tp,
        pp=setup.pp,
        dp=setup.dp,
        zero=setup.zero,
        ep=setup.ep,
        in_experts=expert_parameters(model),
        adapters=lora_parameters(model, setup.lora, setup.lora_targets),
        frozen_bits=setup.weights.bits if setup.weights else None,
    )
    gradient = 4 if setup.fp32_gradients else setup.stored.bits // 8
    state = textbook.optimizer_bytes(setup.precision, setup.optimizer)
    is_eight_bit = setup.optimizer == "adamw8bit"
    optimizer, gradients, weights = (setup.dp if setup.zero >= n else 1 for n in (1, 2, 3))
    return {
        "parameters": Estimate(formula.parameters, stage.weight_terms(weights)),
        "gradients": Estimate(formula.gradients, _trained(stage, gradient, gradients)),
        "optimizer": Estimate(formula.optimizer, _trained(stage, state, optimizer, is_eight_bit)),
        "optimizer_step": _step(stage, setup, gradient, optimizer),
    }


def _step(stage: _Stage, setup: Training, gradient: int, ranks: int) -> Estimate:
    """The rule of thumb gives the optimizer step no memory, which holds only if it is fused."""
    moment, terms = 4 if setup.precision == "mixed" else setup.stored.bits // 8, Terms()
    trained = [(w, n) for w, n in stage.weights().items() if w.is_adapter or not stage.lora]
    spreads = ((w, n, stage.ep if w.in_experts else 1) for w, n in trained if w.is_used)
    shards = [(part(w.own // spread, max(ranks // spread, 1)), n) for w, n, spread in spreads]
    is_loop = setup.optimizer_impl == "loop"
    values = max((s for s, _ in shards), default=0) if is_loop else sum(s * n for s, n in shards)
    if setup.optimizer_impl != "fused":
        whose = "the largest parameter's" if is_loop else "all"
        terms.add(f"{whose} gradients in the state's dtype", values * moment * (moment != gradient))
        roots = (1 + is_loop) * (setup.optimizer != "sgd")
        terms.add(f"{whose} roots of Adam's variance", values * moment * roots)
    return Estimate(0, terms)


def _trained(stage: _Stage, size: int, ranks: int, is_eight_bit: bool = False) -> Terms:
    def rate(weight: Weight) -> Fraction:
        return Fraction(size if weight.is_adapter or not stage.lora else 0)

    def extra(weight: Weight, count: int) -> Iterator[tuple[str, int | Fraction]]:
        if not weight.is_used:
            yield "a bias that the model never reads", -count * rate(weight)
        elif is_eight_bit and rate(weight) and count < _EIGHT_BIT_LEAST:
            yield "fp32 moments for small tensors", 2 * (4 - 1) * count
        elif is_eight_bit and rate(weight):
            yield "scales of the 8-bit moments", 2 * 4 * part(count, _EIGHT_BIT_BLOCK)

    return stage.terms(rate, ranks, extra)


def serving_state(model: Design, setup: Serving, index: int) -> Estimate:
    loaded = replace(model, fused_gate=model.fused_gate or setup.is_paged)
    terms = _Stage(loaded, setup, index).weight_terms(1)
    if setup.is_paged:
        (layers,) = stage_layers(model.layers, setup.pp, 1, index)
        values = model.tables(set(map(model.window, layers))) * model.context * model.rotary_dim
        terms.add("vLLM's rotary table of every position", values * setup.stored.bits // 8)
    bits = (setup.weights or setup.stored).bits
    formula = textbook.serving_weights(parameters(model), bits=bits, tp=setup.tp, pp=setup.pp)
    return Estimate(formula, terms)
