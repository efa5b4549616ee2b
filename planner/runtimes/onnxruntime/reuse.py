"""Which of its inputs a kernel of ONNX Runtime may write its result over."""

from liverange.ir.graph import Node
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import kind_of, names

_OVERWRITTEN = {
    **dict.fromkeys(
        names("""BitCast Cast Celu Clip Elu HardSigmoid LeakyRelu LogSoftmax ParametricSoftplus Relu
    ScaledTanh Scatter ScatterElements Selu Shrink Sigmoid Softmax Softplus Softsign
    Tanh TensorScatter ThresholdedRelu Trilu ms.MoE ms.Trilu"""),
        0,
    ),
    **dict.fromkeys(("ms.FusedConv", "nchwc.Conv"), 3),  # The residual that it adds to.
}


def overwritable(node: Node) -> Tensor | None:
    index = _OVERWRITTEN.get(kind_of(node.op), len(node.inputs))
    return node.inputs[index] if index < len(node.inputs) else None
