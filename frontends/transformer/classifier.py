"""The head of a classifier or a reward model, which has a score for each label."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.kernels.fused import NLLLoss
from liverange.ir.ops.slicing import Slice
from liverange.ir.tensors import Tensor


def classified(net: Net, model: Architecture, x: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the scores. A decoder scores every token, and then picks the last."""
    if model.causal or model.labels_tokens:
        scores = _scores(net, model, x)
        scores = scores if model.labels_tokens else _first_token(net, scores)
    else:
        scores = _scores(net, model, _pooled(net, model, x))
    labels = net.filled("zeros", dtypes.INT64, *scores.shape[:2])
    with net.inside("loss"):
        return net.apply(NLLLoss(), net.apply("LogSoftmax", scores), labels), scores


def _first_token(net: Net, x: Tensor) -> Tensor:
    return net.apply(Slice(starts=(0,), ends=(1,), axes=(1,)), x)


def _pooled(net: Net, model: Architecture, x: Tensor) -> Tensor:
    with net.inside("pooler"):
        hidden = model.hidden
        weights = net.parameter("weight", (hidden, hidden)), net.parameter("bias", [hidden])
        return net.apply("Tanh", net.product(_first_token(net, x), *weights))


def _scores(net: Net, model: Architecture, x: Tensor) -> Tensor:
    """peft freezes this layer with the rest, and trains a copy of it."""
    shapes: dict[str, tuple[int, ...]] = {"weight": (model.labels, model.hidden)}
    if model.labels_tokens or not model.causal:
        shapes["bias"] = (model.labels,)
        x = net.dropout(x, model.embedding_dropout)
    weights = [net.parameter(name, shape) for name, shape in shapes.items()]
    if net.recipe.lora_rank:
        weights = [
            net.parameter(f"trained_{name}", shape, is_adapter=True)
            for name, shape in shapes.items()
        ]
    return net.product(x, *weights)
