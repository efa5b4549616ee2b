"""Holds the rules of operators against onnxruntime: one symbolic import, many bindings."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from liverange.frontends.onnx.importer import load_onnx
from liverange.ir.symbolic.dims import Substitution
from liverange.support.errors import ShapeError

# Ones, odd sizes, sizes below a stride, and sizes that everything divides.
BINDINGS = [
    {"b": b, "n": n, "m": m}
    for b, n, m in [(1, 1, 1), (2, 2, 3), (3, 7, 2), (1, 5, 5), (2, 12, 24), (1, 17, 10)]
]
DOMAINS = ["com.microsoft", "com.microsoft.nchwc", "ai.onnx.ml"]
REFUSALS = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def node_model(op, *inputs, outputs=1, opset=21, **attrs):
    """One node. A string such as `"float[b,3,n]"` is a graph input, and an array is a weight."""
    domain, _, op = op.rpartition(".")
    names = ["" if given is None else f"x{i}" for i, given in enumerate(inputs)]
    declared = ", ".join(f"{x} {name}" for name, x in zip(names, inputs) if isinstance(x, str))
    model = text_model(f"({declared})", "", opset)
    for name, given in zip(names, inputs):
        if isinstance(given, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{i}" if i in wanted else "" for i in range(max(wanted) + 1)]
    model.graph.node.append(helper.make_node(op, names, results, domain=domain, **attrs))
    return model


def text_model(inputs, nodes, opset=21):
    """From ONNX's textual syntax. A scalar's type is written without brackets."""
    model = onnx.parser.parse_model(f"<ir_version: 10> g {inputs} => () {{ {nodes} }}")
    model.opset_import.append(helper.make_opsetid("", opset))
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in DOMAINS)
    model.opset_import[-1].version = 3
    return model


def session_of(model, level="ORT_DISABLE_ALL", save_as=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_reuse = False
    if save_as:
        options.optimized_model_filepath = str(save_as)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _feeds(model, dims):
    """Random floats of both signs, and integers and booleans that are 0 or 1."""
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dims[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        drawn = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(drawn).astype(str if dtype.kind == "O" else dtype)
    return feeds


def at_bounds(size):
    """A size with all that data decides at its upper bound, or None if a part has none."""
    while not isinstance(size, int) and (open_ := [s for s in size.symbols if s.unknown]):
        if any(symbol.unknown.bound is None for symbol in open_):
            return None
        size = Substitution({symbol.name: symbol.unknown.bound for symbol in open_})(size)
    return size


def _expect_tensor(kind, array, size, exact, where):
    assert kind.dtype.name == array.dtype.name.replace("object", "string"), where
    assert len(kind.shape) == array.ndim, where
    for dim, real in zip(kind.shape, array.shape):
        if exact or isinstance(size(dim), int):
            assert size(dim) == real, f"{where}: {array.shape}"
        elif (bound := at_bounds(dim)) is not None:
            assert real <= size(bound), f"{where}: {array.shape}"
    for element, real in zip(kind.value or (), array.ravel()):
        if element is not None and kind.dtype.kind != "float":
            assert size(element) == real, f"{where}: {kind.value} for {array}"


def _expect_like(tensor, result, size, exact, dims):
    where = f"{tensor} at {dims}"
    if tensor.type.members is None:
        return _expect_tensor(tensor.type, result, size, exact, where)
    members = [kind for kind, count in tensor.type.members for _ in range(size(count))]
    assert len(members) == len(result), where
    for kind, array in zip(members, result):
        _expect_tensor(kind, array, size, exact, where)


def expect_like_runtime(model, bindings=BINDINGS, exact=True, may_allow_more=False):
    """Every tensor is as onnxruntime makes it, and a binding is refused where it refuses it."""
    graph = load_onnx(model)
    graph.verify()
    tensors = [tensor for node in graph.nodes for tensor in node.writes]
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:], exposed.graph.value_info[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in tensors)
    session, runs = session_of(exposed), 0
    for dims in bindings:
        size = Substitution(dims)
        unmet = [r for r in graph.constraints if all(_is_nonzero(size(z)) for z in r.zeros)]
        try:
            results = session.run(None, _feeds(model, dims))
        except REFUSALS as refusal:
            assert unmet or may_allow_more, f"allowed at {dims}, but: {refusal}"
            continue
        assert not unmet, f"refused at {dims}: {unmet[0].reason}"
        runs += 1
        for tensor, result in zip(tensors, results, strict=True):
            _expect_like(tensor, result, size, exact, dims)
    assert runs, "onnxruntime ran at no binding"
    return graph


def _is_nonzero(size):
    return isinstance(size, int) and size != 0


def check(op, *inputs, bindings=BINDINGS, exact=True, may_allow_more=False, **options):
    """One node against onnxruntime. Its work must be countable too."""
    model = node_model(op, *inputs, **options)
    graph = expect_like_runtime(model, bindings, exact, may_allow_more)
    node = graph.nodes[0]
    assert type(node.op).__module__.startswith("liverange.ir"), "no rule of ours"
    if exact and all(tensor.type.known_shape is not None for tensor in node.writes):
        node.op.flops(node)
    return graph


def inferred(op, *inputs, **options):
    """The types of one node's outputs as text, for an operator that onnxruntime cannot run."""
    node = load_onnx(node_model(op, *inputs, **options)).nodes[0]
    return [str(tensor.type) for tensor in node.writes]


def conflict(op, *inputs, **options):
    """The reason for which a node is refused."""
    try:
        load_onnx(node_model(op, *inputs, **options))
    except ShapeError as error:
        return re.search(r"\): (.*)\. Its inputs", str(error))[1]
    raise AssertionError(f"{op} was accepted")


def flops(op, *inputs, **options):
    node = load_onnx(node_model(op, *inputs, **options)).nodes[0]
    return node.op.flops(node)


def case(op, *inputs, **options):
    """A parameter for a test that calls `check(op, *inputs, **options)` or its like."""

    return pytest.param(op, inputs, options, id=op)
