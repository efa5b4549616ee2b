"""Layer norms that exporters spell out, and the sums before them."""

from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import same_shape
from liverange.runtimes.onnxruntime.rewrites.rules import Match, Pattern, match, on

FIRST_OPSET_OF_LAYER_NORM = 17


def _scaled(x: Pattern) -> Pattern:
    spread = ("Sqrt", ("Add", ("ReduceMean", ("Pow", x, "two")), "epsilon"))
    return ("Mul", ("Div", x, spread), "scale")


_RMS_NORM = _scaled("x")
_LAYER_NORM = ("Add", _scaled(("Sub", "x", ("ReduceMean", "x"))), "bias")


@on("Add")
def fuse_layer_norm(draft: Draft, step: Step) -> None:
    found = match(draft, step, _LAYER_NORM) if draft.kinds["ReduceMean"] else None
    if found and _is_over_last_axis(draft, found) and draft.rank(found.tensors["bias"]) == 1:
        inputs = [found.tensors[name] for name in ("x", "scale", "bias")]
        # The runtime takes a cast of the exponent for one of the base, and gives up.
        if not draft.maker(found.tensors["two"], "Cast"):
            draft.fuse(found.steps, draft.op("LayerNormalization", axis=-1), inputs)


@on("Mul")
def fuse_rms_norm(draft: Draft, step: Step) -> None:
    found = match(draft, step, _RMS_NORM) if draft.kinds["ReduceMean"] else None
    if found and _is_over_last_axis(draft, found):
        inputs = [found.tensors["x"], found.tensors["scale"]]
        draft.fuse(found.steps, draft.op("SimplifiedLayerNormalization", axis=-1), inputs)
        draft.prune(found.tensors["two"], found.tensors["epsilon"])


def _is_over_last_axis(draft: Draft, found: Match) -> bool:
    last = [(-1,), ((draft.rank(found.tensors["x"]) or 0) - 1,)]
    means = [step for step in found.steps if step.kind == "ReduceMean"]
    is_last = all(draft.ints(mean, "axes", 1) in last for mean in means)
    return is_last and draft.rank(found.tensors["scale"]) == 1


@on("LayerNormalization")
def fuse_residual(draft: Draft, step: Step) -> None:
    """Only where the two sides are known to have one shape, and nothing else reads their sum."""
    add = draft.maker(step.x, "Add")
    if add is None or draft.uses(add.y) != 1 or draft.rank(add.x) != 3 or len(step.writes) > 1:
        return
    if not same_shape(*map(draft.shape, add.reads)) or step.y.dtype.bits > 32:
        return
    if step.op.attrs.get("axis", -1) not in (-1, 2) or draft.rank(step.input(1)) != 1:
        return
    steps, inputs = [add, step], [*add.reads, step.input(1), step.input(2)]
    for index, side in enumerate(add.reads):
        biased = draft.maker(side, "Add")
        if biased and draft.uses(side) == 1 and _is_bias(draft, biased.reads[1], biased.x):
            inputs[index] = biased.x
            steps, inputs = [biased, *steps], [*inputs, biased.reads[1]]
            break
    draft.fuse([step, *steps[:-1]], draft.op("ms.SkipLayerNormalization"), inputs, step.outputs)


def _is_bias(draft: Draft, bias: Tensor, x: Tensor) -> bool:
    shape = draft.shape(x) or ()
    return bias in draft.constants and len(shape) == 3 and draft.shape(bias) == shape[2:]


@on("ms.SkipLayerNormalization")
def fuse_bias_of_residual(draft: Draft, step: Step) -> None:
    """The bias of a MatMul, on either side of its Add."""
    for index, side in enumerate(step.reads[:2] if len(step.inputs) == 4 else ()):
        add = draft.maker(side, "Add")
        for x, bias in (add.reads, add.reads[::-1]) if add and draft.uses(side) == 1 else ():
            is_bias = bias in draft.constants and draft.shape(bias) == draft.shape(step.input(2))
            if add and is_bias and draft.maker(x, "MatMul"):
                inputs = [*step.inputs, bias]
                inputs[index] = x
                draft.fuse([step, add], step.op, inputs, step.outputs)
                return
