"""`check`: does the graph agree with closed forms that share no code with it?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from liverange.analysis.binding import Dims
from liverange.analysis.usage import Usage
from liverange.formulas.saved import saved_activations
from liverange.formulas.serving import serving_stages
from liverange.formulas.state import training_state
from liverange.formulas.terms import Estimate
from liverange.frontends.transformer.config import Config
from liverange.ir.errors import UsageError
from liverange.ir.progress import report_progress
from liverange.ir.tensors import Role
from liverange.scenarios import check_numbers, options, serving, training
from liverange.scenarios.check_result import CheckRow, CrossCheck, Difference
from liverange.scenarios.serving_plan import ServingPlan
from liverange.scenarios.serving_setup import ServingSetup
from liverange.scenarios.training_plan import StageUsage, TrainingPlan
from liverange.scenarios.training_setup import TrainingSetup
from liverange.transforms.data_parallel import unit_of

_Figures = Mapping[str, int | None]


def check(
    model: Config,
    *,
    serve: bool = False,
    batch: int | None = None,
    seq: int | None = None,
    set: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    budget: int | str | None = None,
    device: str | None = None,
    max: str | None = None,
    **setup: Any,
) -> CrossCheck:
    """Set the plan of `train`, or of `serve`, beside closed forms, and name each difference.

    The keywords are those of the two. Every stage of a pipeline is checked. The rows are the
    first stage's, and then those of the fullest, the last, and any that disagrees.
    """
    options.expect_switch("serve", serve)
    sizes = options.with_sizes(dims, batch=batch, seq=seq)
    if missing := [name for name in ("batch", "seq") if name not in (*sizes, max)]:
        flags = " and ".join(f"--{name} N" for name in missing)
        raise UsageError(f"the cross-check compares numbers of bytes. Add {flags}.")
    if stray := sorted(sizes.keys() - {"batch", "seq"}):
        raise UsageError(f"the closed forms know only batch and seq. Leave out --dim {stray[0]}.")
    question = _with_closed_forms(setup, serve)
    question |= {"set": set, "dims": sizes, "budget": budget, "device": device, "max": max}
    plan = serving.serve(model, **question) if serve else training.train(model, **question)
    stages = list(_serving(plan) if isinstance(plan, ServingPlan) else _training(plan))
    shown = (0, plan.stage, len(stages) - 1)
    rows = (
        row
        for index, stage in enumerate(stages)
        if index in shown or any(row.unexplained_bytes for row in stage)
        for row in stage
    )
    return CrossCheck(plan, list(rows))


def _with_closed_forms(setup: Mapping[str, Any], serve: bool) -> dict[str, Any]:
    given = {name: value for name, value in setup.items() if value is not None}
    trains, serves = ({f.name for f in fields(kind)} for kind in (TrainingSetup, ServingSetup))
    for name in sorted(given.keys() & (trains - serves if serve else serves - trains)):
        remedy = "training. Leave out --serve" if serve else "serving. Add --serve"
        raise UsageError(f"{options.flag(name)} is an option of {remedy}, or leave it out.")
    if given.get("recompute") == "auto":
        raise UsageError(
            "--recompute auto searches tensor by tensor, so it has no closed form. "
            "Check none and full, between which it lies."
        )
    for name, usual in (("target", "pytorch"), ("align", 1), ("order", "file")):
        if given.get(name, usual) != usual:
            raise UsageError(
                f"the closed forms hold for PyTorch's own buffers and order. Leave out --{name}."
            )
    if "sweep" in given:
        raise UsageError("a cross-check is of one size. Leave out --sweep, and check each value.")
    return given


def _sizes(plan: TrainingPlan | ServingPlan) -> tuple[int, int]:
    batch, seq = plan.dims.get("batch"), plan.dims.get("seq")
    if not isinstance(batch, int) or not isinstance(seq, int):
        raise UsageError("the cross-check compares numbers of bytes. Give --batch N and --seq N.")
    return batch, seq


def _training(plan: TrainingPlan) -> Iterable[list[CheckRow]]:
    model = check_numbers.design(plan._run.model)
    setup = check_numbers.training(plan._run, *_sizes(plan))
    for index, stage in enumerate(plan._stages):
        report_progress(f"Checking stage {index + 1} of {setup.pp}")
        estimates = training_state(model, setup, index) | saved_activations(model, setup, index)
        yield list(_rows(index, _training_figures(stage), estimates))


def _training_figures(stage: StageUsage) -> _Figures:
    bytes_of, saved = stage.usage.bytes_of, stage.saved
    return {
        "parameters": stage.usage.bytes_with_role(Role.WEIGHT),
        "gradients": stage.gradient_bytes,
        "optimizer": stage.usage.bytes_with_role(Role.OPTIMIZER),
        "layer_activations": bytes_of(s.buffer for s in saved if unit_of(s.module)),
        "other_activations": bytes_of(s.buffer for s in saved if not unit_of(s.module)),
    }


def _serving(plan: ServingPlan) -> Iterable[list[CheckRow]]:
    model = check_numbers.design(plan._run.model)
    stages = serving_stages(model, check_numbers.serving(plan._run, *_sizes(plan)))
    for index, (usage, estimates) in enumerate(zip(plan._usages, stages, strict=True)):
        yield list(_rows(index, _serving_figures(usage), estimates))


def _serving_figures(usage: Usage) -> _Figures:
    return {
        "weights": usage.bytes_with_role(Role.WEIGHT),
        "kv_cache": usage.bytes_with_role(Role.KV_CACHE),
        "prefill_activations": usage.activation_peak,
    }


def _rows(stage: int, figures: _Figures, estimates: Mapping[str, Estimate]) -> Iterator[CheckRow]:
    for name, size in figures.items():
        assert size is not None, "batch and seq are a transformer's only open dimensions"
        terms = sorted(estimates[name].terms.whole().items(), key=lambda term: -abs(term[1]))
        differences = [Difference(*term) for term in terms]
        label = f"stage_{stage}.{name}" if stage else name
        yield CheckRow(label, stage, size, estimates[name].formula, differences)
