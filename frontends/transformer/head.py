"""From the last layer to the result: logits, a sampled token, or the loss."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.feed_forward import activated
from liverange.frontends.transformer.classifier import classified
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.kernels.collectives import AllGather
from liverange.ir.ops.kernels.fused import LinearCrossEntropy
from liverange.ir.ops.kernels.tiled_loss import TiledCrossEntropy
from liverange.ir.ops.layout import Copy
from liverange.ir.symbolic.dims import ceil_divide, minimum
from liverange.ir.tensors import Tensor


def _own_vocab(net: Net, vocab: int) -> int:
    multiple = net.kernels.vocab_multiple()
    return -(-(-(-vocab // multiple) * multiple) // net.recipe.tp)


def vocabulary_table(net: Net, model: Architecture) -> Tensor:
    own = (_own_vocab(net, model.vocab), model.hidden)
    return net.parameter("weight", (model.vocab, model.hidden), own, net.table_dtype)


class Head:
    def __init__(self, net: Net, model: Architecture) -> None:
        self.net, self.model = net, model
        self.logits: Tensor | None = None
        """Those that the model returns beside its loss."""

    def result(self, final: Tensor) -> Tensor:
        if self.net.recipe.task == "classification":
            with self.net.inside("head"):
                loss, self.logits = classified(self.net, self.model, final)
                self.net.hold(final, *self.net.autocast_cache)
                return loss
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
        labels = net.tensors.get("input_ids") or net.tensors.get("labels")
        labels = labels or net.input("labels", x.shape[:2], dtypes.INT64)
        if self.model.causal:
            labels = net.kernels.shifted(labels)
        needs_logits = bool(net.recipe.evaluation and net.recipe.evaluation.gathered)
        if net.recipe.loss == "tiled":
            loss = self._tiled_loss(x, weights[0], labels)
            if needs_logits:  # TRL runs the model again for them.
                self._return(x, self._logits(x, weights))
            return loss
        if net.recipe.loss == "liger" and not needs_logits:
            return self._linear_loss(x, weights[0], labels)
        if net.recipe.loss_chunks > 1 and not needs_logits:
            return self._chunked_loss(x, weights, labels)
        logits = self._logits(x, weights)
        loss = self._cross_entropy(logits, labels)
        self._return(x, logits)
        return loss

    def _return(self, x: Tensor, logits: Tensor) -> None:
        net, self.logits = self.net, logits
        if net.recipe.widens_logits:
            net.hold(x, *net.autocast_cache)
            net.autocast_cache.clear()
            self.logits = net.cast(logits, dtypes.FLOAT32)

    def _tiled_loss(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """TRL first copies out the tokens that have a label, which may be all."""
        net = self.net
        op = TiledCrossEntropy(dtype=net.recipe.compute, trains_weight=net.trains_weights)
        with net.inside("loss"):
            return net.apply(op, net.apply(Copy(), x), weight, labels)

    def _linear_loss(self, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """A chunk's logits are as many as the inputs. Liger rounds its rows up to a power of two,
        which this bounds."""
        net, (vocab, hidden) = self.net, weight.shape
        tokens = x.shape[0] * x.shape[1]
        rows = minimum(2 * ceil_divide(tokens, ceil_divide(vocab, hidden)), tokens)
        attrs = {
            "rows": rows,
            "dtype": net.recipe.compute,
            "trains_weight": not (net.recipe.lora_rank or net.recipe.evaluation),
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
