"""The target `onnxruntime`. Its rules are imported when they are first needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from liverange.ir.dims import Dim
from liverange.ir.graph import Node
from liverange.ir.ops.base import View
from liverange.targets.target import Runtime, Target

# Measured: ONNX Runtime's other fusions leave the peak within about 2%.
_FUSED_OPERATORS = ("Conv", "MatMulInteger", "DequantizeLinear")


@dataclass(frozen=True)
class OnnxRuntime(Runtime):
    processor = "cpu"
    has_own_arena = True

    def scratch(self, node: Node) -> Sequence[Dim]:
        from liverange.targets.onnxruntime.scratch import scratch

        return scratch(node.op, node)

    def caveats(self, nodes: Sequence[Node]) -> Iterator[str]:
        from liverange.targets.onnxruntime.casts import AddedCast

        if any(isinstance(node.op, AddedCast) for node in nodes):
            yield "most x86-64 CPU kernels take no float16, so those nodes are counted in float32."
        names = {node.op.name for node in nodes if not node.op.domain}
        if fused := next((name for name in _FUSED_OPERATORS if name in names), None):
            yield (
                f"ONNX Runtime fuses {fused} with its neighbours, which can move the peak. To count"
                " that, plan what it saves to optimized_model_filepath, with --order file."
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
    runtime=OnnxRuntime(),
)
