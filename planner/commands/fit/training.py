"""`fit` for training."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from liverange.commands.fit.answer import searched
from liverange.commands.fit.options import (
    FitOptions,
    bf16_notes,
    built_in,
    given_sizes,
    sequences_text,
)
from liverange.commands.fit.training_launch import training_launch
from liverange.commands.layout_search import with_other_numerics
from liverange.commands.options.files import FILES
from liverange.commands.train.models import Transformer
from liverange.commands.train.search.costs import Cluster
from liverange.commands.train.search.problem import TrainingProblem
from liverange.commands.train.search.space import Space
from liverange.commands.train.search.tree import Tree
from liverange.commands.train.train import TrainOptions
from liverange.commands.transformers import context_of
from liverange.frameworks.config_files.options import ONE_RANK
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.config import Config
from liverange.ir import dtypes
from liverange.results.layouts import Layout, Layouts
from liverange.support.errors import UsageError
from liverange.support.units import format_size


def fit_training(model: Config, own: FitOptions, given: Mapping[str, Any]) -> Layouts:
    question = TrainOptions.read(model, **given)
    tree = training_tree(question, own, given)
    problem, space, limit = TrainingProblem(tree), tree.space, tree.limits.on(tree.devices)
    numerics, why_none = partial(_other_numerics, problem), partial(_why_no_layout, tree)
    found = Layouts(
        **searched(problem, tree.devices, numerics, why_none),
        name=space.model.architecture.name,
        command="train",
        question=f"{sequences_text(space.global_batch, space.seq)} a step",
        budget=limit.budget,
        considered=tree.leaves,
    )
    file_notes = (note for note in question.file_notes if not note.endswith(ONE_RANK))
    return replace(
        found,
        launch=_launch(question, tree, found.layouts[0]) if found.layouts else (),
        launch_for=partial(_launch, question, tree),
        warnings=[*file_notes, *limit.notes, *_notes(tree, found.best), *tree.effort.notes()],
    )


def training_tree(question: TrainOptions, own: FitOptions, given: Collection[str]) -> Tree:
    """What comes from a DeepSpeed or Accelerate file is where it starts, and is not fixed."""
    if question.budget is None and question.device is None:
        raise UsageError("fit needs something to fit in. Add --device NAME or --budget SIZE.")
    setup, sizes = question.part(TrainingSetup), given_sizes(question, "seq")
    devices, sequences, limits = own.devices, own.global_batch, own.limits(question)
    has_files = any(name in given for name in FILES)
    if has_files and ("batch" in sizes or setup.devices > 1):
        devices = devices or setup.devices
    if has_files and "batch" in sizes:
        sequences = sequences or sizes["batch"] * setup.microbatches * setup.dp
    if devices is None or sequences is None:
        needs = {"--devices N": devices, "--global-batch G, the sequences in a step": sequences}
        raise UsageError(f"fit needs {' and '.join(n for n, v in needs.items() if v is None)}.")
    fixed = {*given} - ({"recompute"} if question.recompute == "auto" else set())
    kept = setup if "offload" in fixed else replace(setup, offload=())
    kept.expect_host(limits.on(1).budget)
    batch = sizes.get("batch") if "batch" in {*given, *(question.dims or ())} else None
    model = Transformer(built_in(question))
    if not model.architecture.expert_count and setup.imbalance > 1:
        raise UsageError("--imbalance is about experts, and this model has none. Leave it out.")
    space = Space(model, setup, fixed, sizes["seq"], sequences, batch, limits.has_host, has_files)
    cluster = Cluster(own.node_size)
    return Tree(space, question.stateful_target(), cluster, devices, own.effort(), limits)


def _launch(question: TrainOptions, tree: Tree, layout: Layout) -> tuple[Snippet, ...]:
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
        yield from with_other_numerics(problem, problem.tree.devices)
    elif best.costs and (best.host_bytes or best.options.get("recompute") == "full"):
        dearest = 0.95 * best.costs.relative_cost
        yield from with_other_numerics(problem, problem.tree.devices, dearest)


def _why_no_layout(tree: Tree) -> UsageError:
    """The options that are fixed leave none, whatever the memory."""
    if tree.leaves and tree.limits.host is not None and not tree.refusal:
        return UsageError("what --offload moves is more than --host-budget. Change one of them.")
    return tree.refusal or UsageError(
        f"with the options that are given, no layout has --global-batch {tree.space.global_batch} "
        f"and --devices {tree.devices}. batch * microbatches * dp must be the global batch, and "
        "tp * cp * pp * dp at most the devices."
    )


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
        yield (
            f"--framework {setup.framework} has no setting for a loss in chunks or for offloaded "
            "activations, so this layout takes some code of your own."
        )
    if best.host_bytes and tree.limits.host is None:
        yield (
            f"the host needs {format_size(best.host_bytes)} for each device. If it has less, give "
            "that with --host-budget."
        )


def setup_of(space: Space, layout: Layout) -> TrainingSetup:
    declared = TrainingSetup.declared()
    options = {n: declared[n].kind.read(n, v) for n, v in layout.options.items() if n in declared}
    return space.setup_of(options)
