"""Says what `shrink` did, and what keeps it from doing more."""

from collections.abc import Callable, Iterator, Sequence

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.axes import dependence
from liverange.ir.regions import Region, Solution, common_module
from liverange.ir.symbolic.dims import Dim
from liverange.ir.symbolic.polynomial import lone_atom
from liverange.ir.tensors import Role
from liverange.results.plan import Plan
from liverange.results.shrink import Rewrite
from liverange.support.notes import Note
from liverange.support.units import format_size
from liverange.transforms.shrink.problem import Outcome


def rewrites(graph: Graph, solution: Solution, number: Callable[[Dim], int]) -> list[Rewrite]:
    nodes = {node.name: node for node in graph.nodes}
    tensors = {tensor.name: tensor for tensor in graph.tensors()}

    def of_region(region: Region, depth: int) -> Iterator[Rewrite]:
        tensor = tensors[region.outputs[-1]]
        axis, rate, _ = region.results[tensor.name]
        size = tensor.shape[axis]
        yield Rewrite(
            "strips" if region.has_windows else "chunks",
            *_extent([nodes[name] for name in region.nodes]),
            tensor=tensor.name,
            axis=axis,
            dimension=None if isinstance(size, int) else _without_brackets(size),
            length=number(size),
            chunk=region.chunk * rate,
            halo=sum(region.halo) * rate,
            pieces=region.pieces,
            depth=depth,
        )
        for inner in region.inner:
            yield from of_region(inner, depth + 1)

    found = [rewrite for region in solution.regions for rewrite in of_region(region, 0)]
    for each in solution.recomputations:
        extent = _extent([nodes[name] for name in each.nodes])
        found.append(Rewrite("recompute", *extent, tensor=each.tensor))
    return found


def _without_brackets(size: Dim) -> str:
    """A quotient is written in brackets, which it does not need by itself."""
    text = str(size)
    return text[1:-1] if lone_atom(size) and text.startswith("(") else text


def _extent(nodes: Sequence[Node]) -> tuple[str, int, str, str]:
    """The module that has them all, their number, and the first and the last."""
    module = common_module((node.scope for node in nodes if node.scope), ".")
    return module, len(nodes), nodes[0].name, nodes[-1].name


def obstacles(plan: Plan, outcome: Outcome) -> list[str]:
    """The parts of the memory that no rewrite removes, and the settings that would help."""
    found = [_fixed_part(plan), *_peak_node(plan)]
    if outcome.work_for_less is not None:
        text = f"Smaller pieces would add {outcome.work_for_less:.0%} of work. Raise --extra-work."
        found.append(Note("extra-work", text, "extra_work"))
    if plan.fits is False and (cure := plan.basis.footprint.cure):
        setting, required = cure[0].rstrip(","), format_size(cure[1])
        found.append(Note("setting", f"It would fit with {setting}, and require {required}."))
    return found


def _fixed_part(plan: Plan) -> str:
    usage, graph = plan.basis.usage, plan.basis.usage.lifetimes.graph
    parts = {
        "weights": usage.bytes_with_role(Role.WEIGHT),
        "inputs": usage.bytes_of_tensors(graph.inputs),
        "outputs": usage.bytes_of_tensors(graph.outputs),
        plan.basis.limit.overhead.what or "overhead": plan.overhead_bytes,
    }
    own = plan.basis.footprint.fullest.parts()
    parts["the runtime's records"] = sum(part.size for part in own if part.key == "tail_bytes")
    listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)
    return Note("fixed-memory", f"No rewrite removes these: {listed or 'nothing'}.")


def _peak_node(plan: Plan) -> Iterator[str]:
    usage = plan.basis.usage
    if usage.peak_step is None or not usage.trace.steps:
        return
    node = usage.trace.steps[usage.peak_step]
    text = (
        f"The activations peak at {format_size(usage.activation_peak or 0)}, "
        f"at node {node.name!r} ({node.op.name})."
    )
    shape = node.writes[0].type.known_shape if node.writes else None
    is_cut = node.op.name == "ConcatFromSequence" or any(
        map(usage.lifetimes.is_in_body, node.writes)
    )
    if set(node.writes).intersection(usage.lifetimes.graph.outputs):
        text += " It makes an output, which must be whole."
    elif (
        shape
        and not is_cut
        and not any(
            (usage.number(size) or 0) > 1 and dependence(node, axis) is not None
            for axis, size in enumerate(shape or ())
        )
    ):
        text += " Its result cannot be made in pieces along any axis."
    yield Note("peak", text)
