"""Brings a model into the form that loops can be written in: no local functions, and opset 13."""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir
from onnx import helper, version_converter

from liverange.frontends.onnx.order import entries, in_order
from liverange.frontends.onnx.save import put_in_order
from liverange.ir.ops.base import find_op
from liverange.ir.tensors import MAX_VALUES
from liverange.support.errors import GraphError

LOOP_OPSET = 13
"""The first in which a Loop carries a sequence."""
_LOOP_IR_VERSION = 7
_FIRST_IR_WITH_DEFAULT_INPUTS = 4
_FIRST_OPSET_OF_RESIZE_MODES = 11


def opset_of(model: onnx.ModelProto) -> int:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def prepare(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model is changed, and may be returned. With or without its weights, the names agree."""
    _sort(model.graph)
    if model.functions:
        model = _inlined(model)
    if not opset_of(model):
        model.opset_import.append(helper.make_opsetid("", LOOP_OPSET))
    if opset_of(model) < LOOP_OPSET:
        _raise_opset(model)
    if model.ir_version < _FIRST_IR_WITH_DEFAULT_INPUTS:
        # Such a file had to list its weights as inputs. A newer one says by that that they vary.
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _LOOP_IR_VERSION)
    return model


def serialised(edited: ir.Model, original: onnx.ModelProto) -> onnx.ModelProto:
    """With the original's inputs and outputs, and what onnx-ir does not keep."""
    model: onnx.ModelProto = ir.to_proto(edited)
    for field in ("input", "output", "sparse_initializer"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(original.graph, field))
    model.training_info.extend(original.training_info)
    return model


def _sort(graph: onnx.GraphProto) -> None:
    defined = {value.name: None for value in (*graph.input, *graph.initializer)}
    defined.update((sparse.values.name, None) for sparse in graph.sparse_initializer)
    order = []
    for entry in in_order(entries(graph.node), defined):
        defined.update(dict.fromkeys(entry.outputs))
        order.append(entry.index)
    put_in_order(graph, order)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnx_ir.passes.common import InlinePass

    edited = ir.from_proto(model)
    InlinePass(lambda function: find_op(function.name, function.domain) is None)(edited)
    return serialised(edited, model)


def _raise_opset(model: onnx.ModelProto) -> None:
    """ONNX's converter is shown the nodes alone, since it copies all that it is given."""
    graph, old = model.graph, opset_of(model)
    small = [
        t for t in graph.initializer if math.prod(t.dims) <= MAX_VALUES and not t.data_location
    ]
    inputs = {
        t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in graph.initializer
    }
    inputs.update((value.name, value) for value in graph.input)
    outline = helper.make_model(
        helper.make_graph(graph.node, "outline", list(inputs.values()), graph.output, small),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, _FIRST_IR_WITH_DEFAULT_INPUTS),
    )
    try:
        converted = version_converter.convert_version(outline, LOOP_OPSET)
    except (
        RuntimeError,
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = str(error).rpartition("failed: ")[2].strip().rstrip(".")
        raise GraphError(
            f"a Loop needs opset {LOOP_OPSET}, and the model cannot be raised from {old}: {cause}. "
            f"Export it with opset {LOOP_OPSET} or later."
        ) from None
    del graph.node[:]
    graph.node.extend(converted.graph.node)
    graph.initializer.extend(t for t in converted.graph.initializer if t.name not in inputs)
    for each in model.opset_import:
        if each.domain in ("", "ai.onnx"):
            each.version = LOOP_OPSET
    if old < _FIRST_OPSET_OF_RESIZE_MODES:
        _keep_old_resizing(graph)


def _keep_old_resizing(graph: onnx.GraphProto) -> None:
    """The converter leaves a Resize to the newer defaults, which sample other points."""
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in graph.node:
        given = {attribute.name for attribute in node.attribute}
        if node.op_type == "Resize" and not node.domain:
            missing = (item for item in modes.items() if item[0] not in given)
            node.attribute.extend(helper.make_attribute(*item) for item in missing)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _keep_old_resizing(attribute.g)
