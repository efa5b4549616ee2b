"""`fit` for training."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from liverange.commands.fit.answer import searched
from liverange.commands.fit.options import (
    FitOptions,
    bf16_notes,
    given_sizes,
    sequences_text,
)
from liverange.commands.fit.training_launch import training_launch
from liverange.commands.layout_search import with_other_numerics
from liverange.commands.options.files import FILES
from liverange.commands.search_budget import Limits
from liverange.commands.train.models import Transformer
from liverange.commands.train.search.costs import Cluster
from liverange.commands.train.search.problem import TrainingProblem
from liverange.commands.train.search.space import Space
from liverange.commands.train.search.traced import TracedProblem
from liverange.commands.train.search.tree import Tree
from liverange.commands.train.train import TrainOptions
from liverange.commands.transformers import context_of
from liverange.frameworks.base import USUAL, find_framework
from liverange.frameworks.config_files.options import ONE_RANK
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.config import Config
from liverange.ir import dtypes
from liverange.results.layouts import Layout, Layouts
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.units import format_size

_HANDICAP = 0.05
_NO_LAYOUT = (
    "with the options that are given, no layout has --global-batch {} and --devices {}. batch * "
    "microbatches * dp must be the global batch, and tp * cp * pp * dp at most the devices."
)


def fit_training(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Layouts:
    question = TrainOptions.read(model, **given)
    if question.found_budget is None:
        raise UsageError("fit needs something to fit in. Add --device NAME or --budget SIZE.")
    devices, sequences = _size_of_job(question, own, given)
    if not isinstance(subject := question.subject(question.inputs), Architecture):
        return _traced(question, own, devices, sequences)
    if not subject.expert_count and question.imbalance > 1:
        raise UsageError("--imbalance is about experts, and this model has none. Leave it out.")
    built, effort, limits = Transformer(subject), own.effort(), own.limits(question)
    target, cluster = question.stateful_target(), Cluster(own.node_size)
    spaces = (
        _space(built, each, given, sequences, limits) for each in _under_each(question, given)
    )
    problem = TrainingProblem(
        [
            Tree(space, target, cluster, devices, effort, limits, _HANDICAP * rank)
            for rank, space in enumerate(spaces)
        ]
    )
    numerics, why_none = partial(_other_numerics, problem), partial(_why_no_layout, problem.trees)
    found = Layouts(
        **searched(problem, devices, numerics, why_none),
        name=subject.name,
        command="train",
        question=f"{sequences_text(sequences, problem.trees[0].space.seq)} a step",
        budget=question.found_budget,
        considered=sum(tree.leaves for tree in problem.trees),
        launch_for=partial(_launch, question, problem),
    )
    file_notes = (note for note in question.file_notes if not note.endswith(ONE_RANK))
    notes = _notes(problem.tree_of(found.best.options if found.best else {}), found.best)
    return replace(
        found,
        launch=_launch(question, problem, found.layouts[0]) if found.layouts else (),
        warnings=[*file_notes, *limits.on(devices).notes, *notes, *effort.notes()],
    )


def _size_of_job(
    question: TrainOptions, own: FitOptions, given: Collection[str]
) -> tuple[int, int]:
    """The devices and the global batch. A DeepSpeed or Accelerate file gives their defaults."""
    setup, sizes = question.part(TrainingSetup), given_sizes(question)
    devices, sequences = own.devices, own.global_batch
    has_files = any(name in given for name in FILES)
    if has_files and ("batch" in sizes or setup.devices > 1):
        devices = devices or setup.devices
    if has_files and "batch" in sizes:
        sequences = sequences or sizes["batch"] * setup.microbatches * setup.dp
    if devices is None or sequences is None:
        needs = {"--devices N": devices, "--global-batch G, the sequences in a step": sequences}
        raise UsageError(f"fit needs {' and '.join(n for n, v in needs.items() if v is None)}.")
    return devices, sequences


def _under_each(question: TrainOptions, given: Mapping[str, Any]) -> list[TrainOptions]:
    """The question under each usual framework that runs it, unless one is named."""
    if given.keys() & {"framework", *FILES}:
        return [question]
    if not question.code.is_real_code:
        raise UsageError(
            "no framework runs these options together. Leave one out, or for the accounting alone "
            "add --framework textbook.",
            "framework",
        )
    asked, found = dict(question.asked), [question]
    state = tuple(name for name in question.offload if name != "activations")
    for name in (name for name in USUAL if name != question.framework):
        code = find_framework(name)
        has_state = asked.get("zero", 0) in code.offers.zeros and state in (
            (),
            *code.offers.offloads,
        )
        if (
            code.runs(asked)
            and has_state
            and (code.kernels == question.kernels or not question.task)
        ):
            found.append(TrainOptions.read(question.model, **{**given, "framework": name}))
    return found


def _space(
    model: Transformer,
    question: TrainOptions,
    given: Collection[str],
    sequences: int,
    limits: Limits,
) -> Space:
    """What comes from a file is where the search starts, and is not fixed."""
    setup, sizes = question.part(TrainingSetup), given_sizes(question, "seq")
    fixed = {*given} - ({"recompute"} if question.recompute == "auto" else set())
    kept = setup if "offload" in fixed else replace(setup, offload=())
    kept.expect_host(question.found_budget)
    batch = sizes.get("batch") if "batch" in {*given, *(question.dims or ())} else None
    has_files = not fixed.isdisjoint(FILES)
    names_framework = not has_files and "framework" not in fixed
    return Space(
        model,
        setup,
        fixed,
        sizes["seq"],
        sequences,
        batch,
        limits.has_host,
        has_files,
        names_framework,
    )


def _traced(question: TrainOptions, own: FitOptions, devices: int, sequences: int) -> Layouts:
    fixed = {*question.asked} - ({"recompute"} if question.recompute == "auto" else set())
    run, limits = question.run(), own.limits(question)
    graph = run.analyzers[0].graph
    sizes = given_sizes(question, *graph.symbols.keys() - {"batch", *graph.dims})
    problem = TracedProblem(
        run,
        fixed | ({"recompute"} if question.checkpoint else set()),
        sizes,
        sequences,
        limits,
        own.effort(),
    )

    def why_none() -> UsageError:
        return problem.refusal or UsageError(_NO_LAYOUT.format(sequences, devices))

    def other_numerics(best: Layout | None) -> Iterable[Layout]:
        return () if best else with_other_numerics(problem, devices)

    found = Layouts(
        **searched(problem, devices, other_numerics, why_none),
        name=graph.name,
        command="train",
        question=f"{sequences:,} examples a step",
        budget=question.found_budget,
    )
    notes = [*graph.warnings, *(found.best.doubts if found.best else ()), *problem.effort.notes()]
    return replace(
        found, considered=problem.considered, warnings=[*limits.on(devices).notes, *notes]
    )


def _launch(
    question: TrainOptions, problem: TrainingProblem, layout: Layout
) -> tuple[Snippet, ...]:
    tree = problem.tree_of(layout.options)
    space = tree.space
    return training_launch(
        cast(Config, question.model),
        setup_of(space, layout),
        space.seq,
        layout.options["batch"],
        allocator=layout.options.get("allocator", question.allocator),
        set=question.set,
        model=space.model.architecture,
        per_node=tree.cluster.node_size,
    )


def _other_numerics(problem: TrainingProblem, best: Layout | None) -> Iterator[Layout]:
    """They are of interest if nothing fits, or if they spare recomputation or offloading."""
    if best is None:
        yield from with_other_numerics(problem, problem.trees[0].devices)
    elif best.costs and (best.host_bytes or best.options.get("recompute") == "full"):
        dearest = 0.95 * best.costs.relative_cost
        yield from with_other_numerics(problem, problem.trees[0].devices, dearest)


def _why_no_layout(trees: Sequence[Tree]) -> UsageError:
    """The options that are fixed leave none, whatever the memory."""
    first = trees[0]
    if first.leaves and first.limits.host is not None and not first.refusal:
        return UsageError("what --offload moves is more than --host-budget. Change one of them.")
    refusals = (tree.refusal for tree in trees if tree.refusal)
    return next(refusals, UsageError(_NO_LAYOUT.format(first.space.global_batch, first.devices)))


def _notes(tree: Tree, best: Layout | None) -> Iterator[str]:
    space, limit = tree.space, tree.limits.on(1)
    architecture = space.model.architecture
    yield from tree.omissions
    yield from (*architecture.notes, *context_of(architecture).notes({"seq": space.seq}))
    if best is None:
        return
    setup = setup_of(space, best)
    yield from (doubt for doubt in best.doubts if doubt not in limit.notes)
    yield from space.model.notes(setup, {"seq": space.seq})
    yield from bf16_notes(limit.budget, setup.formats()[1] == dtypes.BFLOAT16)
    if space.is_by_hand(setup.values()):
        yield Note(
            "by-hand",
            f"--framework {setup.framework} has no setting for a loss in chunks or for offloaded "
            "activations, so this layout takes some code of your own.",
        )
    if best.host_bytes and tree.limits.host is None:
        yield Note(
            "host-memory",
            f"the host needs {format_size(best.host_bytes)} for each device. If it has less, give "
            "that with --host-budget.",
        )


def setup_of(space: Space, layout: Layout) -> TrainingSetup:
    declared = TrainingSetup.declared()
    options = {n: declared[n].kind.read(n, v) for n, v in layout.options.items() if n in declared}
    return space.setup_of(options)
