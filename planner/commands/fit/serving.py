"""`fit --serve`, for one kind of device or for each in the table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from liverange.commands.fit.options import (
    LISTED,
    FitOptions,
    bf16_notes,
    built_in,
    given_sizes,
    sequences_text,
)
from liverange.commands.fit.serving_launch import serving_launch
from liverange.commands.search_budget import MOST_DEVICES, MOST_SERVING, Effort
from liverange.commands.serve.search import ServingSearch
from liverange.commands.serve.serve import ServeOptions
from liverange.frameworks.launch.snippet import Snippet
from liverange.frontends.transformer.config import Config
from liverange.jobs.devices import known_devices
from liverange.results.layouts import Layout, Layouts, Nearest
from liverange.support.errors import UsageError

_POOL = "what is required has the whole pool in it, and what is to spare is the pool's unused part."


def fit_serving(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Layouts:
    if own.global_batch or own.host_budget is not None:
        raise UsageError(
            "--global-batch and --host-budget are for training. To serve, give the sequences "
            "with --batch."
        )
    question, effort = ServeOptions.read(model, **given), own.effort()
    if question.budget is None and question.device is None:
        return _on_each_device(question, own, given, effort)
    search, most = _search(question, own, given, effort), own.devices or MOST_SERVING
    layouts, numerics = list[Layout](), list[Layout]()
    nearest: Nearest | None = None
    fewest: Layout | None = None
    with effort.lasting():
        layouts.extend(islice(search.fewest(1, most), LISTED))
    is_complete = not effort.ran_out
    with effort.lasting():
        if not layouts and (nearest := search.nearest(most)) is None:
            raise _why_no_layout(search, most)
        numerics.extend(search.with_other_numerics(layouts[0].devices - 1 if layouts else most))
        fewest = None if layouts else next(search.fewest(most + 1, MOST_DEVICES), None)
    found = _result(search, most, layouts, is_complete)
    launch = _launch(question, search, layouts[0]) if layouts else ()
    return replace(found, numerics=numerics, nearest=nearest, fewest=fewest, launch=launch)


def _why_no_layout(search: ServingSearch, most: int) -> UsageError:
    return search.refusal or UsageError(f"the options given need more than --devices {most}.")


def _launch(question: ServeOptions, search: ServingSearch, layout: Layout) -> tuple[Snippet, ...]:
    options, run = dict(layout.options), search.run
    allocator = options.pop("allocator", question.allocator)
    return serving_launch(
        cast(Config, question.model),
        replace(run.asked, **options),
        search.sizes["seq"],
        search.sizes["batch"],
        device=run.budget.device if run.budget else None,
        allocator=allocator,
        set=question.set,
        model=run.model,
        per_node=search.node_size,
    )


def _search(
    question: ServeOptions, own: FitOptions, given: Mapping[str, Any], effort: Effort
) -> ServingSearch:
    sizes, limits = given_sizes(question, "batch", "seq"), own.limits(question)
    return ServingSearch(
        question.run_of(built_in(question)), {*given}, sizes, limits, effort, own.node_size
    )


def _on_each_device(
    question: ServeOptions, own: FitOptions, given: Mapping[str, Any], effort: Effort
) -> Layouts:
    """The largest come first, since they are the quickest to search."""
    devices = sorted(known_devices().values(), key=lambda device: -device.memory_bytes)
    most, layouts, without = own.devices or MOST_SERVING, list[Layout](), list[str]()
    first = _search(replace(question, device=devices[0].name), own, given, effort)

    def searches() -> Iterator[tuple[str, ServingSearch]]:
        for device in devices:
            limits = own.limits(replace(question, device=device.name))
            run = replace(first.run, asked_limit=limits.on(1))
            yield device.name, replace(first, run=run, limits=limits)

    with effort.lasting():
        for name, search in searches():
            if layout := next(search.fewest(1, most), None):
                layouts.append(replace(layout, options={"device": name, **layout.options}))
            elif not effort.plans and not search.nearest(most):
                raise _why_no_layout(search, most)
            else:
                without.append(name)
    layouts.sort(key=lambda layout: (layout.devices, layout.spare_bytes))
    found = _result(first, most, layouts, not effort.ran_out)
    untried = [device.name for device in devices[len(layouts) + len(without) :]]
    lists = {
        f"within --devices {most}, no layout fits on": without,
        "no time was left for": untried,
    }
    missing = [f"{words}: {', '.join(names)}." for words, names in lists.items() if names]
    return replace(found, budget=None, warnings=[*missing, *found.warnings])


def _result(search: ServingSearch, most: int, layouts: list[Layout], is_complete: bool) -> Layouts:
    sizes, plans = search.sizes, search.plans[:1]
    notes = [note for plan in plans for note in plan.warnings]
    notes += [_POOL] * any(plan.basis.has_pool for plan in plans)
    notes += bf16_notes(search.run.budget, any(p.settings["precision"] == "bf16" for p in plans))
    return Layouts(
        name=search.run.model.name,
        command="serve",
        question=sequences_text(sizes["batch"], sizes["seq"]),
        budget=search.run.budget,
        devices=most,
        layouts=layouts,
        is_complete=is_complete,
        ran_out=search.effort.ran_out,
        can_confirm_fit=all(plan.fits for plan in plans),
        plans=search.effort.plans,
        considered=max(search.considered, search.effort.plans),
        warnings=[*notes, *search.effort.notes()],
    )
