"""`check --trace`: a built-in family's graph beside a trace of transformers' own code."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from liverange.commands.serve import serve as serving
from liverange.commands.train import train as training
from liverange.frontends.loading import Model
from liverange.frontends.transformer.architecture import Architecture
from liverange.results.check import CheckRow, CrossCheck, Difference
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan
from liverange.support.errors import UsageError

TOLERANCE = 0.02
"""The builder leaves small tensors out, such as positions and a rotary table's frequencies."""

Pair = tuple[str, int | None, int | None]


def check_by_trace(model: Model, serve: bool, given: Mapping[str, Any]) -> CrossCheck:
    """Unless told otherwise, both take transformers' default attention, and plain weights."""
    given = {name: value for name, value in given.items() if value is not None}
    kind = serving.ServeOptions if serve else training.TrainOptions
    options = kind.read(model, **given | {"trace": False})
    if not isinstance(family := options.subject(), Architecture):
        raise UsageError("this model is of no built-in family, so there is nothing to check.")
    if {"max", "sweep"} & given.keys() or given.get("recompute") == "auto":
        raise UsageError("a cross-check is of one plan. Leave out --max, --sweep and auto.")
    if not options.given_dims().keys() >= {"batch", "seq"}:
        raise UsageError("the cross-check compares numbers of bytes. Give --batch N and --seq N.")
    usual = {"attention": "sdpa" if family.has_sdpa else "eager"}
    if serve:
        usual |= dict.fromkeys(("weights", "kv_dtype"), given.get("precision", "bf16"))
        usual["sizes"] = "fixed"
    else:
        usual |= {"framework": "textbook", "task": "lm", "sizes": "fixed"}
    both: list[dict[str, Any]] = [usual | given | {"trace": trace} for trace in (True, False)]
    if serve and not family.causal:  # The masked head has no way to keep fewer.
        both[1]["logits"] = "all"
    plan: ServingPlan | TrainingPlan
    traced: ServingPlan | TrainingPlan
    if serve:
        traced, plan = (serving.serve(model, **keywords) for keywords in both)
        pairs = _serving(plan, traced)
    else:
        traced, plan = (training.train(model, **keywords) for keywords in both)
        pairs = _training(plan, traced)
    rows = [_row(*pair) for pair in (*pairs, ("peak", plan.peak_bytes, traced.peak_bytes))]
    notes = (
        note for note in traced.basis.graph.warnings if getattr(note, "code", "") != "formula-range"
    )
    return CrossCheck(plan, rows, tuple(notes), peer="trace")


def _row(name: str, ours: int | None, theirs: int | None) -> CheckRow:
    gap = (ours or 0) - (theirs or 0)
    is_near = 0 < abs(gap) <= TOLERANCE * (theirs or 0)
    allowed = [Difference(f"within the {TOLERANCE:.0%} that is allowed", gap)] if is_near else []
    return CheckRow(name, 0, ours or 0, theirs or 0, allowed)


def _serving(plan: ServingPlan, traced: ServingPlan) -> Iterator[Pair]:
    yield "weights", plan.weight_bytes, traced.weight_bytes
    yield "kv_cache", plan.kv_cache_bytes, traced.kv_cache_bytes


def _training(plan: TrainingPlan, traced: TrainingPlan) -> Iterator[Pair]:
    yield "parameters", plan.parameter_bytes, traced.parameter_bytes
    yield "gradients", plan.gradient_bytes, traced.gradient_bytes
    yield "optimizer", plan.optimizer_bytes, traced.optimizer_bytes
    ours, theirs = _saved(plan), _saved(traced)
    alike = defaultdict(list)
    for number in sorted(number for number in ours.keys() | theirs.keys() if number is not None):
        alike[ours[number], theirs[number]].append(number)
    for sizes, (first, *rest) in alike.items():
        yield f"saved_in_layer_{first}" + f"_and_{len(rest)}_alike" * bool(rest), *sizes
    yield "other_activations", ours[None], theirs[None]


def _saved(plan: TrainingPlan) -> Counter[int | None]:
    """By the number of the layer that made it, since the two name their modules differently."""
    found: Counter[int | None] = Counter()
    for buffer, _ in plan.basis.fullest.saved:
        number = plan.basis.graph.blocks.of(buffer.scope).rpartition(".")[2]
        found[int(number) if number.isdigit() else None] += (
            plan.basis.usage.number(buffer.size) or 0
        )
    return found
