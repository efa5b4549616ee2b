"""Losses and optimiser steps, as ONNX's training operators have them."""

from typing import ClassVar

from liverange.ir.ops.base import Conflict, Context, Op, register, replaced
from liverange.ir.ops.typed import Typed
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import TensorType

_TRAINING = "ai.onnx.preview.training"


@register("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
class Loss(Typed):
    """The second output is the log-probabilities."""

    operands = (0,)

    def shapes(self, ctx: Context, scores: TensorType) -> list[Shape]:
        each = self.attrs.get("reduction") == "none"
        return [replaced(scores.shape, 1) if each else (), scores.shape]


@register("Adagrad", "Momentum", domain=_TRAINING)
class OptimiserStep(Op):
    """After the rate and the count come all parameters, all gradients, and each kind of state."""

    states: ClassVar[int] = 1

    def infer(self, ctx: Context, /, *inputs: TensorType) -> list[TensorType]:
        tensors = inputs[2:]
        count, rest = divmod(len(tensors), 2 + self.states)
        if rest:
            raise Conflict("its parameters, gradients and states differ in number")
        return [x.like() for x in (*tensors[:count], *tensors[2 * count :])]


@register(domain=_TRAINING)
class Adam(OptimiserStep):
    states = 2
