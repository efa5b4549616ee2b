"""The logits that the Trainer gathers on the device for `compute_metrics`.

After each batch it concatenates all logits so far with the new ones, so the last batch needs twice
the whole. Only the last few batches are in the graph, and of the earlier ones only the head: the
blocks that those leave behind decide the fragmentation.
"""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.head import Head
from liverange.frontends.transformer.net import Net
from liverange.ir.tensors import Tensor

_BATCHES_SHOWN = 5


class Gathering:
    def __init__(self, net: Net, model: Architecture) -> None:
        self._net, self._model = net, model
        self._whole: Tensor | None = None
        self._latest: Tensor | None = None
        self._rows = 0

    def add_earlier_batches(self) -> None:
        net, evaluation = self._net, self._net.recipe.evaluation
        if evaluation is None or not evaluation.gathered:
            return
        step = evaluation.batch * evaluation.ranks
        earlier = -(-evaluation.gathered // step) - 1
        shown = min(earlier, _BATCHES_SHOWN - 1)
        self._rows = (earlier - shown) * step
        for _ in range(shown):
            with net.inside("earlier_batch"):
                shape = (net.rows, net.own_tokens, self._model.hidden)
                final = net.workspace(net.recipe.stored, shape)
            head = Head(net, self._model)
            head.result(final)
            self.add(head.logits)

    def add(self, logits: Tensor | None) -> None:
        net, evaluation = self._net, self._net.recipe.evaluation
        if evaluation is None or not evaluation.gathered or logits is None:
            return

        def joined(rows: int, *parts: Tensor) -> Tensor:
            return net.workspace(logits.dtype, (rows, *logits.shape[1:]), *parts)

        net.hold(self._latest, self._whole)  # The loop's variable has the last batch's until now.
        step = evaluation.batch * evaluation.ranks
        with net.inside("gathered_logits"):
            self._latest = joined(step, logits) if evaluation.ranks > 1 else logits
            if self._rows and self._whole is None:
                self._whole = joined(self._rows)
            self._rows = min(self._rows + step, evaluation.gathered)
            is_first = self._whole is None
            parts = filter(None, (self._whole, self._latest))
            self._whole = self._latest if is_first else joined(self._rows, *parts)
