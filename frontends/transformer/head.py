"""From the last layer to the result: logits, a sampled token, or the loss."""

from liverange.frontends.transformer.feed_forward import activation
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.dims import symbol
from liverange.ir.ops.base import make_op
from liverange.ir.ops.collectives import AllGather
from liverange.ir.ops.elementwise import Cast
from liverange.ir.ops.kernels import CrossEntropy, PickLoss, Rows
from liverange.ir.ops.layout import Copy
from liverange.ir.ops.slicing import Slice
from liverange.ir.tensors import Tensor

EMBEDDING = "embedding.weight"
CHUNKS = "head.chunks"
"""Each module below this one is a part of a chunked loss, which the backward pass repeats."""


def vocabulary_table(net: Net, name: str) -> Tensor:
    model, own = net.model, net.recipe.padded_vocab(net.model.vocab) // net.recipe.tp
    return net.parameter(name, (model.vocab, model.hidden), (own, model.hidden), net.table_dtype)


def head(net: Net, x: Tensor) -> Tensor:
    weights = _weights(net)
    with net.inside("head"):
        final = x
        if not net.recipe.training and not net.recipe.all_logits:
            x = _last_tokens(net, x)
        x = net.enter(x if net.model.causal else _masked_transform(net, x))
        weights += [] if net.model.causal else [_masked_bias(net)]
        result = _loss(net, x, weights) if net.recipe.training else _answer(net, x, weights)
        net.hold(final, *net.autocast_cache)
        return result


def _weights(net: Net) -> list[Tensor]:
    """A tied head on a later stage of a pipeline has its own copy of the embedding."""
    if net.model.tied and EMBEDDING in net.tensors:
        return [net.tensors[EMBEDDING]]
    with net.inside("embedding" if net.model.tied else "head"):
        return [vocabulary_table(net, "weight")]


def _last_tokens(net: Net, x: Tensor) -> Tensor:
    if net.recipe.kernels != "vllm":
        return net.apply(Slice(starts=(-1,), ends=(net.tokens,), axes=(1,)), x)
    places = net.filled("positions", dtypes.INT64, 1, symbol("sampled"))
    return net.apply(Rows(), net.reshape(x, *x.shape[1:]), places)


def _masked_transform(net: Net, x: Tensor) -> Tensor:
    hidden = net.model.hidden
    with net.inside("transform"):
        weights = net.parameter("weight", (hidden, hidden)), net.parameter("bias", [hidden])
        dense = net.product(x, *map(net.between_blocks, weights))
        return net.norm("norm", activation(net, dense))


def _masked_bias(net: Net) -> Tensor:
    shapes = [net.model.vocab], [net.recipe.padded_vocab(net.model.vocab) // net.recipe.tp]
    if not net.model.tied:  # Then the head's bias and its decoder's are two, and one is not used.
        net.parameter("unused_bias", *shapes)
    return net.parameter("bias", *shapes)


def _logits(net: Net, x: Tensor, weights: list[Tensor]) -> Tensor:
    logits = net.product(x, *weights)
    return net.capped(logits) if net.model.caps_logits else logits


def _answer(net: Net, x: Tensor, weights: list[Tensor]) -> Tensor:
    logits = _logits(net, x, weights)
    if (ranks := net.recipe.tp) > 1:
        logits = net.apply(AllGather(axis=2, ranks=ranks, size=logits.shape[2] * ranks), logits)
    if net.recipe.kernels != "vllm":
        return logits
    # Its sampler takes the largest of fp32 probabilities divided by exponential noise.
    wide = net.apply(Cast(to=dtypes.FLOAT32), logits)
    probabilities = net.apply("Softmax", wide)
    noise = net.workspace(dtypes.FLOAT32, probabilities.shape, probabilities)
    raced = net.apply("Div", probabilities, noise, overwrites=0)
    tokens = net.apply(make_op("ArgMax", axis=-1, keepdims=0), raced)
    net.hold(logits, wide, noise)
    return tokens


def _loss(net: Net, x: Tensor, weights: list[Tensor]) -> Tensor:
    labels = net.tensors.get("input_ids") or net.input("labels", x.shape[:2], dtypes.INT64)
    if net.model.causal and not net.recipe.fused:
        labels = net.apply(Copy(), labels)  # Shifted by one place.
    count, tokens = net.recipe.loss_chunks, net.rows * net.tokens
    if count == 1:
        return _cross_entropy(net, _logits(net, x, weights), labels)
    sizes = [tokens * (i + 1) // count - tokens * i // count for i in range(count)]
    inputs = net.split(net.reshape(x, tokens, net.model.hidden), 0, *sizes)
    weights = [net.operand(weight) for weight in weights]
    losses = []
    for index, chunk_labels in enumerate(net.split(net.reshape(labels, tokens), 0, *sizes)):
        with net.inside(f"chunks.{index}"):
            losses.append(_cross_entropy(net, _logits(net, inputs[index], weights), chunk_labels))
    return net.scale(net.apply("Sum", *losses), 1 / count)


def _cross_entropy(net: Net, logits: Tensor, labels: Tensor) -> Tensor:
    with net.inside("loss"):
        if net.recipe.fused or net.recipe.tp > 1:
            return net.apply(CrossEntropy(sharded=net.recipe.tp > 1), logits, labels)
        is_wide = net.model.causal or net.recipe.stored != net.recipe.compute
        wide = net.cast(logits, dtypes.FLOAT32) if is_wide else logits
        loss = net.apply(PickLoss(), net.apply("LogSoftmax", wide), labels)
        net.variables(logits, wide)
        return loss
