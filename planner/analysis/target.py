"""A runtime's habits, as data."""

from dataclasses import dataclass, replace
from numbers import Integral

from liverange.ir.errors import UsageError, unknown_name
from liverange.ir.ops.base import View


@dataclass(frozen=True)
class Target:
    """What a runtime does to save memory, or spends on top. The defaults do nothing."""

    name: str
    """Operators are asked for their scratch under this name."""
    assumes: str = ""
    leaves_out: str = "the runtime's own memory and its allocator's slack"
    views: frozenset[View] = frozenset()
    in_place: bool = False
    """An elementwise result reuses an input that dies at its node."""
    overwrites: bool = False
    """A node that the program marks as in place is so."""
    folds: bool = False
    """What depends on weights alone is computed ahead, and becomes a weight."""
    never_folds: frozenset[str] = frozenset()
    drops_dead_nodes: bool = False
    holds_inputs: bool = False
    """The caller keeps the inputs until the run ends."""
    holds_variables: bool = False
    """Python variables keep tensors past their last reader."""
    align: int = 1
    order: str = "file"
    copies_outputs: bool = False
    """An output of the graph gets storage of its own, even where it is a view."""
    skips_no_ops: bool = False
    """A cast to the same dtype and a dropout outside training pass their input on."""
    folds_shapes: bool = False
    """The shape of a tensor is a weight too, where the model itself fixes it."""
    widens_float16: bool = False
    """Nodes for which ONNX Runtime has no float16 kernel run in float32, between casts."""

    def __post_init__(self) -> None:
        if not isinstance(self.align, Integral) or self.align < 1:
            raise UsageError(
                f"the alignment must be a whole number of bytes from 1, not {self.align!r}."
            )
        object.__setattr__(self, "align", int(self.align))  # numpy's integers overflow.


PLAIN = Target("plain", "a buffer for every tensor, freed after its last reader")
STATIC = Target(
    "static",
    "views, in-place reuse, folded constants and aligned buffers",
    "kernel scratch and the runtime's own memory",
    views=frozenset({View.FLAT}),
    in_place=True,
    overwrites=True,
    folds=True,
    drops_dead_nodes=True,
    align=64,
)
ONNXRUNTIME = Target(
    "onnxruntime",
    "ONNX Runtime on the CPU, with its views, folding and scratch",
    "its fusions, and its arena, which is on by default and can take 1.3 to 5 times this",
    views=frozenset({View.FLAT}),
    folds=True,
    never_folds=frozenset({"DequantizeLinear"}),
    holds_inputs=True,
    order="onnxruntime",
    copies_outputs=True,
    skips_no_ops=True,
    folds_shapes=True,
    widens_float16=True,
)
PYTORCH = Target(
    "pytorch",
    "eager PyTorch, with its views and what autograd and variables keep",
    "the CUDA context and the allocator's slack",
    views=frozenset(View),
    overwrites=True,
    holds_inputs=True,
    holds_variables=True,
)
TARGETS = {target.name: target for target in (PLAIN, STATIC, ONNXRUNTIME, PYTORCH)}


def find_target(target: Target | str, align: int | None = None) -> Target:
    if not isinstance(target, Target):
        if str(target) not in TARGETS:
            raise unknown_name("target", str(target), TARGETS)
        target = TARGETS[target]
    return target if align is None else replace(target, align=align)
