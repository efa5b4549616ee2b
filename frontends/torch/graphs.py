"""A recording as an ordinary graph."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from liverange.frontends.torch.recording import Effect, Recording
from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.kernels.aten import aten_operator
from liverange.ir.program import Parameter, Program
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.support.errors import UsageError
from liverange.support.notes import Note

_OTHER_TYPES = {
    "complex32": dtypes.DType("complex32", 32, "complex"),
    "float8_e8m0fnu": dtypes.dtype("float8e8m0"),
    "float4_e2m1fn_x2": dtypes.UINT8,
}
_QUANTISED = Note(
    "quantised-kernels",
    "the weights count in the checkpoint's quantised format, but what its kernels hold is not "
    "known, so the figures are lower bounds. For plain floats, add --set quantization_config=none.",
    "set",
)


@dataclass(frozen=True, eq=False)
class Traced:
    program: Program
    """In training, its graph has the backward pass too. A cache is among the graph's outputs."""
    gradients: Mapping[Tensor, Tensor]


@cache
def element_type(name: str) -> dtypes.DType:
    try:
        return _OTHER_TYPES.get(name) or dtypes.dtype(name.replace("_", ""))
    except UsageError:
        raise UsageError(f"the model has a tensor of {name}, whose size is not known.") from None


def as_graph(recording: Recording, shapes: Sequence[Shape], name: str, **fields: Any) -> Traced:
    """`shapes` has one for each tensor, and `fields` sets others of the graph's."""
    made: dict[tuple[str, Shape], TensorType] = {}
    types = [
        made.get(key) or made.setdefault(key, TensorType(element_type(key[0]), key[1]))
        for key in zip(recording.dtypes, shapes)
    ]
    tensors, taken = dict[int, Tensor](), set[str]()
    for index, given in recording.given.items():
        label = given.name
        while label in taken:
            label += "_"
        taken.add(label)
        kind = types[index].like(dtype=given.stored) if given.stored else types[index]
        tensors[index] = Tensor(label, kind, given.role, given.scope)
    nodes = _nodes(recording, types, tensors)
    state = tuple(tensors[index] for index in recording.state)
    graph = Graph(
        name,
        tuple(tensors[i] for i, given in recording.given.items() if given.role is Role.INPUT),
        tuple(tensors[i] for i, given in recording.given.items() if given.role is not Role.INPUT),
        tuple(nodes),
        tuple(tensors[index] for index in recording.outputs),
        target="pytorch",
        blocks=recording.blocks,
        roles={t: Role.KV_CACHE for t in state if t.role is Role.INTERMEDIATE},
        is_worst_case=recording.is_bound,
        omissions=(_QUANTISED,) if any(given.stored for given in recording.given.values()) else (),
        **fields,
    )
    parameters = tuple(
        Parameter(tensors[index], recording.shapes[index], given.trainable)
        for index, given in recording.given.items()
        if given.is_parameter
    )
    gradients = {tensors[weight]: tensors[grad] for weight, grad in recording.gradients.items()}
    loss = graph.outputs[0] if gradients else None
    return Traced(Program(graph, parameters, loss), gradients)


def _nodes(recording: Recording, types: list[TensorType], tensors: dict[int, Tensor]) -> list[Node]:
    """A node is numbered within its module, so that equal blocks have equal names."""
    nodes: list[Node] = []
    counts, held = Counter[str](), _holds(recording)
    for index, call in enumerate(recording.calls):
        stem = f"{call.scope}.{call.op}_" if call.scope else f"{call.op}_"
        name = f"{stem}{counts[stem]}"
        counts[stem] += 1
        for number, tensor in enumerate(call.writes):
            suffix = f":{number}" if number else ""
            tensors[tensor] = Tensor(name + suffix, types[tensor], scope=call.scope)
        op = aten_operator(call.op, call.effect is Effect.VIEW)
        nodes.append(
            Node(
                name,
                op(types=tuple([types[tensor] for tensor in call.writes]), copied=call.copied),
                tuple([tensors[tensor] for tensor in call.reads]),
                tuple([tensors[tensor] for tensor in call.writes]),
                call.scope,
                call.phase,
                overwrites=call.source if call.effect is Effect.IN_PLACE else None,
                holds=tuple([tensors[tensor] for tensor in held.get(index, ())]),
                after=tuple([nodes[earlier].name for earlier in call.after]),
            )
        )
    return nodes


def _holds(recording: Recording) -> dict[int, list[int]]:
    """By call: what is freed after it, and not for having been read or written there."""
    owners, calls = recording.owners, recording.calls
    last = {owners[t]: index for index, call in enumerate(calls) for t in call.reads + call.writes}
    handed_on = {owners[t] for t in (*recording.outputs, *recording.gradients.values())}
    held = defaultdict(list)
    for owner, used in last.items():
        if owner not in recording.given and owner not in handed_on:
            freed = recording.freed.get(owner, len(calls) - 1)
            if freed > used:
                held[freed].append(owner)
    return held
