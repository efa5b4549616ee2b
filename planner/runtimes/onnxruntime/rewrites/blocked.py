"""Convolutions in the blocked layout, NCHWc, whose channels are padded to the width of a vector.

A convolution gives a blocked result, and each node after it that can work on one does. A reorder
stands wherever a plain tensor meets a blocked one, and takes a buffer of its own:

    Conv, Relu, Softmax     becomes     ReorderInput, Conv with Relu, ReorderOutput, Softmax
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from liverange.ir.dtypes import FLOAT32
from liverange.ir.ops.base import replaced
from liverange.ir.passes import Pass
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.graph import CONSTANTS_LIFTED, OrtGraph, names
from liverange.runtimes.onnxruntime.known_shapes import is_fixed
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_FUSED_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid")
_ACTIVATIONS = (*_FUSED_ACTIVATIONS, "Gelu", "ms.Gelu", "ms.QuickGelu")
_CHANNEL_MULTIPLE = 4
_WINDOWS = names("Conv ms.FusedConv MaxPool AveragePool GlobalMaxPool GlobalAveragePool")

Lineage = tuple[tuple[Tensor, int], ...]
"""For the batch, the height and the width: where each size arose, and how often it was halved."""


@dataclass
class Blocked:
    """The blocked form of a tensor."""

    tensor: Tensor
    channels: int
    lineage: Lineage
    uses: int


def blocked_layout(block: int) -> Pass:
    def run(graph: OrtGraph) -> None:
        if block > 1 and any(graph.kinds[kind] for kind in _WINDOWS):
            _Layout(graph, block).run()

    return Pass("blocked_layout", run, requires=[CONSTANTS_LIFTED])


class _Layout:
    def __init__(self, graph: OrtGraph, block: int) -> None:
        self.graph, self.block = graph, block
        self.blocked: dict[Tensor, Blocked] = {}
        self.reordered: dict[Tensor, Tensor] = {}
        self.filters: dict[tuple[Tensor, TensorType], Tensor] = {}
        self.last_transpose: MutableNode | None = None

    def run(self) -> None:
        graph = self.graph
        rules: dict[str, Callable[[MutableNode], None]] = {
            **dict.fromkeys(("Conv", "ms.FusedConv"), self._convolution),
            **dict.fromkeys(("MaxPool", "AveragePool"), self._pool),
            **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), self._global_pool),
            **dict.fromkeys(("Add", "Sum"), self._elementwise),
            **dict.fromkeys(_ACTIVATIONS, self._activation),
            **dict.fromkeys(("Resize", "Upsample"), self._resize),
            **{"Mul": self._product, "Concat": self._concat, "Transpose": self._transpose},
            "BatchNormalization": self._batch_norm,
        }
        for node in graph.order():
            if node.kind in rules and len(node.writes) == 1 and _is_image(node.y):
                rules[node.kind](node)
        for plain, blocked in self.blocked.items():
            if graph.uses(plain):
                op = graph.op("nchwc.ReorderOutput", channels=blocked.channels)
                graph.add(op, [blocked.tensor], plain)

    def _padded(self, channels: int) -> int:
        return -(-channels // self.block) * self.block

    def _in_blocks(self, plain: Tensor, channels: int) -> Tensor:
        kind = plain.type.like(replaced(plain.shape, 1, self._padded(channels)))
        return self.graph.tensor(plain, "in blocks", kind)

    def _give_blocked(
        self, node: MutableNode, channels: int, lineage: Lineage | None = None
    ) -> None:
        """From now on the node makes the blocked form of its result."""
        plain = node.y
        tensor = self._in_blocks(plain, channels)
        lineage = lineage or ((plain, 0),) * 3
        self.blocked[plain] = Blocked(tensor, channels, lineage, self.graph.uses(plain))
        self.graph.set_output(node, 0, tensor)

    def _input(self, plain: Tensor, channels: int) -> Tensor:
        """The blocked form of a tensor, reordered if need be, and in one go with a transpose."""
        graph, transpose = self.graph, self.last_transpose
        if plain in self.blocked:
            return self.blocked[plain].tensor
        if plain not in self.reordered:
            tensor = self.reordered[plain] = self._in_blocks(plain, channels)
            if known := graph.shape(plain):
                graph.known[tensor] = (known[0], self._padded(channels), *known[2:])
            if transpose and transpose.y is plain:
                op = graph.op("nchwc.ReorderInput", channels_last=1)
                graph.fuse([transpose], op, [transpose.x], [tensor])
            else:
                graph.add(graph.op("nchwc.ReorderInput"), [plain], tensor)
        return self.reordered[plain]

    def _weight(self, plain: Tensor, *shape: int) -> Tensor:
        kind = plain.type.like(shape)
        if (plain, kind) not in self.filters:
            new = Tensor("", kind)
            self.filters[plain, kind] = self.graph.weight(
                plain, "in blocks", kind, [plain, new, new]
            )
        return self.filters[plain, kind]

    def _convolution(self, node: MutableNode) -> None:
        graph, (x, filters), bias, residual = (
            self.graph,
            node.reads[:2],
            node.input(2),
            node.input(3),
        )
        if any(t and t not in graph.constants for t in (filters, bias)) or not _is_image(x):
            return
        count, depth, *kernel = fixed_sizes(graph, filters)
        groups, attrs = node.op.attrs.get("group", 1), node.op.attrs
        reads_plain = groups == 1 and depth < self.block
        if groups > 1 and depth == 1 and count == groups:
            is_supported, attrs = (
                count % _CHANNEL_MULTIPLE == 0,
                attrs | {"group": self._padded(count)},
            )
        elif groups > 1:
            is_supported = depth % self.block == 0 and count % (groups * self.block) == 0
        else:
            is_supported = reads_plain or depth % _CHANNEL_MULTIPLE == 0
        if not is_supported or (residual and residual not in self.blocked):
            return
        wide = self._padded(depth) if groups == 1 and not reads_plain else depth
        inputs: list[Tensor | None] = [x, self._weight(filters, self._padded(count), wide, *kernel)]
        if bias or residual:
            is_padded = bias and count % self.block
            inputs.append(self._weight(bias, self._padded(count)) if bias and is_padded else bias)
        inputs += [self.blocked[residual].tensor] if residual else []
        new = graph.fuse([node], graph.op("nchwc.Conv", **attrs), inputs)
        if not reads_plain:
            graph.set_input(new, 0, self._input(x, depth * groups))
        self._give_blocked(new, count, None if reads_plain else self._lineage(node, kernel))

    def _pool(self, node: MutableNode) -> None:
        graph, shape = self.graph, self.graph.shape(node.x)
        channels = shape[1] if shape and len(shape) == 4 else None
        if isinstance(channels, int) and channels % self.block == 0 and _is_image(node.x):
            new = graph.fuse([node], graph.op(f"nchwc.{node.kind}", **node.op.attrs), node.inputs)
            graph.set_input(new, 0, self._input(node.x, channels))
            self._give_blocked(
                new, channels, self._lineage(node, node.op.attrs.get("kernel_shape"))
            )

    def _global_pool(self, node: MutableNode) -> None:
        if self._is_free(node):
            self._pool(node)

    def _is_free(self, node: MutableNode) -> bool:
        """Whether none of its inputs comes from a node that works in the plain layout."""
        return not any(tensor in self.graph.producers for tensor in node.reads)

    def _lineage(self, node: MutableNode, kernel: Any) -> Lineage | None:
        """A window that keeps a size or halves it leaves it comparable without knowing it."""
        if node.x not in self.blocked:
            return None
        attrs, (batch, *sizes) = node.op.attrs, self.blocked[node.x].lineage
        mode, lineage = attrs.get("auto_pad", "NOTSET"), [batch]
        pads = attrs.get("pads") or (0,) * 4 if mode == "NOTSET" else (0,) * 4
        for axis, (origin, halvings) in enumerate(sizes):
            stride, dilation = (
                (attrs.get(key) or (1, 1))[axis] for key in ("strides", "dilations")
            )
            is_same = kernel and (mode.startswith("SAME") or sum(pads[axis::2]) + 1 == kernel[axis])
            follows = is_same and dilation == 1 and stride <= 2
            lineage.append((origin, halvings + stride - 1) if follows else (node.y, 0))
        return tuple(lineage)

    def _operands(self, node: MutableNode) -> list[Blocked]:
        """The blocked forms of all its inputs, or nothing."""
        is_blocked = all(tensor in self.blocked for tensor in node.reads)
        return [self.blocked[tensor] for tensor in node.reads] if is_blocked else []

    def _open_convolution(self, operand: Blocked) -> MutableNode | None:
        """The convolution that makes it, if that can still take a sum or an activation."""
        conv = self.graph.producer(operand.tensor, "nchwc.Conv")
        return conv if conv and operand.uses == 1 and "activation" not in conv.op.attrs else None

    def _absorb(self, conv: MutableNode, node: MutableNode, operand: Blocked) -> None:
        self.graph.absorb(conv, node)
        self._give_blocked(conv, operand.channels, operand.lineage)

    def _elementwise(self, node: MutableNode) -> None:
        graph, operands = self.graph, self._operands(node)
        if len({operand.channels for operand in operands}) != 1:
            return
        if not all(self._is_alike(node.x, other) for other in node.reads[1:]):
            if node.kind != "Mul":
                self._broadcast(node, operands)
            return
        for own, other in (operands, operands[::-1]) if len(operands) == 2 else ():
            conv = self._open_convolution(own)
            if conv and node.kind != "Mul" and len(conv.inputs) < 4:
                graph.set_input(conv, 3, other.tensor)
                self._absorb(conv, node, own)
                return
        graph.set_inputs(node, [operand.tensor for operand in operands])
        self._give_blocked(node, operands[0].channels, operands[0].lineage)

    def _is_alike(self, a: Tensor, b: Tensor) -> bool:
        first, second = (self.graph.shape(tensor) or (None,) * 4 for tensor in (a, b))
        lineages = zip((0, 2, 3), self.blocked[a].lineage, self.blocked[b].lineage)
        return all(
            ours == theirs or (first[axis] is not None and first[axis] == second[axis])
            for axis, ours, theirs in lineages
        )

    def _broadcast(self, node: MutableNode, operands: list[Blocked]) -> None:
        """A sum of sizes that may differ is done on views with the block as an axis of its own."""
        graph, plain, channels = self.graph, node.y, operands[0].channels

        def view(like: Tensor) -> Tensor:
            batch, _, *sizes = like.shape
            shape = (batch, self._padded(channels) // self.block, *sizes, self.block)
            return graph.tensor(like, "by block", like.type.like(shape))

        views = [view(tensor) for tensor in node.reads]
        for operand, tensor in zip(operands, views):
            shape = graph.vector(tensor, "shape", [0, -1, 0, 0, self.block])
            graph.add(graph.op("Reshape"), [operand.tensor, shape], tensor)
        graph.set_inputs(node, views)
        graph.set_output(node, 0, view(plain))
        shape = graph.vector(plain, "shape", [0, -1, 0, 0])
        self._give_blocked(graph.add(graph.op("Reshape"), [node.y, shape], plain), channels)

    def _hard_swish(self, node: MutableNode) -> bool:
        graph = self.graph
        for x, gate in (operands, operands[::-1]) if (operands := self._operands(node)) else ():
            conv, hard = (
                graph.producer(x.tensor, "nchwc.Conv"),
                graph.producer(gate.tensor, "HardSigmoid"),
            )
            if not conv or not hard or hard.x is not x.tensor or (x.uses, gate.uses) != (2, 1):
                continue
            slope, middle = hard.op.attrs.get("alpha", 0.2), hard.op.attrs.get("beta", 0.5)
            if (round(slope * 6, 4), middle) == (1, 0.5) and "activation" not in conv.op.attrs:
                graph.set_attrs(conv, activation="HardSwish")
                graph.absorb(conv, hard)
                self._absorb(conv, node, x)
                return True
        return False

    def _product(self, node: MutableNode) -> None:
        if self._hard_swish(node):
            return
        self._elementwise(node)
        for x, scale in (node.reads, node.reads[::-1]):
            channels = self.blocked[x].channels if x in self.blocked else None
            shapes = (channels, 1, 1), (1, channels, 1, 1)
            if scale in self.graph.constants and self.graph.shape(scale) in shapes:
                self._by_channel(node, self.blocked[x], scale)

    def _batch_norm(self, node: MutableNode) -> None:
        if node.x in self.blocked and all(t in self.graph.constants for t in node.reads[1:]):
            self._by_channel(node, self.blocked[node.x], *node.reads[1:3])

    def _by_channel(self, node: MutableNode, x: Blocked, scale: Tensor, *bias: Tensor) -> None:
        """A scale for each channel is a depthwise convolution."""
        count = self._padded(x.channels)
        weights = [self._weight(scale, count, 1, 1, 1), *(self._weight(b, count) for b in bias)]
        new = self.graph.fuse(
            [node], self.graph.op("nchwc.Conv", group=count), [x.tensor, *weights]
        )
        self._give_blocked(new, x.channels, x.lineage)

    def _activation(self, node: MutableNode) -> None:
        for operand in self._operands(node):
            conv = self._open_convolution(operand)
            if conv and node.kind in _FUSED_ACTIVATIONS:
                self.graph.set_attrs(conv, activation=node.kind)
                self._absorb(conv, node, operand)
            else:
                self.graph.set_inputs(node, [operand.tensor])
                self._give_blocked(node, operand.channels, operand.lineage)

    def _concat(self, node: MutableNode) -> None:
        operands = self._operands(node)
        channels = [operand.channels for operand in operands]
        if (
            operands
            and node.op.attrs.get("axis") == 1
            and not any(c % self.block for c in channels)
        ):
            self.graph.set_inputs(node, [operand.tensor for operand in operands])
            self._give_blocked(node, sum(channels), operands[0].lineage)

    def _transpose(self, node: MutableNode) -> None:
        graph, perm = self.graph, node.op.attrs.get("perm")
        if perm == _TO_CHANNELS_FIRST and graph.uses(node.y) == 1:
            self.last_transpose = node
        elif perm == _TO_CHANNELS_LAST and (x := self.blocked.get(node.x)):
            op = graph.op("nchwc.ReorderOutput", channels=x.channels, channels_last=1)
            graph.fuse([node], op, [x.tensor])

    def _resize(self, node: MutableNode) -> None:
        x = self.blocked.get(node.x)
        scales = self._whole_scales(node) if x and _is_plain_resize(node) else None
        if x and scales and scales[:2] == (1, 1):
            new = self.graph.fuse(
                [node], self.graph.op("nchwc.Upsample", scales=scales), [x.tensor]
            )
            self._give_blocked(new, x.channels)

    def _whole_scales(self, node: MutableNode) -> tuple[int, ...] | None:
        graph = self.graph
        scales = graph.values(node.input(2 if len(node.inputs) > 2 else 1))
        if (sizes := graph.values(node.input(3))) and is_fixed(graph.shape(node.x)):
            scales = tuple(new / (old or 1) for new, old in zip(sizes, fixed_sizes(graph, node.x)))
        is_whole = scales and len(scales) == 4 and all(s >= 1 and s % 1 == 0 for s in scales)
        return tuple(map(int, scales or ())) if is_whole else None


def _is_image(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT32 and len(tensor.type.known_shape or ()) == 4


def _is_plain_resize(node: MutableNode) -> bool:
    attrs = node.op.attrs
    mode = attrs.get("mode", "nearest")
    if len(node.inputs) <= 2:
        return mode in ("nearest", "linear")
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        return coordinates == "asymmetric" and attrs.get("nearest_mode") == "floor"
    return mode == "linear" and coordinates in ("asymmetric", "align_corners", "half_pixel")
