"""`fit` for training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.config import Config
from liverange.ir.errors import UsageError
from liverange.ir.units import format_size
from liverange.results.layouts import Layout, Layouts, Nearest
from liverange.scenarios.fitting.options import FitOptions, given_sizes
from liverange.scenarios.training.models import Transformer
from liverange.scenarios.training.search.costs import Cluster
from liverange.scenarios.training.search.numerics import with_other_numerics
from liverange.scenarios.training.search.search import Search
from liverange.scenarios.training.search.space import Space
from liverange.scenarios.training.search.tree import Tree
from liverange.scenarios.training.setup import TrainingSetup
from liverange.scenarios.training.train import TrainOptions
from liverange.scenarios.transformers import context_of

LISTED = 5


def fit_training(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Layouts:
    search = training_search(model, own, given)
    effort, tree, layouts, numerics = search.effort, search.tree, list[Layout](), list[Layout]()
    nearest: Nearest | None = None
    fewest: Layout | None = None
    with effort.lasting():
        layouts.extend(search.cheapest(LISTED))
    layouts.sort(key=lambda layout: layout.is_narrow)
    is_complete = not effort.ran_out
    with effort.lasting():
        if not layouts and (nearest := search.nearest()) is None:
            raise _why_no_layout(search)
        if not layouts or _pays_for_memory(layouts[0]):
            others = with_other_numerics(search)
            numerics.extend(o for o in others if not layouts or _cost(o) < 0.95 * _cost(layouts[0]))
        fewest = None if layouts else search.on_more_devices()
    space, room = tree.space, search.limits.room(tree.devices)
    best = layouts[0] if layouts else nearest.layout if nearest else None
    return Layouts(
        name=space.model.architecture.name,
        command="train",
        question=f"{space.global_batch:,} sequences of {space.seq:,} tokens a step",
        budget=room.budget,
        devices=tree.devices,
        layouts=layouts,
        numerics=numerics,
        nearest=nearest,
        fewest=fewest,
        is_complete=is_complete,
        vouches=room.vouches and not tree.omissions,
        plans=effort.plans,
        considered=tree.leaves,
        warnings=[*tree.omissions, *room.notes, *_notes(search, best), *effort.notes()],
    )


def training_search(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Search:
    if own.devices is None or own.global_batch is None:
        raise UsageError(
            "fit needs --devices N and --global-batch G, the sequences in a step on all devices."
        )
    question = TrainOptions.read(model, **given)
    if question.budget is None and question.device is None:
        raise UsageError("fit needs something to fit in. Add --device NAME or --budget SIZE.")
    sizes, limits = given_sizes(question, "seq"), own.limits(question)
    fixed = {*given} - ({"recompute"} if question.recompute == "auto" else set())
    space = Space(
        Transformer(question.architecture()),
        question.part(TrainingSetup),
        fixed,
        sizes["seq"],
        own.global_batch,
        sizes.get("batch"),
        limits.has_host,
    )
    tree = Tree(space, question.stateful_target(), Cluster(own.node_size), own.devices)
    return Search(tree, limits, own.effort())


def _cost(layout: Layout) -> float:
    return layout.costs.relative_cost if layout.costs else 0


def _pays_for_memory(layout: Layout) -> bool:
    return bool(layout.host_bytes) or layout.options.get("recompute") == "full"


def _why_no_layout(search: Search) -> UsageError:
    """The options that are fixed leave none, whatever the memory."""
    tree = search.tree
    if tree.leaves and search.limits.host is not None:
        return UsageError("what --offload moves is more than --host-budget. Change one of them.")
    return tree.refusal or UsageError(
        f"with the options that are given, no layout takes {tree.space.global_batch:,} sequences a "
        f"step on up to {tree.devices:,} devices. batch * microbatches * dp must be the global "
        "batch, and tp * cp * pp * dp at most the devices."
    )


def _notes(search: Search, best: Layout | None) -> Iterator[str]:
    space, room = search.tree.space, search.limits.room(1)
    architecture = space.model.architecture
    yield from (*architecture.notes, *context_of(architecture).notes({"seq": space.seq}))
    if not room.judges_process:
        yield "--budget limits the live tensors only. To ask whether the job runs, use --device."
    if best is None:
        return
    setup = setup_of(space, best)
    yield from space.model.notes(setup, {"seq": space.seq})
    if space.is_by_hand(setup.values()):
        yield (
            f"--framework {setup.framework} has no setting for a loss in chunks or for offloaded "
            "activations, so this layout takes some code of your own."
        )
    if best.host_bytes and search.limits.host is None:
        yield (
            f"the host needs {format_size(best.host_bytes)} for each device. If it has less, give "
            "that with --host-budget."
        )


def setup_of(space: Space, layout: Layout) -> TrainingSetup:
    declared = TrainingSetup.declared()
    options = {n: declared[n].kind.read(n, v) for n, v in layout.options.items() if n in declared}
    return space.model.checked(replace(space.setup, **options))
