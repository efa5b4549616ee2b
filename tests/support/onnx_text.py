"""Models written in ONNX's textual syntax, and their shapes beside onnxruntime's."""

import numpy as np
import onnx
import onnxruntime

from liverange.frontends.onnx.importer import load_onnx
from liverange.ir.symbolic.dims import Substitution


def model_of(text, opset=18):
    opsets = f'"" : {opset}, "local" : 1, "com.example" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")


def graph_of(text, opset=18, **options):
    return load_onnx(model_of(text, opset), **options)


def tensors_of(graph):
    return {tensor.name: tensor for tensor in graph.tensors()}


def output_shapes(graph, dims):
    """Each output's shape at these dimensions; for a sequence, a list of shapes."""
    size = Substitution(dims)

    def shape(kind):
        if kind.members is None:
            return tuple(map(size, kind.shape))
        return [shape(member) for member, count in kind.members for _ in range(size(count))]

    return [shape(tensor.type) for tensor in graph.outputs]


def runtime_shapes(model, dims, **feeds):
    """The same from a run, on inputs of ones unless they are given."""
    for value in model.graph.input:
        if value.name not in feeds:
            kind = value.type.tensor_type
            shape = [dims[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds[value.name] = np.ones(shape, dtype)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = session.run(None, feeds)
    return [[x.shape for x in r] if isinstance(r, list) else r.shape for r in results]


def assert_like_runtime(text, *bindings, opset=18):
    """One symbolic import gives onnxruntime's output shapes at every binding."""
    model = model_of(text, opset)
    graph = load_onnx(model)
    graph.verify()
    for dims in bindings or ({},):
        assert output_shapes(graph, dims) == runtime_shapes(model, dims), dims
    return graph
