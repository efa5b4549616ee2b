"""`check`: does the graph agree with closed forms that share no code with it?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from liverange.analysis.binding import Dims
from liverange.analysis.saved_activations import forward_ends, saved_after
from liverange.analysis.usage import Usage
from liverange.commands.check import by_block, coverage, numbers
from liverange.commands.check.coverage import Gap
from liverange.commands.options.files import FILES
from liverange.commands.serve import serve as serving
from liverange.commands.serve.run import ServingRun
from liverange.commands.train import train as training
from liverange.commands.train.models import Transformer
from liverange.formulas._mirror.saved import saved_activations
from liverange.formulas._mirror.serving import serving_stages
from liverange.formulas._mirror.state import training_state
from liverange.formulas._mirror.terms import Estimate, Terms
from liverange.frameworks.base import find_framework
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.config import Config
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir.ops.kernels.collectives import Transfer
from liverange.ir.ops.kernels.fused import Update
from liverange.ir.tensors import Role
from liverange.results.check import CheckRow, CrossCheck, Difference
from liverange.results.serving import ServingPlan
from liverange.results.training import StageUsage, TrainingPlan
from liverange.support.errors import UsageError
from liverange.support.option_kinds import Switch
from liverange.support.options import flag
from liverange.support.progress import report_progress
from liverange.support.protection import keeping_inputs

_Figures = Mapping[str, int | None]
_Stage = tuple[_Figures, Mapping[str, Estimate]]
_FRAMEWORK = "textbook"
"""The one that the closed forms are of."""
_TOWERS = "the vision and audio towers"
_WITHOUT_TERMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("expert_tp", "lora_dropout", "lora_dtype", "unquantised"), ("",)),
    **dict.fromkeys(("eval_batch", "eval_rows"), ("",)),
    **{"loss": ("liger", "tiled", "fused"), "optimizer": ("paged",)},
    **{"task": ("classification", "seq", "dpo"), "sizes": ("varying",)},
    "precision": ("fp16",),
}
"""For options of training, how the values start that the closed forms do not know."""


@keeping_inputs
def check(model: Config, *, serve: bool = False, **setup: Any) -> CrossCheck:
    """Set the plan of `train`, or of `serve`, beside closed forms, and name each difference.

    The keywords are those of the two. Every stage of a pipeline is checked. The rows are the
    first stage's, and then those of the fullest, the last, and any that disagrees. With `trace`,
    a trace of transformers' own code takes the place of the closed forms.
    """
    if setup.get("trace"):
        from liverange.commands.traced.check import check_by_trace

        return check_by_trace(model, serve, setup)
    given = _with_closed_forms(setup, Switch().read("--serve", serve))
    given, notes = _with_files(given)
    given |= {} if serve else {"framework": _FRAMEWORK, "task": "lm"}
    options = (serving.ServeOptions if serve else training.TrainOptions).read(model, **given)
    if not isinstance(options.subject(), Architecture):
        raise UsageError("this model is of no built-in family, so there is nothing to check.")
    _expect_numbers(options.given_dims(), options.max)
    plan: ServingPlan | TrainingPlan
    if isinstance(options, serving.ServeOptions):
        plan = serving.answer(options, served := options.run())
        architecture, gaps = served.model, list(coverage.serving_gaps(served))
        stages = list(_serving(plan, served))
    else:
        plan = training.answer(options, trained := options.run())
        assert isinstance(trained.model, Transformer)
        architecture = trained.model.architecture
        gaps = list(coverage.format_gaps(trained.model.recipe(trained.setup).weights))
        stages = list(_training(plan, architecture, trained.setup))
    if _has_masks(plan):
        activations = ("layer_activations", "other_activations", "prefill_activations")
        pooled = ("kv_cache",) * bool(plan.settings.get("utilization"))
        gaps.append(((*activations, *pooled), "sdpa's mask"))
    result = _result(plan, architecture, stages, gaps)
    return replace(result, notes=(*notes, *result.notes))


def _result(
    plan: ServingPlan | TrainingPlan, model: Architecture, stages: list[_Stage], gaps: list[Gap]
) -> CrossCheck:
    names, is_by_block = list(stages[0][0]), stages[0][0].keys() != stages[0][1].keys()
    if is_by_block:
        lacking = tuple(name for name in names if any(name not in own for _, own in stages))
        gaps = [
            (lacking, "this model's blocks in this setup, beyond their parameters and state"),
            *gaps,
        ]
    notes = []
    for rows, lack in gaps:
        if gone := [name for name in names if name in rows]:
            notes.append(
                f"the closed forms have no terms for {lack}. Not checked: {', '.join(gone)}."
            )
            names = [name for name in names if name not in gone]
    by_stage = [list(_rows(index, names, *stage)) for index, stage in enumerate(stages)]
    shown = (0, plan.stage, len(stages) - 1)
    found = [
        row
        for index, stage in enumerate(by_stage)
        if index in shown or any(row.unexplained_bytes for row in stage)
        for row in stage
    ]
    if is_by_block:
        count = by_block.parameters(model, range(len(model.layers)))
        found.insert(0, CheckRow("whole_model_in_16_bits", 0, 2 * plan.parameters, 2 * count, []))
    return CrossCheck(plan, found, tuple(notes))


def _has_masks(plan: ServingPlan | TrainingPlan) -> bool:
    nodes = plan.basis.usage.trace.steps
    masked = (node for node in nodes if node.op.attrs.get("carried"))
    return any(plan.basis.usage.number(node.reads[-1].type.nbytes or 0) for node in masked)


def _expect_numbers(sizes: Dims, largest: str | None) -> None:
    if missing := [name for name in ("batch", "seq") if name not in (*sizes, largest)]:
        flags = " and ".join(f"--{name} N" for name in missing)
        raise UsageError(f"the cross-check compares numbers of bytes. Add {flags}.")
    if stray := sorted(sizes.keys() - {"batch", "seq"}):
        raise UsageError(f"the closed forms know only batch and seq. Leave out --dim {stray[0]}.")


_PAGED = [name for name, stack in STACKS.items() if stack.pages_cache]


def _with_closed_forms(setup: Mapping[str, Any], serve: bool) -> dict[str, Any]:
    given = {name: value for name, value in setup.items() if value is not None}
    trains, serves = training.TrainOptions.declared().keys(), serving.ServeOptions.declared().keys()
    for name in sorted(given.keys() & (trains - serves if serve else serves - trains)):
        remedy = "training. Leave out --serve" if serve else "serving. Add --serve"
        raise UsageError(f"{flag(name)} is an option of {remedy}, or leave it out.")
    if str(given.get("recompute")).lower() == "auto":
        raise UsageError(
            "--recompute auto searches tensor by tensor, so it has no closed form. "
            "Check none and full, between which it lies."
        )
    for name, usual in (("target", "pytorch"), ("align", 1), ("order", "file")):
        if str(given.get(name, usual)) != str(usual):
            raise UsageError(
                f"the closed forms hold for PyTorch's own buffers and order. Leave out --{name}."
            )
    for name, value in given.items():
        if not serve and _lacks_terms(name, value):
            raise UsageError(
                f"the closed forms have no terms for {flag(name)} {value}. Leave it out."
            )
    if "sweep" in given:
        raise UsageError("a cross-check is of one size. Leave out --sweep, and check each value.")
    if serve:  # The closed forms have no masks, and the sampler of that version.
        version = {"vllm_version": "0.19"} if str(given.get("kernels")).lower() in _PAGED else {}
        return {"attention": "flash", "sizes": "fixed", **version, **given}
    return given


def _lacks_terms(name: str, value: object) -> bool:
    if name == "framework":
        return str(value).lower() != _FRAMEWORK
    return name in _WITHOUT_TERMS and str(value).lower().startswith(_WITHOUT_TERMS[name])


def _with_files(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A file always implies a framework, so its layout is checked with that one's defaults."""
    found, notes = training.TrainOptions.from_files(given)
    own = {name: value for name, value in given.items() if name not in FILES}
    if framework := found.get("framework"):
        defaults = find_framework(framework).defaults
        found = {n: v for n, v in defaults.items() if n not in own and "lora" not in n} | found
        notes.append(
            f"the closed forms have no terms for --framework {framework}, so this checks the "
            "files' layout without what is particular to that code. `train` has that too."
        )
    if found.get("precision") == "fp16":  # It has the same sizes.
        found["precision"] = "autocast" if find_framework(str(framework)).autocasts else "mixed"
    return own | {n: v for n, v in found.items() if not _lacks_terms(n, v)}, notes


def _sizes(plan: TrainingPlan | ServingPlan) -> tuple[int, int]:
    batch, seq = plan.dims.get("batch"), plan.dims.get("seq")
    if not isinstance(batch, int) or not isinstance(seq, int):
        raise UsageError("the cross-check compares numbers of bytes. Give --batch N and --seq N.")
    return batch, seq


def _training(plan: TrainingPlan, model: Architecture, asked: TrainingSetup) -> Iterable[_Stage]:
    design = numbers.design(model) if numbers.has_design(model) else None
    setup = numbers.training(model, asked, *_sizes(plan))
    for index, stage in enumerate(plan.basis.stages):
        report_progress(f"Checking stage {index + 1} of {setup.pp}")
        if design is None:
            estimates = _plain(coverage.training_bytes(model, setup, index))
        else:
            estimates = training_state(design, setup, index) | saved_activations(
                design, setup, index
            )
            estimates["parameters"].terms.add(_TOWERS, coverage.tower_bytes(model, setup, index))
        yield _training_figures(stage), estimates


def _plain(sizes: Mapping[str, int]) -> dict[str, Estimate]:
    return {name: Estimate(size, Terms()) for name, size in sizes.items()}


def _training_figures(stage: StageUsage) -> _Figures:
    """Offloading moves bytes and changes no count, so the host's are added to the device's."""
    usage, blocks = stage.usage, stage.step.graph.blocks
    trace, gradients = usage.lifetimes.everywhere, stage.step.gradients.items()
    moments = (saved_after(trace, step, stage.step.shared) for step in forward_ends(trace))
    saved = max(moments, key=lambda found: usage.bytes_of(s.buffer for s in found) or 0)
    sizes = (usage.lifetimes.storage.size(g) * blocks.copies(w.scope) for w, g in gradients)
    return {
        "parameters": usage.bytes_of(b for b in trace.buffers if b.role is Role.WEIGHT),
        "gradients": usage.total(sizes),
        "optimizer": usage.bytes_of(b for b in trace.buffers if b.role is Role.OPTIMIZER),
        "optimizer_step": _step_temporaries(usage),
        "layer_activations": usage.bytes_of(s.buffer for s in saved if blocks.of(s.module)),
        "other_activations": usage.bytes_of(s.buffer for s in saved if not blocks.of(s.module)),
    }


def _step_temporaries(usage: Usage) -> int:
    """The most that the optimizer allocates from one update of a weight to the next."""
    trace, runs = usage.lifetimes.everywhere, [0]
    made = (
        b for b in trace.buffers if not b.resident and trace.steps[b.first].phase == "optimizer"
    )
    made = (b for b in made if not isinstance(trace.steps[b.first].op, Transfer))
    by_step = {buffer.first: usage.number(buffer.size) or 0 for buffer in made}
    for step, node in enumerate(trace.steps):
        runs[-1] += by_step.get(step, 0)
        if isinstance(node.op, Update):
            runs.append(0)
    return max(runs)


def _serving(plan: ServingPlan, run: ServingRun) -> Iterable[_Stage]:
    model, setup = run.model, numbers.serving(run, *_sizes(plan))
    if numbers.has_design(model) and coverage.is_split_as_usual(run):
        stages = serving_stages(numbers.design(model), setup)
        for index, estimates in enumerate(stages):
            estimates["weights"].terms.add(_TOWERS, coverage.tower_bytes(model, setup, index))
    else:
        stages = [_plain(coverage.serving_bytes(run, setup, index)) for index in range(setup.pp)]
    return zip(map(_serving_figures, plan.basis.usages), stages, strict=True)


def _serving_figures(usage: Usage) -> _Figures:
    return {
        "weights": usage.bytes_with_role(Role.WEIGHT),
        "kv_cache": usage.bytes_with_role(Role.KV_CACHE),
        "prefill_activations": usage.activation_peak,
    }


def _rows(
    stage: int, names: Iterable[str], figures: _Figures, estimates: Mapping[str, Estimate]
) -> Iterator[CheckRow]:
    for name, size in ((name, figures[name]) for name in names):
        assert size is not None, "batch and seq are a transformer's only open dimensions"
        terms = sorted(estimates[name].terms.whole().items(), key=lambda term: -abs(term[1]))
        differences = [Difference(*term) for term in terms]
        label = f"stage_{stage}.{name}" if stage else name
        yield CheckRow(label, stage, size, estimates[name].formula, differences)
