"""The graph that a default session runs: its passes, in the order that it makes them.

The order matters. Each new node takes the next number, and the numbers decide which of two branches
runs first. A session's log lists its passes when `log_severity_level` is 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from liverange.analysis.rewritten import Rewritten
from liverange.frontends.onnx.frames import Subgraph
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.values import text
from liverange.ir.dtypes import FLOAT16
from liverange.ir.graph import Graph
from liverange.ir.tensors import Role, Tensor
from liverange.runtimes.onnxruntime import casts
from liverange.runtimes.onnxruntime.draft import Draft, Step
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
from liverange.runtimes.onnxruntime.rewrites.blocked import use_blocked_layout
from liverange.runtimes.onnxruntime.rewrites.definitions import expand_definitions
from liverange.runtimes.onnxruntime.rewrites.quantised import push_transposes
from liverange.runtimes.onnxruntime.rewrites.rules import Pass, sweep

_MOST_ROUNDS = 10
_FIRST_IR_WITH_DEFAULT_INPUTS = 4
_ONLY_IN_FIRST_ROUND = (trimming.share_constants, push_transposes)


def optimised(graph: Graph, block: int) -> Graph:
    """The graph itself if it is a program that ONNX cannot express, such as a training step."""
    is_program = any(n.phase or n.holds or n.after or n.overwrites is not None for n in graph.nodes)
    if is_program or graph.blocks.names or isinstance(graph, Rewritten):
        return graph
    protos = [graph.origin.model.graph] if isinstance(graph.origin, OnnxOrigin) else []
    drafts = _optimise(Draft(graph, _constants(graph), protos), block)
    pack_weights(drafts)
    return drafts[0].finished(folds=True)


def _optimise(draft: Draft, block: int) -> list[Draft]:
    """Returns it, and the drafts of the subgraphs within it."""
    _run(draft, [trimming.lift_constants, sweep(quantised.give_each_reader_its_own)])
    _repeat(draft, _basic(draft.opset))
    _run(draft, [expand_definitions])
    draft.without_kernel = casts.without_kernel(draft)
    later = _extended(draft.opset), _layouts(block)
    for passes in later:
        _repeat(draft, passes)
    _run(draft, [casts.widen, casts.join_casts])
    if _run(draft, [casts.widen_weights]):
        for passes in later:
            _repeat(draft, passes)
    inner = [
        each
        for step in list(draft.steps)
        if step.node.bodies
        for each in _optimise_bodies(draft, step, block)
    ]
    draft.settle()
    return [draft, *inner]


def _optimise_bodies(outer: Draft, step: Step, block: int) -> list[Draft]:
    """A loop has a body for each shape that its trips take, and the runtime only one for all."""
    subgraphs = [value for value in step.op.attrs.values() if isinstance(value, Subgraph)]
    drafts: list[Draft] = []
    bodies, needed = [], set[Tensor]()
    for index, body in enumerate(step.node.bodies):
        protos = [each.proto for each in subgraphs if body.name.startswith(each.name)]
        draft = _body_draft(outer, step, body, protos)
        is_repeat = index > 0 and len(subgraphs) == 1
        draft.history = [] if is_repeat else outer.history
        within = _optimise(draft, block)
        drafts += [] if is_repeat else within
        bodies.append(draft.finished(folds=True))
        needed.update(filter(draft.uses, draft.borrowed))
        needed.update(t for t in step.reads if t not in draft.borrowed and t not in outer.constants)
    own = len(step.inputs) - step.op.attrs.get("captures", 0)
    outer.set_inputs(
        step, [t if i < own or t in needed else None for i, t in enumerate(step.inputs)]
    )
    step.node = replace(step.node, bodies=tuple(bodies))
    return drafts


def _body_draft(outer: Draft, step: Step, body: Graph, protos: Sequence[Any]) -> Draft:
    """A body's weights and all that it captures are inputs of its node, found here by name."""
    own = len(step.inputs) - step.op.attrs.get("captures", 0)
    pairs = list(zip(step.node.inputs, step.inputs))[own:]
    by_name = {old.name: new for old, new in pairs if old and new}
    stems = [
        each.name
        for each in step.op.attrs.values()
        if isinstance(each, Subgraph) and each.proto in protos
    ]
    draft = Draft(body, (), protos)
    for tensor in body.inputs:
        names = [f"{stem}/{tensor.name.lstrip('/')}" for stem in stems] + [tensor.name]
        source = next((by_name[name] for name in names if name in by_name), None)
        if source in outer.constants and source and tensor not in draft.outputs:
            draft.borrow(tensor, source)
        elif source:
            draft.known[tensor] = outer.shape(source)
    return draft


def with_casts(graph: Graph) -> Graph:
    """Only the casts around the nodes that have no float16 kernel."""
    if not any(kind.dtype == FLOAT16 for kind in graph.types):
        return graph
    draft = Draft(graph, ())
    if not _run(draft, [casts.widen]):
        return graph
    casts.join_casts(draft)
    return draft.finished(folds=False)


def _constants(graph: Graph) -> list[Tensor]:
    """A weight that the file also lists as an input may be overridden, so nothing is made of it."""
    model = graph.origin.model if isinstance(graph.origin, OnnxOrigin) else None
    is_new = model and model.ir_version >= _FIRST_IR_WITH_DEFAULT_INPUTS
    inputs = {text(value.name) for value in model.graph.input} if model and is_new else ()
    return [t for t in graph.resident if t.role is Role.WEIGHT and t.name not in inputs]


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
        sweep(quantised.drop_relu_before_rounding, products.fuse_transposes_of_gemm),
        push_transposes,
        sweep(quantised.make_unsigned),
        sweep(quantised.work_on_bytes),
        sweep(products.fuse_activation_of_gemm),
        sweep(products.fuse_integer_product),
        sweep(products.fuse_dynamic_quantisation),
        sweep(convolutions.fuse_activation),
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
        sweep(products.fuse_bias_of_packed),
    ]


def _layouts(block: int) -> list[Pass]:
    blocked = partial(use_blocked_layout, block=block)
    return [blocked, quantised.use_channels_last, sweep(convolutions.fuse_sum)]


def _spelled_out(opset: int, in_onnx: bool) -> list[Pass]:
    """The first level makes only operators that the model's opset has."""
    rules = (
        (activations.fuse_gelu, activations.FIRST_OPSET_OF_GELU),
        (norms.fuse_layer_norm, norms.FIRST_OPSET_OF_LAYER_NORM),
    )
    return [sweep(rule) for rule, since in rules if (opset >= since) == in_onnx]


def _repeat(draft: Draft, passes: Sequence[Pass]) -> None:
    for _ in range(_MOST_ROUNDS):
        if not _run(draft, passes):
            return
        passes = [each for each in passes if each not in _ONLY_IN_FIRST_ROUND]


def _run(draft: Draft, passes: Sequence[Pass]) -> bool:
    """Whether anything changed."""
    start = draft.changes
    for each in passes:
        each(draft)
        draft.settle()
    return draft.changes != start
