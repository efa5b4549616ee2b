"""What a user should know about how their file was read."""

from collections.abc import Iterator

from liverange.frontends.onnx.context import ModelContext
from liverange.frontends.onnx.evaluation import loses_a_size
from liverange.frontends.onnx.fallback import UnknownOp
from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Node
from liverange.ir.ops.control.bodies import truth
from liverange.ir.tensors import Role, Tensor
from liverange.support.notes import Note


def import_warnings(model: ModelContext) -> Iterator[str]:
    yield from model.dimensions.warnings
    for op, (node, is_sized) in model.unknown_ops.items():
        start = f"unknown operator {op} at node {node!r}:"
        if is_sized:
            yield Note(
                "unknown-operator", f"{start} its outputs have the shapes that the file declares."
            )
        elif model.trusts_declared:
            yield Note(
                "unknown-operator-size",
                f"{start} it has no rule, and the file does not declare its size, so the "
                "figures are lower bounds. Declare it in value_info, or register a rule.",
            )
        else:
            yield Note(
                "unknown-operator-size",
                f"{start} the declared shapes are stale, so the figures are lower bounds. "
                "Correct them, or register a rule.",
            )
    if model.stale and not model.dimensions.overridden:
        name, shapes = next(iter(model.stale.items()))
        more = f", and {len(model.stale) - 1:,} more" if len(model.stale) > 1 else ""
        yield Note(
            "stale-shapes",
            f"declared shapes disagree with the inferred ones, which are used: "
            f"{name!r} is {shapes}{more}.",
        )
    if undecided := [node for node in model.builder.nodes if _is_undecided(node)]:
        more = f" and {len(undecided) - 1:,} more" if len(undecided) > 1 else ""
        yield Note(
            "data-dependent-branch",
            f"data chooses the branch of If {undecided[0].name!r}{more}: the larger is counted.",
        )
    if model.values.has_absent and (found := _missed_values(model.builder)):
        yield Note(
            "missing-values",
            f"the values of {found[0].name!r} are not in the file, and node {found[1].name!r} "
            "needs them for a shape. Put the model's external data into its folder.",
        )


def _is_undecided(node: Node) -> bool:
    return len(node.bodies) == 2 and node.op.name == "If" and truth(node.reads[0].type) is None


def _missed_values(builder: GraphBuilder) -> tuple[Tensor, Node] | None:
    """A small weight without values, and the first node whose shape is unknown for that."""
    weights = (tensor for tensor in builder.tensors.values() if tensor.role is Role.WEIGHT)
    sources = {tensor: tensor for tensor in weights if _lacks_values(tensor)}
    for node in builder.nodes:
        source = next((sources[tensor] for tensor in node.inputs if tensor in sources), None)
        if source is None or isinstance(node.op, UnknownOp):
            continue
        if loses_a_size(node):
            return source, node
        if all(tensor in sources or tensor.type.value for tensor in node.reads):
            sources.update((tensor, source) for tensor in node.writes if _lacks_values(tensor))
    return None


def _lacks_values(tensor: Tensor) -> bool:
    kind = tensor.type
    return kind.small_shape is not None and kind.size != 0 and None in (kind.value or (None,))
