"""From the last layer to the result: logits, a sampled token, or the loss."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.feed_forward import activated
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.kernels.collectives import AllGather
from liverange.ir.ops.kernels.fused import LinearCrossEntropy
from liverange.ir.symbolic.dims import ceil_divide, minimum
from liverange.ir.tensors import Tensor

_EMBEDDING = "embedding.weight"


def _own_vocab(net: Net, vocab: int) -> int:
    multiple = net.kernels.vocab_multiple()
    return -(-(-(-vocab // multiple) * multiple) // net.recipe.tp)


def vocabulary_table(net: Net, model: Architecture) -> Tensor:
    own = (_own_vocab(net, model.vocab), model.hidden)
    return net.parameter("weight", (model.vocab, model.hidden), own, net.table_dtype)


class Head:
    def __init__(self, net: Net, model: Architecture) -> None:
        self.net, self.model = net, model

    def result(self, final: Tensor) -> Tensor:
        net, x, weights = self.net, final, [self._table()]
        with net.inside("head"):
            if not net.recipe.training and not net.recipe.all_logits:
                x = net.kernels.last_tokens(x, net.tokens)
            x = net.enter(x if self.model.causal else self._masked_transform(x))
            weights += [] if self.model.causal else [self._masked_bias()]
            has_loss = net.recipe.training or net.recipe.scores
            result = self._loss(x, weights) if has_loss else self._answer(x, weights)
            net.hold(final, *net.autocast_cache)
            return result

    def _table(self) -> Tensor:
        """A tied head on a later stage of a pipeline has its own copy of the embedding."""
        if self.model.tied and _EMBEDDING in self.net.tensors:
            return self.net.tensors[_EMBEDDING]
        with self.net.inside("embedding" if self.model.tied else "head"):
            return vocabulary_table(self.net, self.model)

    def _masked_transform(self, x: Tensor) -> Tensor:
        net, hidden = self.net, self.model.hidden
        with net.inside("transform"):
            weights = net.parameter("weight", (hidden, hidden)), net.parameter("bias", [hidden])
            dense = net.product(x, *map(net.between_blocks, weights))
            return net.norm("norm", activated(net, self.model.head_activation, dense))

    def _masked_bias(self) -> Tensor:
        shapes = [self.model.vocab], [_own_vocab(self.net, self.model.vocab)]
        if not self.model.tied:  # Then the head's bias and its decoder's are two, and one is idle.
            self.net.parameter("unused_bias", *shapes)
        return self.net.parameter("bias", *shapes)

    def _logits(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        logits = self.net.product(x, *weights)
        return self.net.capped(logits) if self.model.caps_logits else logits

    def _answer(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        net, logits = self.net, self._logits(x, weights)
        if (ranks := net.recipe.tp) > 1:
            logits = net.apply(AllGather(axis=2, ranks=ranks, size=logits.shape[2] * ranks), logits)
        return net.kernels.answer(logits)

    def _loss(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        net = self.net
        labels = net.tensors.get("input_ids") or net.input("labels", x.shape[:2], dtypes.INT64)
        if self.model.causal:
            labels = net.kernels.shifted(labels)
        if net.recipe.loss == "liger":
            return self._linear_loss(x, weights[0], labels)
        if net.recipe.loss_chunks > 1:
            return self._chunked_loss(x, weights, labels)
        logits = self._logits(x, weights)
        loss = self._cross_entropy(logits, labels)
        if net.recipe.widens_logits:
            net.hold(x, *net.autocast_cache)
            net.autocast_cache.clear()
            net.cast(logits, dtypes.FLOAT32)
        return loss

    def _linear_loss(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """A chunk's logits are as many as the inputs. Liger rounds its rows up to a power of two,
        which this bounds."""
        net, (vocab, hidden) = self.net, weight.shape
        tokens = x.shape[0] * x.shape[1]
        rows = minimum(2 * ceil_divide(tokens, ceil_divide(vocab, hidden)), tokens)
        attrs = {
            "rows": rows,
            "dtype": net.recipe.compute,
            "trains_weight": not net.recipe.lora_rank,
        }
        with net.inside("loss"):
            narrow = net.cast(weight, net.recipe.compute)  # Autocast makes this for each product.
            loss = net.apply(LinearCrossEntropy(**attrs), x, weight, labels)
            net.hold(narrow)
            return loss

    def _chunked_loss(self, x: Tensor, weights: list[Tensor], labels: Tensor) -> Tensor:
        """Each chunk is checkpointed, so the backward pass recomputes its logits."""
        net = self.net
        count, tokens = net.recipe.loss_chunks, net.rows * net.tokens
        sizes = [tokens * (i + 1) // count - tokens * i // count for i in range(count)]
        inputs = net.split(net.reshape(x, tokens, self.model.hidden), 0, *sizes)
        weights = [net.operand(weight) for weight in weights]
        losses = []
        for index, part in enumerate(net.split(net.reshape(labels, tokens), 0, *sizes)):
            with net.inside(f"chunks.{index}"):
                net.checkpoints |= dict.fromkeys((net.scope, f"{net.scope}.loss"), net.scope)
                losses.append(self._cross_entropy(self._logits(inputs[index], weights), part))
        return net.scale(net.apply("Sum", *losses), 1 / count)

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        with self.net.inside("loss"):
            return self.net.kernels.cross_entropy(logits, labels, self.model.causal)
