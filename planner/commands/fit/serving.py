"""`fit --serve`, for one kind of device or for each in the table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from liverange.commands.fit.answer import searched
from liverange.commands.fit.options import (
    FitOptions,
    bf16_notes,
    given_sizes,
    sequences_text,
)
from liverange.commands.layout_search import cheapest, nearest, with_other_numerics
from liverange.commands.search_budget import MOST_SERVING
from liverange.commands.serve.run import ServingRun
from liverange.commands.serve.search import ServingProblem
from liverange.commands.serve.serve import ServeOptions
from liverange.frameworks.engine import Loading
from liverange.frameworks.launch.checkpoint import checkpoint_of
from liverange.frameworks.launch.snippet import Snippet
from liverange.frontends.transformer.config import Config, typed
from liverange.jobs.devices import known_devices
from liverange.results.layouts import Layout, Layouts
from liverange.support.errors import UsageError
from liverange.support.notes import Note

_POOL = Note(
    "pool", "what is required has the whole pool in it, and what is to spare is its unused part."
)


def fit_serving(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Layouts:
    if own.global_batch or own.host_budget is not None:
        raise UsageError(
            "--global-batch and --host-budget are for training. To serve, give the sequences "
            "with --batch."
        )
    question, most = ServeOptions.read(model, **given), own.devices or MOST_SERVING
    sizes, devices = given_sizes(question, "batch", "seq"), _largest_first()
    fixed, is_open = {*question.asked}, question.found_budget is None
    question = replace(question, device=devices[0]) if is_open else question
    run = question.run()
    if run.source.architecture is None:
        raise UsageError(
            "fit lays out a traced model only under vLLM. Add --kernels vllm.", "kernels"
        )
    problem = ServingProblem(run, fixed, sizes, own.limits(question), own.effort(), own.node_size)
    if is_open:
        return _on_each_device(problem, question, most)

    def other_numerics(best: Layout | None) -> Iterator[Layout]:
        return with_other_numerics(problem, best.devices - 1 if best else most)

    fields = searched(problem, most, other_numerics, partial(_why_no_layout, problem, most))
    found = _result(problem, fields)
    launch = partial(_launch, question, problem)
    return replace(
        found, launch=launch(found.layouts[0]) if found.layouts else (), launch_for=launch
    )


def _largest_first() -> list[str]:
    """They are the quickest to search."""
    return sorted(known_devices(), key=lambda name: -known_devices()[name].memory_bytes)


def _why_no_layout(problem: ServingProblem, most: int) -> UsageError:
    return problem.refusal or UsageError(f"the options given need more than --devices {most}.")


def _run_of(problem: ServingProblem, layout: Layout) -> ServingRun:
    options = {n: v for n, v in layout.options.items() if n not in ("allocator", "device")}
    return problem.run_with(options) or problem.run


def _launch(question: ServeOptions, problem: ServingProblem, layout: Layout) -> list[Snippet]:
    overrides = {key: typed(value) for key, value in (question.set or {}).items()}
    allocator = layout.options.get("allocator", question.allocator)
    loading = Loading(checkpoint_of(question.model), overrides, allocator, problem.node_size)
    run = _run_of(problem, layout)
    return [run.setup.engine.launch(run.server(problem.sizes), loading)]


def _on_each_device(first: ServingProblem, question: ServeOptions, most: int) -> Layouts:
    devices, effort = _largest_first(), first.effort
    layouts, without = list[Layout](), list[str]()
    with effort.lasting():
        for name in devices:
            problem = _on_device(first, question, name)
            if layout := next(cheapest(problem, most), None):
                layouts.append(replace(layout, options={"device": name, **layout.options}))
            elif not effort.plans and not nearest(problem, most):
                raise _why_no_layout(problem, most)
            else:
                without.append(name)
    lists = {
        f"within --devices {most}, no layout fits on": without,
        "no time was left for": devices[len(layouts) + len(without) :],
    }
    missing = [
        Note("devices-left-out", f"{words}: {', '.join(names)}.")
        for words, names in lists.items()
        if names
    ]
    progress = {"is_complete": not effort.ran_out, "ran_out": effort.ran_out, "plans": effort.plans}
    found = _result(first, {"devices": most, "layouts": layouts, **progress})
    layouts.sort(key=lambda layout: (layout.devices, layout.spare_bytes))

    def launch_for(layout: Layout) -> list[Snippet]:
        return _launch(question, _on_device(first, question, layout.options["device"]), layout)

    return replace(found, budget=None, warnings=[*missing, *found.warnings], launch_for=launch_for)


def _on_device(first: ServingProblem, question: ServeOptions, name: str) -> ServingProblem:
    there = replace(question, device=name)
    return replace(first, run=there.run_of(first.run.source), limits=there.limits())


def _result(problem: ServingProblem, fields: Mapping[str, Any]) -> Layouts:
    model = problem.run.source.architecture
    assert model
    sizes, budget, notes = problem.sizes, problem.run.budget, []
    if fields["layouts"]:
        plan = _run_of(problem, fields["layouts"][0]).plan_at(sizes)
        notes = [*plan.warnings, *([_POOL] if plan.basis.has_pool else [])]
        notes += bf16_notes(budget, plan.settings["precision"] == "bf16")
        notes += (doubt for doubt in fields["layouts"][0].doubts if doubt not in notes)
    return Layouts(
        **fields,
        name=model.name,
        command="serve",
        question=sequences_text(sizes["batch"], sizes["seq"]),
        budget=budget,
        considered=max(problem.considered, problem.effort.plans),
        warnings=[*notes, *problem.effort.notes()],
    )
