"""TensorFlow Lite's operators in a graph. A file states every shape, so none is inferred."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from liverange.frontends.tflite.model import Operator
from liverange.frontends.tflite.windows import CONVOLUTIONS, POOLS
from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, Inferred, Op, View, variant
from liverange.ir.symbolic.dims import Dim

DOMAIN = "tflite"

# Each element of the result depends only on the same element of each input, after broadcasting.
ELEMENTWISE = frozenset(
    """ABS ADD CAST CEIL COS DEQUANTIZE DIV ELU EXP FLOOR FLOOR_DIV FLOOR_MOD HARD_SWISH LEAKY_RELU
    LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG PRELU QUANTIZE RELU
    RELU6 ROUND RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH""".split()  # noqa: SIM905
)
# The result has the bytes of the first input, in their order.
RESHAPES = frozenset({"EXPAND_DIMS", "RESHAPE", "SQUEEZE"})
_COPIES = frozenset({"CONCATENATION", "PAD", "PADV2", "SLICE", "STRIDED_SLICE", "TRANSPOSE"})


class TfliteOp(Op):
    """Its attributes are `operator`, the file's record of it, and `results`, its outputs' types."""

    domain = DOMAIN

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Inferred:
        return tuple(self.attrs["results"])

    def body_scratch(self, node: Node) -> Sequence[Dim]:
        """A subgraph's inputs are copies of the operator's."""
        own = ([t for t in body.inputs if t not in body.outer] for body in node.bodies)
        return [*(sum(tensor.type.nbytes or 0 for tensor in inputs) for inputs in own), 0]

    def flops(self, node: Node) -> Dim:
        try:
            return sum(tensor.type.size for tensor in node.writes) * self._for_each_result(node)
        except LookupError:  # The runtime refuses such an operator, and says why.
            return 0

    def _for_each_result(self, node: Node) -> Dim:
        options = operator_of(node).options
        if self.name in RESHAPES or self.name in _COPIES:
            return 0
        if self.name in POOLS:
            return int(options["filter_height"] * options["filter_width"])
        if self.name in (*CONVOLUTIONS, "FULLY_CONNECTED"):
            weights = node.reads[1].shape
            return 2 * math.prod(weights[1:3] if self.name == "DEPTHWISE_CONV_2D" else weights[1:])
        if self.name == "BATCH_MATMUL":
            return 2 * node.reads[0].shape[-2 if options.get("adj_x") else -1]
        return 1


def operator_of(node: Node) -> Operator:
    operator: Operator = node.op.attrs["operator"]
    return operator


@cache
def op_class(name: str, is_custom: bool) -> type[TfliteOp]:
    base = _Reshape if name in RESHAPES and not is_custom else TfliteOp
    in_place = name in ELEMENTWISE and not is_custom
    domain = f"{DOMAIN}.custom" if is_custom else DOMAIN
    return variant(name, (base,), name=name, domain=domain, in_place=in_place)


class _Reshape(TfliteOp):
    view = View.FLAT
