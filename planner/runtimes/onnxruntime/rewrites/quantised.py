"""Statically quantised graphs: a node between DequantizeLinear and QuantizeLinear works on bytes.

`Quantize(Conv(Dequantize(x), Dequantize(w)))` becomes one QLinearConv. A node that has no such form
keeps its floats, and so does one whose bytes are signed where the kernels want them unsigned.
"""

from collections.abc import Sequence

from liverange.ir.dtypes import INT8, UINT8
from liverange.ir.passes import graph_pass, on, sweep
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import OrtGraph
from liverange.runtimes.onnxruntime.rewrites import transposes
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes

Q, DQ = "QuantizeLinear", "DequantizeLinear"
_CARRYING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
_MOVING = (*_CARRYING, "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "Tile")
_SELECTING = (*_MOVING, "ReduceMax", "ReduceMin", "Resize", "Split")
"""Their results are among their inputs, so they need no scale."""
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_DEFAULT_ACCURACY_LEVEL = 4


@on(DQ)
def give_each_reader_its_own(graph: OrtGraph, node: MutableNode) -> None:
    consumers = [consumer for consumer in graph.consumers[node.y] if not consumer.bodies]
    for consumer in sorted(consumers, key=lambda consumer: consumer.number)[
        node.y not in graph.outputs :
    ]:
        copy = graph.tensor(node.y, "again", node.y.type, graph.shape(node.y))
        graph.add(node.op, node.inputs, copy)
        graph.set_input(consumer, consumer.inputs.index(node.y), copy)


def _has_one_scale(graph: OrtGraph, node: MutableNode) -> bool:
    return all(t in graph.constants and t.type.size == 1 for t in node.reads[1:])


def _insert_pair(graph: OrtGraph, like: MutableNode, source: Tensor, result: Tensor) -> None:
    dtype = like.y.dtype if like.kind == Q else like.x.dtype
    quantised = graph.tensor(source, "quantised", source.type.like(dtype=dtype))
    graph.add(graph.op(Q), [source, *like.inputs[1:]], quantised)
    graph.add(graph.op(DQ), [quantised, *like.inputs[1:]], result)


@on(DQ)
def carry_forwards(graph: OrtGraph, node: MutableNode) -> None:
    """A node that only moves dequantised values gets a pair after it, and so can be fused."""
    mover = graph.only_consumer(node.y, *_CARRYING)
    if not mover or mover.x is not node.y or node.x in graph.constants:
        return
    if _has_one_scale(graph, node) and all(r.kind != Q for r in graph.consumers[mover.y]):
        result = mover.y
        graph.set_output(mover, 0, graph.tensor(result, "unrounded", result.type))
        _insert_pair(graph, node, mover.y, result)
        carry_forwards.apply(graph, graph.producers[result])


@on(Q)
def carry_backwards(graph: OrtGraph, node: MutableNode) -> None:
    mover = graph.producer(node.x, *_CARRYING)
    if not mover or graph.uses(mover.y) != 1 or graph.producer(mover.x, DQ):
        return
    if _has_one_scale(graph, node):
        rounded = graph.tensor(mover.x, "rounded", mover.x.type)
        _insert_pair(graph, node, mover.x, rounded)
        graph.set_input(mover, 0, rounded)
        carry_backwards.apply(graph, graph.producers[graph.producers[rounded].x])


@on("Relu")
def drop_relu_before_rounding(graph: OrtGraph, node: MutableNode) -> None:
    """Where zero is the least value, quantising clips already."""
    rounding = graph.only_consumer(node.y, Q)
    if rounding and (graph.scalar(rounding.input(2)) or 0) == -128 * (rounding.y.dtype == INT8):
        graph.bypass(node, node.x)


@on(Q)
def make_unsigned(graph: OrtGraph, node: MutableNode) -> None:
    """Only bytes that one node reads. The others stay signed, and their nodes stay in floats."""
    consumer, zero = graph.only_consumer(node.y, DQ), node.input(2)
    if consumer and zero and zero.dtype == INT8 and (value := graph.scalar(zero)) is not None:
        shifted = graph.weight(
            zero, "unsigned", zero.type.like(dtype=UINT8).with_values([value + 128])
        )
        graph.set_output(node, 0, graph.tensor(node.y, "unsigned", node.y.type.like(dtype=UINT8)))
        graph.set_input(node, 2, shifted)
        graph.set_inputs(consumer, [node.y, consumer.inputs[1], shifted])


@on(Q)
def drop_idle_pair(graph: OrtGraph, node: MutableNode) -> None:
    """A transpose that was pushed away leaves bytes that are dequantised and quantised again."""
    dq = graph.producer(node.x, DQ)
    if dq and graph.uses(dq.y) == 1 and dq.x.dtype == node.y.dtype and _same_scale(graph, dq, node):
        graph.bypass(node, dq.x)
        graph.prune(dq.y)


@graph_pass()
def push_transposes(graph: OrtGraph) -> None:
    transposes.push_transposes(graph)
    if graph.kinds[DQ] and graph.kinds["Transpose"]:
        sweep(drop_idle_pair, _carry_over_transpose).run(graph)


@on("Transpose")
def _carry_over_transpose(graph: OrtGraph, node: MutableNode) -> None:
    if (dq := graph.producer(node.x, DQ)) and len(graph.consumers[node.y]) <= 1:
        carry_forwards.apply(graph, dq)


def _parts(node: MutableNode) -> list[Tensor | None]:
    """The bytes, the scale and the zero point."""
    return [node.x, node.input(1), node.input(2)]


def _same_scale(graph: OrtGraph, a: MutableNode, b: MutableNode) -> bool:
    given = [(a.input(index), b.input(index)) for index in (1, 2)]
    return all(x is y or (x and y and x.type == y.type and graph.values(x)) for x, y in given)


@on(*_SELECTING, *_UNARY, "Add", "Mul", "Concat", "Conv", "MatMul", "Gemm")
def work_on_bytes(graph: OrtGraph, node: MutableNode) -> None:
    if not graph.kinds[DQ]:
        return
    operands = node.reads[:1] if node.kind in _SELECTING else node.reads
    before = [
        dq for tensor in operands if (dq := graph.producer(tensor, DQ)) and graph.uses(tensor) == 1
    ]
    after = [q for tensor in node.writes if (q := graph.only_consumer(tensor, Q))]
    dtypes = {*(dq.x.dtype for dq in before), *(q.y.dtype for q in after)}
    if len(before) < len(operands):
        if node.kind == "MatMul":
            _pack_weight(graph, node)
    elif node.kind in ("Conv", "MatMul", "Gemm"):
        _product(graph, node, before, after)
    elif len(after) == len(node.writes) and len(dtypes) == 1:
        _other(graph, node, before, after)


def _other(
    graph: OrtGraph, node: MutableNode, before: Sequence[MutableNode], after: Sequence[MutableNode]
) -> None:
    nodes, result = [node, *before, *after], _parts(after[0])[1:]
    given = [part for dq in before for part in _parts(dq)]
    if node.kind in _SELECTING:
        is_exact = node.op.attrs.get("mode", "nearest") == "nearest" or node.kind != "Resize"
        if is_exact and all(_same_scale(graph, before[0], q) for q in after):
            inputs, number = [before[0].x, *node.inputs[1:]], node.number
            new = graph.fuse(nodes, node.op, inputs, [q.y for q in after])
            new.number = new.number if node.kind == "Split" else number
    elif before[0].x.dtype.bits == 8:
        inputs = [*result, *given] if node.kind == "Concat" else [*given, *result]
        graph.fuse(nodes, graph.op(f"ms.QLinear{node.kind}", **node.op.attrs), inputs)


def _product(
    graph: OrtGraph, node: MutableNode, before: Sequence[MutableNode], after: Sequence[MutableNode]
) -> None:
    x, weight, *bias = before
    if x.x.dtype != UINT8 and not (node.kind == "Gemm" and x.x.dtype == weight.x.dtype == INT8):
        return
    if weight.x.dtype.bits != 8 or any(q.y.dtype != x.x.dtype for q in after):
        return
    nodes, given, biases = [node, *before, *after], _parts(x) + _parts(weight), [b.x for b in bias]
    result = _parts(after[0])[1:] if after else []
    if node.kind == "Gemm":
        inputs = [*given, biases[0] if biases else None, *result]
        graph.fuse(
            nodes, graph.op("ms.QGemm", **node.op.attrs), inputs, (after or [node])[0].outputs
        )
    elif after:
        graph.fuse(
            nodes, graph.op(f"QLinear{node.kind}", **node.op.attrs), [*given, *result, *biases]
        )
    elif node.kind == "MatMul":
        inputs = [given[index] for index in (0, 3, 1, 4, 2, 5)]
        graph.fuse(nodes, graph.op("ms.MatMulIntegerToFloat"), inputs, node.outputs)


def _pack_weight(graph: OrtGraph, node: MutableNode) -> None:
    """A weight that is quantised in blocks is multiplied as it is."""
    dq = graph.producer(node.input(1), DQ)
    if not dq or graph.uses(dq.y) != 1 or any(t not in graph.constants for t in dq.reads):
        return
    sizes, block = fixed_sizes(graph, dq.x), dq.op.attrs.get("block_size", 0)
    is_by_rows = dq.op.attrs.get("axis", 1) == 0 and block >= 16 and block.bit_count() == 1
    if len(sizes) == 2 and is_by_rows and dq.x.dtype.bits <= 8 and dq.x.dtype.is_integer:
        attrs = {"K": sizes[0], "N": sizes[1], "bits": dq.x.dtype.bits, "block_size": block}
        op = graph.op("ms.MatMulNBits", **attrs, accuracy_level=_DEFAULT_ACCURACY_LEVEL)
        weights = [graph.weight(t, "packed", t.type.like(), [t, t]) for t in dq.reads]
        graph.fuse([node, dq], op, [node.x, *weights], node.outputs)


@graph_pass()
def use_channels_last(graph: OrtGraph) -> None:
    """Each QLinearConv is put between two transposes, most of which then cancel."""
    convolutions = [node for node in graph.order() if node.kind == "QLinearConv"]
    for node in convolutions:
        if (rank := graph.rank(node.x)) and node.y.type.known_shape:
            first = transposes.channels_first(rank)
            transposes.transpose_input(graph, node, 0, transposes.inverse(first))
            transposes.transpose_outputs(graph, node, first)
            graph.fuse(
                [node], graph.op("ms.QLinearConv", **node.op.attrs, channels_last=1), node.inputs
            )
    if convolutions:
        push_transposes.run(graph)
