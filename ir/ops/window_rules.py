"""The axes that operators carry through a window: convolutions, pools, resizes, pads and crops."""

from collections.abc import Sequence

from liverange.ir.graph import Node
from liverange.ir.ops import convolution, pooling, resampling
from liverange.ir.ops.axes import Along, Dependence, axis_rule, shape_operand
from liverange.ir.ops.base import normal_axis
from liverange.ir.ops.slicing import Slice
from liverange.ir.ops.windows import Spatial, Window
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import TensorType, Undetermined

_TO_THE_END = 2**31 - 1
_EXACTLY_REPEATING = {
    ("asymmetric", "floor"),
    *((grid, "round_prefer_floor") for grid in ("half_pixel", "pytorch_half_pixel")),
}
"""The coordinates and roundings with which `nearest` repeats each element and reads no other."""
_SHIFTABLE_GRIDS = ("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


def _number(size: Dim | None) -> int:
    if not isinstance(size, int):
        raise Undetermined
    return size


def _operand(node: Node, index: int) -> TensorType | None:
    tensor = node.inputs[index] if index < len(node.inputs) else None
    return tensor.type if tensor else None


def _channel_axis(op: Spatial, node: Node) -> int:
    return node.reads[0].type.rank - 1 if op.channels_last else 1


def _window(op: Spatial, kernel: Sequence[Dim], axis: int) -> Window:
    return op.windows(kernel, len(kernel))[axis - (1 if op.channels_last else 2)]


def _sliding(op: Spatial, node: Node, kernel: Sequence[Dim], axis: int) -> Dependence:
    window = _window(op, kernel, axis)
    reach, stride = _number(window.reach), window.stride
    if not op.pads_to_same:
        is_padding = min(_number(window.before), _number(window.after)) >= 0
        return {0: Along(axis, reach, stride, _number(window.before))} if is_padding else None
    if reach + 1 < stride:  # Runtimes differ on padding that would be negative.
        return None
    # The padding depends on the size's remainder, so an open size may have any of several.
    size = node.reads[0].shape[axis]
    remainders = [-size % stride] if isinstance(size, int) else range(stride)
    odd = op.attrs["auto_pad"] == "SAME_LOWER"
    before = [(max(reach - stride + remainder, 0) + odd) // 2 for remainder in remainders]
    return {0: Along(axis, reach + max(before) - min(before), stride, max(before))}


@axis_rule.register
def _convolution(op: convolution.Conv, node: Node, axis: int) -> Dependence:
    if isinstance(op, convolution.DeformConv) or axis == _channel_axis(op, node):
        return None
    if any(tensor.type.rank > 1 for tensor in node.reads[3:]):  # It adds a residual of its own.
        return None
    kernel = op.filters(op.pick(node.inputs)[1].type)[2]
    return _sliding(op, node, kernel, axis) if axis else {0: Along(0)}


@axis_rule.register
def _transposed_convolution(op: convolution.ConvTranspose, node: Node, axis: int) -> Dependence:
    if axis == 0:
        return {0: Along(0)}
    is_open = op.pads_to_same or op.attrs.get("output_shape") or op.domain == "com.microsoft"
    if is_open or axis == _channel_axis(op, node):
        return None
    window = _window(op, op.pick(node.inputs)[1].shape[2:], axis)
    overlap = _number(window.reach) - window.stride
    if overlap < 0:
        return None
    reach = max(overlap, _number(window.after)) + 1
    return {0: Along(axis, reach, 1, overlap - _number(window.before), window.stride)}


@axis_rule.register
def _pool(op: pooling.Pool, node: Node, axis: int) -> Dependence:
    if len(node.writes) > 1 or op.name == "MaxpoolWithMask":  # Indices count from the start.
        return None
    if axis in (0, _channel_axis(op, node)):
        return {0: Along(axis)}
    if op.pads_to_same and max(op.attrs.get("dilations") or (1,)) > 1:
        return None
    return _sliding(op, node, op.attrs["kernel_shape"], axis)


@axis_rule.register
def _global_pool(op: pooling.GlobalPool, node: Node, axis: int) -> Dependence:
    return {0: Along(axis)} if axis in (0, _channel_axis(op, node)) else None


@axis_rule.register
def _resize(op: resampling.Resize, node: Node, axis: int) -> Dependence:
    """Only whole factors, on a grid that does not depend on the image's size."""
    grid = op.attrs.get("coordinate_transformation_mode", "half_pixel")
    is_stretched = op.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if op.opset < 11 or op.name != "Resize" or op.attrs.get("axes") or not is_stretched:
        return None
    factor = _resize_factor(node, axis)
    if factor is None or grid == "tf_crop_and_resize":
        return None
    if factor == 1 and grid != "tf_half_pixel_for_nn":
        return {0: Along(axis)}
    if grid not in _SHIFTABLE_GRIDS:
        return None
    mode, rounding = op.attrs.get("mode", "nearest"), op.attrs.get("nearest_mode")
    if mode == "nearest" and (grid, rounding or "round_prefer_floor") in _EXACTLY_REPEATING:
        return {0: Along(axis, spread=factor)}
    margin = factor * (2 if mode == "cubic" else 1)
    return {0: Along(axis, 2 * margin + 1, 1, margin, factor)}


def _resize_factor(node: Node, axis: int) -> int | None:
    factor: object
    if shape_operand(node) is not None:
        factor = dims.exact_quotient(node.writes[0].shape[axis], node.reads[0].shape[axis])
    else:
        scales = _operand(node, 2)
        factor = scales.sizes()[axis] if scales else None
    return factor if isinstance(factor, int) and factor >= 1 else None


@axis_rule.register
def _pad(op: resampling.Pad, node: Node, axis: int) -> Dependence:
    rank, chosen = node.reads[0].type.rank, _operand(node, 3)
    axes = [normal_axis(each, rank) for each in (chosen.ints() if chosen else range(rank))]
    if axis not in axes:
        return {0: Along(axis)}
    pads = op.sizes("pads", _operand(node, 1)) or ()
    if len(pads) != 2 * len(axes):
        return None
    before, after = (_number(pads[axes.index(axis) + side]) for side in (0, len(axes)))
    mode = op.attrs.get("mode", "constant")
    if before == after == 0:
        return {0: Along(axis)}
    if mode == "constant":
        return {0: Along(axis, 1 + max(-after, 0), 1, before)}
    if mode == "wrap" or min(before, after) < 0:
        return None
    margin = 2 * max(before, after)  # A mirrored element comes from so far away.
    return {0: Along(axis, 2 * margin + 1, 1, margin)}


@axis_rule.register
def _slice(op: Slice, node: Node, axis: int) -> Dependence:
    """An axis that it leaves whole, or crops by fixed numbers at its ends."""
    starts = op.sizes("starts", _operand(node, 1)) or ()
    chosen = op.ints("axes", _operand(node, 3)) or range(len(starts))
    axes = [normal_axis(each, node.reads[0].type.rank) for each in chosen]
    if axis not in axes:
        return {0: Along(axis)}
    place = axes.index(axis)
    start, end = _number(starts[place]), (op.sizes("ends", _operand(node, 2)) or ())[place]
    steps = op.sizes("steps", _operand(node, 4))
    if start < 0 or end is None or (steps and steps[place] != 1):
        return None
    if dims.less_equal(_TO_THE_END, end) or dims.less_equal(node.reads[0].shape[axis], end):
        return {0: Along(axis, before=-start)}
    return {0: Along(axis, 1 - end, 1, -start)} if isinstance(end, int) and end < 0 else None


@axis_rule.register
def _tile(op: resampling.Tile, node: Node, axis: int) -> Dependence:
    is_kept = len(node.reads) == 2 and node.reads[1].type.sizes()[axis] == 1
    return {0: Along(axis)} if is_kept else None


@axis_rule.register(resampling.DepthToSpace)
@axis_rule.register(resampling.SpaceToDepth)
def _shuffle(op: Spatial, node: Node, axis: int) -> Dependence:
    block = op.attrs["blocksize"] if axis else 1
    if axis == _channel_axis(op, node):
        return None
    is_larger = isinstance(op, resampling.DepthToSpace)
    return {0: Along(axis, spread=block) if is_larger else Along(axis, block, block)}
