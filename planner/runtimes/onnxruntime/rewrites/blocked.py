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
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import is_fixed
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_FUSED_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid")
_ACTIVATIONS = (*_FUSED_ACTIVATIONS, "Gelu", "ms.Gelu", "ms.QuickGelu")
_CHANNEL_MULTIPLE = 4

Lineage = tuple[tuple[Tensor, int], ...]
"""For the batch, the height and the width: where each size arose, and how often it was halved."""


@dataclass
class Blocked:
    """The blocked form of a tensor."""

    tensor: Tensor
    channels: int
    lineage: Lineage
    uses: int


def use_blocked_layout(draft: Draft, block: int) -> None:
    if block > 1 and any(
        draft.kinds[kind]
        for kind in (
            "Conv",
            "ms.FusedConv",
            "MaxPool",
            "AveragePool",
            "GlobalMaxPool",
            "GlobalAveragePool",
        )
    ):
        _Layout(draft, block).run()


class _Layout:
    def __init__(self, draft: Draft, block: int) -> None:
        self.draft, self.block = draft, block
        self.blocked: dict[Tensor, Blocked] = {}
        self.reordered: dict[Tensor, Tensor] = {}
        self.filters: dict[tuple[Tensor, TensorType], Tensor] = {}
        self.last_transpose: Step | None = None

    def run(self) -> None:
        draft = self.draft
        rules: dict[str, Callable[[Step], None]] = {
            **dict.fromkeys(("Conv", "ms.FusedConv"), self._convolution),
            **dict.fromkeys(("MaxPool", "AveragePool"), self._pool),
            **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), self._global_pool),
            **dict.fromkeys(("Add", "Sum"), self._elementwise),
            **dict.fromkeys(_ACTIVATIONS, self._activation),
            **dict.fromkeys(("Resize", "Upsample"), self._resize),
            **{"Mul": self._product, "Concat": self._concat, "Transpose": self._transpose},
            "BatchNormalization": self._batch_norm,
        }
        for step in draft.order():
            if step.kind in rules and len(step.writes) == 1 and _is_image(step.y):
                rules[step.kind](step)
        for plain, blocked in self.blocked.items():
            if draft.uses(plain):
                op = draft.op("nchwc.ReorderOutput", channels=blocked.channels)
                draft.add(op, [blocked.tensor], plain)

    def _padded(self, channels: int) -> int:
        return -(-channels // self.block) * self.block

    def _in_blocks(self, plain: Tensor, channels: int) -> Tensor:
        kind = plain.type.like(replaced(plain.shape, 1, self._padded(channels)))
        return self.draft.tensor(plain, "in blocks", kind)

    def _give_blocked(self, step: Step, channels: int, lineage: Lineage | None = None) -> None:
        """From now on the step makes the blocked form of its result."""
        plain = step.y
        tensor = self._in_blocks(plain, channels)
        lineage = lineage or ((plain, 0),) * 3
        self.blocked[plain] = Blocked(tensor, channels, lineage, self.draft.uses(plain))
        self.draft.set_output(step, 0, tensor)

    def _input(self, plain: Tensor, channels: int) -> Tensor:
        """The blocked form of a tensor, reordered if need be, and in one go with a transpose."""
        draft, turn = self.draft, self.last_transpose
        if plain in self.blocked:
            return self.blocked[plain].tensor
        if plain not in self.reordered:
            tensor = self.reordered[plain] = self._in_blocks(plain, channels)
            if known := draft.shape(plain):
                draft.known[tensor] = (known[0], self._padded(channels), *known[2:])
            if turn and turn.y is plain:
                op = draft.op("nchwc.ReorderInput", channels_last=1)
                draft.fuse([turn], op, [turn.x], [tensor])
            else:
                draft.add(draft.op("nchwc.ReorderInput"), [plain], tensor)
        return self.reordered[plain]

    def _weight(self, plain: Tensor, *shape: int) -> Tensor:
        kind = plain.type.like(shape)
        if (plain, kind) not in self.filters:
            new = Tensor("", kind)
            self.filters[plain, kind] = self.draft.weight(
                plain, "in blocks", kind, [plain, new, new]
            )
        return self.filters[plain, kind]

    def _convolution(self, step: Step) -> None:
        draft, (x, filters), bias, residual = (
            self.draft,
            step.reads[:2],
            step.input(2),
            step.input(3),
        )
        if any(t and t not in draft.constants for t in (filters, bias)) or not _is_image(x):
            return
        count, depth, *kernel = fixed_sizes(draft, filters)
        groups, attrs = step.op.attrs.get("group", 1), step.op.attrs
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
        new = draft.fuse([step], draft.op("nchwc.Conv", **attrs), inputs)
        if not reads_plain:
            draft.set_input(new, 0, self._input(x, depth * groups))
        self._give_blocked(new, count, None if reads_plain else self._lineage(step, kernel))

    def _pool(self, step: Step) -> None:
        draft, shape = self.draft, self.draft.shape(step.x)
        channels = shape[1] if shape and len(shape) == 4 else None
        if isinstance(channels, int) and channels % self.block == 0 and _is_image(step.x):
            new = draft.fuse([step], draft.op(f"nchwc.{step.kind}", **step.op.attrs), step.inputs)
            draft.set_input(new, 0, self._input(step.x, channels))
            self._give_blocked(
                new, channels, self._lineage(step, step.op.attrs.get("kernel_shape"))
            )

    def _global_pool(self, step: Step) -> None:
        if self._is_free(step):
            self._pool(step)

    def _is_free(self, step: Step) -> bool:
        """Whether none of its inputs comes from a node that works in the plain layout."""
        return not any(tensor in self.draft.makers for tensor in step.reads)

    def _lineage(self, step: Step, kernel: Any) -> Lineage | None:
        """A window that keeps a size or halves it leaves it comparable without knowing it."""
        if step.x not in self.blocked:
            return None
        attrs, (batch, *sizes) = step.op.attrs, self.blocked[step.x].lineage
        mode, lineage = attrs.get("auto_pad", "NOTSET"), [batch]
        pads = attrs.get("pads") or (0,) * 4 if mode == "NOTSET" else (0,) * 4
        for axis, (origin, halvings) in enumerate(sizes):
            stride, dilation = (
                (attrs.get(key) or (1, 1))[axis] for key in ("strides", "dilations")
            )
            is_same = kernel and (mode.startswith("SAME") or sum(pads[axis::2]) + 1 == kernel[axis])
            follows = is_same and dilation == 1 and stride <= 2
            lineage.append((origin, halvings + stride - 1) if follows else (step.y, 0))
        return tuple(lineage)

    def _operands(self, step: Step) -> list[Blocked]:
        """The blocked forms of all its inputs, or nothing."""
        is_blocked = all(tensor in self.blocked for tensor in step.reads)
        return [self.blocked[tensor] for tensor in step.reads] if is_blocked else []

    def _open_convolution(self, operand: Blocked) -> Step | None:
        """The convolution that makes it, if that can still take a sum or an activation."""
        conv = self.draft.maker(operand.tensor, "nchwc.Conv")
        return conv if conv and operand.uses == 1 and "activation" not in conv.op.attrs else None

    def _absorb(self, conv: Step, step: Step, operand: Blocked) -> None:
        self.draft.absorb(conv, step)
        self._give_blocked(conv, operand.channels, operand.lineage)

    def _elementwise(self, step: Step) -> None:
        draft, operands = self.draft, self._operands(step)
        if len({operand.channels for operand in operands}) != 1:
            return
        if not all(self._is_alike(step.x, other) for other in step.reads[1:]):
            if step.kind != "Mul":
                self._broadcast(step, operands)
            return
        for own, other in (operands, operands[::-1]) if len(operands) == 2 else ():
            conv = self._open_convolution(own)
            if conv and step.kind != "Mul" and len(conv.inputs) < 4:
                draft.set_input(conv, 3, other.tensor)
                self._absorb(conv, step, own)
                return
        draft.set_inputs(step, [operand.tensor for operand in operands])
        self._give_blocked(step, operands[0].channels, operands[0].lineage)

    def _is_alike(self, a: Tensor, b: Tensor) -> bool:
        first, second = (self.draft.shape(tensor) or (None,) * 4 for tensor in (a, b))
        lineages = zip((0, 2, 3), self.blocked[a].lineage, self.blocked[b].lineage)
        return all(
            ours == theirs or (first[axis] is not None and first[axis] == second[axis])
            for axis, ours, theirs in lineages
        )

    def _broadcast(self, step: Step, operands: list[Blocked]) -> None:
        """A sum of sizes that may differ is done on views with the block as an axis of its own."""
        draft, plain, channels = self.draft, step.y, operands[0].channels

        def view(like: Tensor) -> Tensor:
            batch, _, *sizes = like.shape
            shape = (batch, self._padded(channels) // self.block, *sizes, self.block)
            return draft.tensor(like, "by block", like.type.like(shape))

        views = [view(tensor) for tensor in step.reads]
        for operand, tensor in zip(operands, views):
            shape = draft.vector(tensor, "shape", [0, -1, 0, 0, self.block])
            draft.add(draft.op("Reshape"), [operand.tensor, shape], tensor)
        draft.set_inputs(step, views)
        draft.set_output(step, 0, view(plain))
        shape = draft.vector(plain, "shape", [0, -1, 0, 0])
        self._give_blocked(draft.add(draft.op("Reshape"), [step.y, shape], plain), channels)

    def _hard_swish(self, step: Step) -> bool:
        draft = self.draft
        for x, gate in (operands, operands[::-1]) if (operands := self._operands(step)) else ():
            conv, hard = (
                draft.maker(x.tensor, "nchwc.Conv"),
                draft.maker(gate.tensor, "HardSigmoid"),
            )
            if not conv or not hard or hard.x is not x.tensor or (x.uses, gate.uses) != (2, 1):
                continue
            slope, middle = hard.op.attrs.get("alpha", 0.2), hard.op.attrs.get("beta", 0.5)
            if (round(slope * 6, 4), middle) == (1, 0.5) and "activation" not in conv.op.attrs:
                draft.set_attrs(conv, activation="HardSwish")
                draft.absorb(conv, hard)
                self._absorb(conv, step, x)
                return True
        return False

    def _product(self, step: Step) -> None:
        if self._hard_swish(step):
            return
        self._elementwise(step)
        for x, scale in (step.reads, step.reads[::-1]):
            channels = self.blocked[x].channels if x in self.blocked else None
            shapes = (channels, 1, 1), (1, channels, 1, 1)
            if scale in self.draft.constants and self.draft.shape(scale) in shapes:
                self._by_channel(step, self.blocked[x], scale)

    def _batch_norm(self, step: Step) -> None:
        if step.x in self.blocked and all(t in self.draft.constants for t in step.reads[1:]):
            self._by_channel(step, self.blocked[step.x], *step.reads[1:3])

    def _by_channel(self, step: Step, x: Blocked, scale: Tensor, *bias: Tensor) -> None:
        """A scale for each channel is a depthwise convolution."""
        count = self._padded(x.channels)
        weights = [self._weight(scale, count, 1, 1, 1), *(self._weight(b, count) for b in bias)]
        new = self.draft.fuse(
            [step], self.draft.op("nchwc.Conv", group=count), [x.tensor, *weights]
        )
        self._give_blocked(new, x.channels, x.lineage)

    def _activation(self, step: Step) -> None:
        for operand in self._operands(step):
            conv = self._open_convolution(operand)
            if conv and step.kind in _FUSED_ACTIVATIONS:
                self.draft.set_attrs(conv, activation=step.kind)
                self._absorb(conv, step, operand)
            else:
                self.draft.set_inputs(step, [operand.tensor])
                self._give_blocked(step, operand.channels, operand.lineage)

    def _concat(self, step: Step) -> None:
        operands = self._operands(step)
        channels = [operand.channels for operand in operands]
        if (
            operands
            and step.op.attrs.get("axis") == 1
            and not any(c % self.block for c in channels)
        ):
            self.draft.set_inputs(step, [operand.tensor for operand in operands])
            self._give_blocked(step, sum(channels), operands[0].lineage)

    def _transpose(self, step: Step) -> None:
        draft, perm = self.draft, step.op.attrs.get("perm")
        if perm == _TO_CHANNELS_FIRST and draft.uses(step.y) == 1:
            self.last_transpose = step
        elif perm == _TO_CHANNELS_LAST and (x := self.blocked.get(step.x)):
            op = draft.op("nchwc.ReorderOutput", channels=x.channels, channels_last=1)
            draft.fuse([step], op, [x.tensor])

    def _resize(self, step: Step) -> None:
        x = self.blocked.get(step.x)
        scales = self._whole_scales(step) if x and _is_plain_resize(step) else None
        if x and scales and scales[:2] == (1, 1):
            new = self.draft.fuse(
                [step], self.draft.op("nchwc.Upsample", scales=scales), [x.tensor]
            )
            self._give_blocked(new, x.channels)

    def _whole_scales(self, step: Step) -> tuple[int, ...] | None:
        draft = self.draft
        scales = draft.values(step.input(2 if len(step.inputs) > 2 else 1))
        if (sizes := draft.values(step.input(3))) and is_fixed(draft.shape(step.x)):
            scales = tuple(new / (old or 1) for new, old in zip(sizes, fixed_sizes(draft, step.x)))
        is_whole = scales and len(scales) == 4 and all(s >= 1 and s % 1 == 0 for s in scales)
        return tuple(map(int, scales or ())) if is_whole else None


def _is_image(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT32 and len(tensor.type.known_shape or ()) == 4


def _is_plain_resize(step: Step) -> bool:
    attrs = step.op.attrs
    mode = attrs.get("mode", "nearest")
    if len(step.inputs) <= 2:
        return mode in ("nearest", "linear")
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        return coordinates == "asymmetric" and attrs.get("nearest_mode") == "floor"
    return mode == "linear" and coordinates in ("asymmetric", "align_corners", "half_pixel")
