"""The candidate peaks ("moments") of a prefill step. The largest is the step's peak.

A module's moments count what it has allocated so far. Its caller adds all else that is alive.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.setups import Serving
from liverange.formulas.tensors import Matrix

Moment = Mapping[str, int]
Moments = Iterator[Moment]

STREAM = "the residual stream"
NORMED = "the block's normalised input"
RESULT = "a block's result"
WIDE = "activations of the feed-forward width"
WEIGHT_COPY = "a weight expanded or cast for its product"


def beside(held: Moment, moments: Iterable[Moment]) -> Moments:
    for moment in moments:
        both = Counter(held)
        both.update(moment)
        yield both


class Prefill:
    """The sizes of the worst prefill step, which is the last chunk of the prompts."""

    def __init__(self, model: Design, setup: Serving) -> None:
        self.model, self.setup = model, setup
        self.size = setup.stored.bits // 8
        self.holds = not setup.fused
        """Whether Python variables keep tensors past their last consumer, as in transformers."""
        chunk, is_pooled = setup.chunk or setup.batch * setup.seq, setup.pool_room is not None
        if setup.is_paged:  # Its steps are one flat row of tokens.
            self.rows, self.length = 1, chunk if is_pooled else min(setup.batch * setup.seq, chunk)
            self.sequences = min(
                setup.max_seqs or chunk, chunk, chunk if is_pooled else setup.batch
            )
        else:
            self.rows, self.length = setup.batch, min(setup.seq, max(chunk // setup.batch, 1))
            self.sequences = setup.batch
        self.tokens = self.rows * self.length
        self.stream = self.of_width(model.hidden)

    def of_width(self, width: int) -> int:
        return self.tokens * width * self.size

    def visible(self, window: int | None) -> int:
        """How many keys attention is given. vLLM's kernels walk the pages themselves."""
        if self.setup.is_paged:
            return self.length
        return min(self.setup.seq, window - 1 + self.length) if window else self.setup.seq

    def copy(self, values: int, kind: str = "matrix") -> Moment:
        """bitsandbytes expands a whole nf4 matrix. The other quantised kernels read it packed."""
        expands = self.holds and kind == "matrix" and self.setup.format_of(kind).name == "nf4"
        return {WEIGHT_COPY: values * (self.size if expands else self.setup.cast_bytes(kind))}

    def norm(self, rows: int, width: int) -> Moments:
        model, count, what = self.model, rows * width, "a norm's result and its temporaries"
        if model.norm_bias or self.setup.fused:
            yield {what: count * self.size + 4 * rows * (1 + model.norm_bias)}
            return
        if self.size < 4:  # The input in fp32, and its squares with their mean.
            yield {what: 8 * count + 4 * rows}
        last = {"narrow": 0, "wide": count * self.size * (self.size < 4), "offset": 4 * width}
        yield {what: 8 * count + last[model.rms]}

    def closing(self, matrix: Matrix, source: Moment) -> Moments:
        """A block's last product. Across ranks its bias is added after the sum."""
        yield {**source, RESULT: self.stream, **self.copy(matrix.own)}
        if matrix.bias and self.setup.tp > 1:
            yield {RESULT: 2 * self.stream}
