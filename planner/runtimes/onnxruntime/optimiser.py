"""The graph that a default session runs: its passes, in the order that it makes them.

The order matters. Each new node takes the next number, and the numbers decide which of two branches
runs first. A session's log lists its passes when `log_severity_level` is 0.
"""

from collections.abc import Mapping, Sequence

from liverange.frontends.onnx.frames import Subgraph
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.values import text
from liverange.ir.dtypes import FLOAT16
from liverange.ir.graph import Graph
from liverange.ir.passes import Pass, run_passes, sweep
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Role, Tensor
from liverange.runtimes.onnxruntime import casts
from liverange.runtimes.onnxruntime.graph import OrtGraph
from liverange.runtimes.onnxruntime.packing import pack_weights
from liverange.runtimes.onnxruntime.rewrites import (
    activations,
    convolutions,
    norms,
    products,
    quantised,
    reshapes,
    trimming,
)
from liverange.runtimes.onnxruntime.rewrites.blocked import blocked_layout
from liverange.runtimes.onnxruntime.rewrites.definitions import expand_definitions
from liverange.runtimes.onnxruntime.rewrites.quantised import push_transposes

Constants = Mapping[Tensor, Tensor]
"""For each constant that a body may capture, what the optimiser has put in its place."""

_MOST_ROUNDS = 10
_FIRST_IR_WITH_DEFAULT_INPUTS = 4
_ONLY_IN_FIRST_ROUND = (trimming.share_constants, push_transposes)
_CPU_FUSIONS = (
    sweep(quantised.drop_relu_before_rounding, products.fuse_transposes_of_gemm),
    push_transposes,
    sweep(quantised.make_unsigned),
    sweep(quantised.work_on_bytes),
    sweep(products.fuse_activation_of_gemm),
    sweep(products.fuse_integer_product),
    sweep(products.fuse_dynamic_quantisation),
    sweep(convolutions.fuse_activation),
)
_FUSE_PACKED_BIAS = sweep(products.fuse_bias_of_packed)
_ONLY_ON_CPU = (*_CPU_FUSIONS, _FUSE_PACKED_BIAS)


def optimised(source: Graph, block: int | None) -> Graph:
    """`block` is the width of the CPU's blocked layout, or None for the CUDA provider.

    A program that ONNX cannot express, such as a training step, only gets its casts.
    """
    is_program = any(
        n.phase or n.holds or n.after or n.overwrites is not None for n in source.nodes
    )
    if is_program or source.blocks.names:
        return with_casts(source) if block else source
    protos = [source.origin.model.graph] if isinstance(source.origin, OnnxOrigin) else []
    graph = OrtGraph(source, protos)
    for weight in _overridable(source):
        del graph.constants[weight]
    graphs = _optimise(graph, block, {})
    if block:
        pack_weights(graphs)
    return graph.finish()


def _optimise(graph: OrtGraph, block: int | None, around: Constants) -> list[OrtGraph]:
    """Returns it, and the bodies within it."""
    run_passes(graph, [trimming.lift_constants, sweep(quantised.give_each_reader_its_own)])
    _repeat(graph, _basic(graph.opset))
    run_passes(graph, [expand_definitions(on_cpu=bool(block))])
    if block:
        _optimise_for_cpu(graph, block)
    else:
        _repeat(graph, [each for each in _extended(graph.opset) if each not in _ONLY_ON_CPU])
    inner = [
        each
        for node in list(graph.nodes)
        if node.bodies
        for each in _optimise_bodies(graph, node, block, around)
    ]
    graph.after_pass()
    return [graph, *inner]


def _optimise_for_cpu(graph: OrtGraph, block: int) -> None:
    graph.without_kernel = casts.without_kernel(graph)
    later = _extended(graph.opset), _layouts(block)
    for passes in later:
        _repeat(graph, passes)
    run_passes(graph, [casts.widen, casts.join_casts])
    if run_passes(graph, [casts.widen_weights]):
        for passes in later:
            _repeat(graph, passes)


def _optimise_bodies(
    outer: OrtGraph, node: MutableNode, block: int | None, around: Constants
) -> list[OrtGraph]:
    """A loop has a body for each shape that its trips take, and the runtime only one for all."""
    own = len(node.inputs) - node.op.attrs.get("captures", 0)
    current = {old: new for old, new in zip(node.original.inputs, node.inputs) if old and new}
    constants = {**around, **{old: new for old, new in current.items() if new in outer.constants}}
    subgraphs = [value for value in node.op.attrs.values() if isinstance(value, Subgraph)]
    graphs: list[OrtGraph] = []
    bodies, needed = [], set[Tensor]()
    for index, body in enumerate(node.bodies):
        graph = OrtGraph(body, [each.proto for each in subgraphs if body.name == each.name])
        for tensor, source in body.outer.items():
            if source in constants and tensor not in graph.outputs:
                graph.borrow(tensor, constants[source])
            elif source in current:
                graph.known[tensor] = outer.shape(current[source])
                needed.add(current[source])
        is_repeat = index > 0 and len(subgraphs) == 1
        graph.history = [] if is_repeat else outer.history
        within = _optimise(graph, block, constants)
        graphs += [] if is_repeat else within
        bodies.append(graph.finish())
        needed.update(t for each in within for t in each.borrowed if each.uses(t))
    unused = outer.constants.keys() - needed
    captured = (None if tensor in unused else tensor for tensor in node.inputs[own:])
    outer.set_inputs(node, [*node.inputs[:own], *captured])
    node.bodies = tuple(bodies)
    return graphs


def with_casts(source: Graph) -> Graph:
    """Only the casts around the nodes that have no float16 kernel."""
    if not any(kind.dtype == FLOAT16 for kind in source.types):
        return source
    graph = OrtGraph(source)
    graph.constants.clear()  # Nothing is folded.
    if not run_passes(graph, [casts.widen]):
        return source
    run_passes(graph, [casts.join_casts])
    return graph.finish(folds=False)


def _overridable(source: Graph) -> list[Tensor]:
    """A weight that the file also lists as an input may be overridden, so nothing is made of it."""
    model = source.origin.model if isinstance(source.origin, OnnxOrigin) else None
    is_new = model and model.ir_version >= _FIRST_IR_WITH_DEFAULT_INPUTS
    inputs = {text(value.name) for value in model.graph.input} if model and is_new else ()
    return [t for t in source.resident if t.role is Role.WEIGHT and t.name in inputs]


def _basic(opset: int) -> list[Pass]:
    local = sweep(
        trimming.drop_identity,
        trimming.drop_whole_slice,
        trimming.drop_dropout,
        trimming.drop_idle_expand,
        trimming.drop_idle_cast,
        trimming.drop_idle_arithmetic,
        trimming.divide_directly,
        trimming.drop_relu_before_clip,
        products.fuse_transposes_of_gemm,
        trimming.swap_sides_of_where,
        convolutions.fold_into_filters,
        convolutions.fuse_padding,
    )
    return [
        local,
        trimming.share_constants,
        trimming.merge_equal_nodes,
        trimming.fold_constants,
        sweep(products.fuse_bias_outside_attention),
        sweep(reshapes.simplify_reshape),
        *_spelled_out(opset, in_onnx=True),
        sweep(quantised.carry_backwards),
        sweep(quantised.carry_forwards),
        sweep(quantised.give_each_reader_its_own),
        push_transposes,
    ]


def _extended(opset: int) -> list[Pass]:
    return [
        *_CPU_FUSIONS,
        *_spelled_out(opset, in_onnx=False),
        sweep(norms.fuse_rms_norm),
        reshapes.split_at_once,
        sweep(products.fuse_transposes),
        sweep(activations.fuse_bias_and_gelu),
        sweep(products.fuse_bias),
        sweep(norms.fuse_residual),
        sweep(norms.fuse_bias_of_residual),
        sweep(activations.fuse_tanh_gelu),
        sweep(activations.fuse_swish),
        sweep(products.fuse_scales),
        _FUSE_PACKED_BIAS,
    ]


def _layouts(block: int) -> list[Pass]:
    return [blocked_layout(block), quantised.use_channels_last, sweep(convolutions.fuse_sum)]


def _spelled_out(opset: int, in_onnx: bool) -> list[Pass]:
    """The first level makes only operators that the model's opset has."""
    rules = (
        (activations.fuse_gelu, activations.FIRST_OPSET_OF_GELU),
        (norms.fuse_layer_norm, norms.FIRST_OPSET_OF_LAYER_NORM),
    )
    return [sweep(rule) for rule, since in rules if (opset >= since) == in_onnx]


def _repeat(graph: OrtGraph, passes: Sequence[Pass]) -> None:
    for _ in range(_MOST_ROUNDS):
        if not run_passes(graph, passes):
            return
        passes = [each for each in passes if each not in _ONLY_IN_FIRST_ROUND]
