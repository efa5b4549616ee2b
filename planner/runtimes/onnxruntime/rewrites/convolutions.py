"""Convolutions that take in the padding before them, and the norm, sum and activation after."""

from liverange.ir.dtypes import FLOAT32
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import same_shape
from liverange.runtimes.onnxruntime.rewrites.rules import on

_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")


def _has_constant_weights(draft: Draft, step: Step) -> bool:
    return all(tensor in draft.constants for tensor in step.reads[1:])


def _is_by_channel(draft: Draft, conv: Step, follower: Step, or_scalar: bool) -> bool:
    """Whether the follower's second input has one constant for each of the filters."""
    filters, constant = draft.shape(conv.reads[1]) or (), follower.reads[1]
    if follower.x is not conv.y or constant not in draft.constants or len(filters) < 3:
        return False
    by_channel = (filters[0], *[1] * (len(filters) - 2))
    return draft.shape(constant) in [by_channel, (1, *by_channel), *[()] * or_scalar]


def _rescale(draft: Draft, conv: Step, follower: Step, changes_filters: bool) -> None:
    """Put the follower's constants into the convolution's own."""
    x, filters, *bias = conv.reads
    if changes_filters:
        filters = draft.weight(filters, "scaled", filters.type.like(), [filters, filters])
    if bias or follower.kind != "Mul":
        like = bias[0] if bias else follower.reads[min(2, len(follower.reads) - 1)]
        bias = [draft.weight(like, "as bias", filters.type.like(filters.shape[:1]))]
    draft.set_inputs(conv, [x, filters, *bias])
    draft.absorb(conv, follower)


@on("Conv")
def fold_into_filters(draft: Draft, step: Step) -> None:
    for kind in ("Add", "Mul", "BatchNormalization") if _has_constant_weights(draft, step) else ():
        follower = draft.only_reader(step.y, kind)
        if follower is None:
            continue
        if kind == "BatchNormalization":
            folds = len(follower.writes) == 1 and _has_constant_weights(draft, follower)
        else:
            folds = _is_by_channel(draft, step, follower, or_scalar=kind == "Mul")
        if folds:
            _rescale(draft, step, follower, changes_filters=kind != "Add")


@on("Pad")
def fuse_padding(draft: Draft, step: Step) -> None:
    window = draft.only_reader(step.y, "Conv", "MaxPool", "AveragePool")
    pads, attrs = draft.ints(step, "pads", 1), step.op.attrs
    value = draft.scalar(step.input(2)) if step.input(2) else attrs.get("value", 0)
    if (
        not window
        or not pads
        or value != 0
        or None in step.inputs
        or step.input(3)
        or window.x is not step.y
    ):
        return
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if attrs.get("mode", "constant") != "constant" or min(pads) < 0 or any(before[:2] + after[:2]):
        return
    own = window.op.attrs.get("pads") or (0,) * (len(pads) - 4)
    skips_own = window.kind == "AveragePool" and not window.op.attrs.get("count_include_pad")
    is_explicit = window.op.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    if is_explicit and len(window.writes) == 1 and not (skips_own and any(own)):
        draft.set_attrs(window, pads=tuple(map(sum, zip(own, before[2:] + after[2:]))))
        draft.bypass(step, step.x)


def _activation_after(draft: Draft, step: Step) -> Step | None:
    follower = draft.only_reader(step.y, *_ACTIVATIONS)
    return follower if follower and _has_constant_weights(draft, follower) else None


@on("Conv")
def fuse_activation(draft: Draft, step: Step) -> None:
    if step.y.dtype == FLOAT32 and (activation := _activation_after(draft, step)):
        op = draft.op("ms.FusedConv", **step.op.attrs, activation=activation.kind)
        draft.fuse([step, activation], op, step.inputs)


@on("Conv")
def fuse_sum(draft: Draft, step: Step) -> None:
    """For the convolutions that were left out of the blocked layout."""
    add = draft.only_reader(step.y, "Add")
    if not add or not step.input(2) or step.y.dtype != FLOAT32 or draft.rank(step.y) != 4:
        return
    if same_shape(*map(draft.shape, add.reads)):
        steps, attrs = [step, add], step.op.attrs
        if activation := _activation_after(draft, add):
            steps, attrs = [*steps, activation], attrs | {"activation": activation.kind}
        draft.fuse(steps, draft.op("ms.FusedConv", **attrs), [*step.inputs, add.besides(step.y)])
