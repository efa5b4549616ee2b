"""ZeRO as DeepSpeed 0.20 runs it: on flat buffers, with one bucket that all gradients pass through.

| Stage | Backward pass | Optimizer's step |
|---|---|---|
| 0 | Keeps every gradient | Copies each to fp32, and flattens those into one more copy |
| 1 | Keeps every gradient, and reduces them at the end | Flattens the rank's part, and casts that |
| 2 | Reduces a flat copy of each full bucket, and keeps the rank's part | The same |
| 3 | The same, into a buffer that is always there | The same, a sub-group at a time |

The ranks differ a little, since a rank keeps whole each gradient that overlaps its part. This is
the fullest one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby

from liverange.ir import dtypes
from liverange.ir.blocks import Blocks
from liverange.ir.dtypes import DType
from liverange.ir.graph import Node
from liverange.ir.ops.kernels.collectives import Buckets, GatherWeights
from liverange.ir.ops.kernels.fused import Release
from liverange.ir.program import Parameter
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.transforms.training.data_parallel import ROOT, RankStep, ZeroEngine
from liverange.transforms.training.optimizer import Optimizer, add_optimizer_step, declare_state

_GATHERING, _REDUCING = 1, 2
"""Streams."""


def values_of(parameter: Parameter) -> int:
    size = parameter.tensor.type.size
    assert isinstance(size, int), "no parameter's size depends on the batch"
    return size


def first_full_bucket(parameters: Sequence[Parameter], blocks: Blocks, bucket: int) -> str | None:
    """The block, built or folded away, in whose backward pass the bucket first overflows."""
    total = 0
    for name, sizes in reversed(_unfolded_sizes((p for p in parameters if p.trainable), blocks)):
        total += sum(sizes)
        if name and total > bucket:
            return name
    return None


def _unfolded_sizes(parameters: Iterable[Parameter], blocks: Blocks) -> list[tuple[str, list[int]]]:
    """The parameters' values by block, as the flat buffer has them: the embeddings, every block
    whether it is built or folded away, and the head."""
    before: list[int] = []
    sizes: dict[str, list[int]] = {}
    for parameter in parameters:
        unit = blocks.of(parameter.tensor.scope)
        (sizes.setdefault(unit, []) if unit or sizes else before).append(values_of(parameter))
    for repeat in blocks.repeats:
        for period in repeat.periods[2:-1]:
            sizes |= {name: sizes.get(like, []) for name, like in zip(period, repeat.periods[1])}
    return [(ROOT, before), *((name, sizes.get(name, [])) for name in (*blocks.all_names, ROOT))]


class DeepSpeedStep(RankStep):
    @property
    def _engine(self) -> ZeroEngine:
        assert self.layout.engine
        return self.layout.engine

    def run(
        self, nodes: Sequence[Node], parameters: Sequence[Parameter], grads: Mapping[Tensor, Tensor]
    ) -> None:
        self._start(parameters, grads)
        blocks = self.builder.blocks
        keyed = groupby(nodes, lambda node: (node.phase == "forward", blocks.of(node.scope)))
        runs = [(is_forward, unit, list(run)) for (is_forward, unit), run in keyed]
        turn = sum(is_forward for is_forward, _, _ in runs) - 1
        prefetched = self._prefetch_buffers(parameters)
        for index, (is_forward, unit, run) in enumerate(runs):
            if index == turn and grads and self.layout.zero == 3:
                prefetched += self._kept_for_reuse(parameters, run)
            self._compute(unit, run, is_forward)
            if index == turn + 1:
                self.builder.hold(*self._gathered.values())
            if index != turn:  # The head's weights stay gathered for its backward pass.
                self._gathered.clear()
            if not is_forward and self.layout.zero >= 2:
                self._reduce_if_full(unit, [later for _, later, _ in runs[index + 1 :]])
            if index == turn + 2:
                self.builder.hold(*prefetched[1:])
        if grads and self.layout.zero >= 2:
            self.builder.scope = "buckets"
            self._reduce()
            self.builder.hold(*self._buckets, self._partition)
        self.builder.hold(*prefetched[:1])

    def _start(self, parameters: Sequence[Parameter], grads: Mapping[Tensor, Tensor]) -> None:
        builder, layout, copies = self.builder, self.layout, self.builder.blocks.copies
        for parameter in parameters:
            self._keep_weight(parameter)
        self._trained = [p for p in parameters if p.tensor in grads]
        self._of_gradient: dict[Tensor, list[Parameter]] = {}
        for parameter in self._trained:
            self._of_gradient.setdefault(grads[parameter.tensor], []).append(parameter)
        self._sizes = [n for _, own in _unfolded_sizes(self._trained, builder.blocks) for n in own]
        shares = (values_of(p) * copies(p.tensor.scope) / layout.holders(p) for p in self._trained)
        self._part = -int(-sum(shares) // 1) if layout.zero else sum(self._sizes)
        self._buckets: list[Tensor] = []
        self._partition: Tensor | None = None
        self._sum: Tensor | None = None
        self._oversized: list[Tensor] = []
        self._seen, self._has_reduced = 0, False
        if not self._trained:
            return
        self._dtype = dtypes.FLOAT32 if layout.fp32_gradients else self._trained[0].tensor.dtype
        builder.phase, builder.scope = "forward", "buckets"
        self._declare_buffers()
        if layout.accumulates and layout.zero < 2:
            self._add_earlier_gradients(self._trained, self._dtype)
            builder.scope = "buckets"
            self._open_buckets()
        elif layout.accumulates and layout.zero == 2 and not layout.offloads_gradients:
            self._sum = self._flat(self._overlapping(), role=Role.GRADIENT)

    def _declare_buffers(self) -> None:
        """Those that are there from the start."""
        layout, declare = self.layout, self.builder.declare
        if layout.zero == 3:
            kind = TensorType(self._dtype, (self._engine.reduce_bucket,))
            self._buckets = [declare("reduce_bucket", kind, Role.INTERMEDIATE)]
        elif layout.offloads_gradients:
            kind = TensorType(self._dtype, (max(self._sizes),))
            declare("offload_buffer", kind, Role.INTERMEDIATE)
        if layout.zero == 3 or layout.offloads_gradients:
            with self._keeping(layout.offloads_gradients):
                kind = TensorType(self._dtype, (self._part,))
                self._sum = declare("partition.grad", kind, Role.GRADIENT)

    def _flat(
        self,
        values: int,
        *inputs: Tensor,
        dtype: DType | None = None,
        stream: int = 0,
        role: Role = Role.INTERMEDIATE,
    ) -> Tensor:
        op = Buckets(types=(TensorType(dtype or self._dtype, (values,)),), stream=stream)
        return self.builder.apply(op, *inputs, role=role)

    def _overlapping(self) -> int:
        """The values of the gradients that overlap a rank's part. In stage 2 the last rank is the
        fullest, since its gradients come first."""
        edges, part = [0, *accumulate(self._sizes)], self._part
        last = (edges[-1] - 1) // part
        ranks = {last} if self.layout.zero == 2 else {0, last, *(edge // part for edge in edges)}

        def span(rank: int) -> int:
            end = min(bisect_left(edges, (rank + 1) * part), len(edges) - 1)
            return edges[end] - edges[bisect_right(edges, rank * part) - 1]

        return max(part, *map(span, ranks))

    def _open_buckets(self, *inputs: Tensor) -> None:
        if self.layout.zero and not self._buckets:
            count = 2 if self._engine.overlaps else 1
            self._buckets = [self._flat(self._engine.reduce_bucket, *inputs) for _ in range(count)]

    def _compute(self, unit: str, nodes: Sequence[Node], is_forward: bool) -> None:
        """A block's weights are gathered at its start, and any other for its first reader."""
        builder = self.builder
        if unit:
            self._gather_for(nodes, nodes[0])
        for node in nodes:
            self._gather_for([node], node)
            builder.nodes.append(self._reading_gathered(node))
            for grad in () if is_forward else node.writes:
                for parameter in self._of_gradient.get(grad, ()):
                    builder.phase, builder.scope = "backward", node.scope
                    self._take(parameter, grad)

    def _gather_for(self, readers: Sequence[Node], before: Node) -> None:
        if self.layout.zero < 3:
            return
        read = [tensor for node in readers for tensor in (*node.reads, *node.holds)]
        made = (p.tensor for n in readers for t in n.writes for p in self._of_gradient.get(t, ()))
        wanted = dict.fromkeys((*read, *made))
        if wholes := [t for t in wanted if t in self.weights and t not in self._gathered]:
            builder = self.builder
            builder.phase, builder.scope = before.phase, before.scope
            op = GatherWeights(types=tuple(whole.type for whole in wholes), stream=_GATHERING)
            self._gathered.update(
                zip(wholes, builder.add(op, [self.weights[w] for w in wholes]).writes)
            )

    def _prefetch_buffers(self, parameters: Sequence[Parameter]) -> list[Tensor]:
        """What is prefetched arrives in one buffer, and is then copied out of it."""
        if self.layout.zero < 3:
            return []
        self.builder.phase, self.builder.scope = "forward", "buckets"
        values = 2 * min(self._engine.prefetch_bucket, self._all_values(parameters))
        return [self._flat(values, dtype=_plain_dtype(parameters), stream=_GATHERING)]

    def _kept_for_reuse(self, parameters: Sequence[Parameter], head: list[Node]) -> list[Tensor]:
        """A weight stays gathered if the way to the loss and back is within the reuse distance."""
        read = {tensor for node in head for tensor in node.reads}
        own = sum(values_of(p) for p in parameters if p.tensor in read)
        values = min(self._engine.reuse_distance // 2, self._all_values(parameters)) - own
        self.builder.phase, self.builder.scope = "forward", head[0].scope
        dtype = _plain_dtype(parameters)
        return [self._flat(values, dtype=dtype, stream=_GATHERING)] if values > 0 else []

    def _all_values(self, parameters: Sequence[Parameter]) -> int:
        return sum(values_of(p) * self.builder.blocks.copies(p.tensor.scope) for p in parameters)

    def _take(self, parameter: Parameter, grad: Tensor) -> None:
        """From stage 2 on a gradient is copied into the bucket and freed, unless it is larger."""
        self._open_buckets(grad)
        self._seen += values_of(parameter) * self.builder.blocks.copies(parameter.tensor.scope)
        if self.layout.zero < 2:
            self.gradients[parameter.tensor] = self._added_to_earlier(parameter, grad)
            self.roles[grad] = Role.INTERMEDIATE if self.layout.accumulates else Role.GRADIENT
        else:
            self.builder.hold(grad, self._gathered.get(parameter.tensor))
            if values_of(parameter) > self._engine.reduce_bucket:
                self._oversized.append(grad)

    def _reduce_if_full(self, unit: str, later: Sequence[str]) -> None:
        """Once the bucket has overflowed, it is taken to do so in any block. Folded blocks are
        all alike, so a first overflow among them is taken to come before them."""
        blocks, coming = self.builder.blocks, 0
        for name in later:
            if blocks.copies(name) == 1:
                break
            own = (p for p in self._trained if blocks.of(p.tensor.scope) == name)
            coming += sum(map(values_of, own)) * blocks.copies(name)
        if later and self._seen + coming > self._engine.reduce_bucket:
            self.builder.phase, self.builder.scope = "backward", unit or "buckets"
            self._reduce()

    def _reduce(self) -> None:
        layout, large = self.layout, self._oversized
        values = min(self._engine.reduce_bucket, sum(self._sizes))
        values = max([values, *(size for g in large if isinstance(size := g.type.size, int))])
        is_aside = layout.zero == 3 or self._engine.overlaps
        self._flat(values, *large, stream=_REDUCING if is_aside else 0)
        if layout.offloads_gradients and not self._has_reduced:
            self._flat(self._largest_piece, *large, dtype=dtypes.FLOAT64)
        elif layout.zero < 3 and not self._has_reduced:
            self._partition = self._flat(self._overlapping(), *large, role=Role.GRADIENT)
        self._oversized, self._has_reduced = [], True

    @property
    def _largest_piece(self) -> int:
        """Of one gradient on this rank. Its norm is taken of a copy in fp64."""
        if self.layout.zero == 3:
            return -(-max(self._sizes) // self.layout.ranks)
        return min(max(self._sizes), self._part)

    def optimize(self, parameters: Sequence[Parameter], optimizer: Optimizer) -> None:
        builder, layout = self.builder, self.layout
        builder.phase, builder.scope = "optimizer", "optimizer"
        whole = list(self.gradients.values())
        if layout.zero == 0 and not optimizer.has_master:
            return super().optimize(parameters, optimizer)
        if layout.zero == 0:
            grad = self._flattened_in_fp32()
        else:
            kept = self._reduced_at_the_end(whole) if layout.zero == 1 else self._sum
            kept = kept or self._partition
            assert kept is not None, "the backward pass has reduced something"
            if not whole:
                self.gradients[kept] = kept
            grad = self._stepped_part(kept, optimizer)
        empty = TensorType(self._trained[0].tensor.dtype, (0,))
        builder.scope = "optimizer"
        if (rest := self._part - self._stepped_values) > 0:
            other = builder.declare("other_sub_groups", empty, Role.WEIGHT)
            declare_state(builder, optimizer, other, grad.type.like((rest,)))
        add_optimizer_step(
            builder, optimizer, [(builder.declare("partition", empty, Role.WEIGHT), grad)]
        )

    @property
    def _stepped_values(self) -> int:
        return min(self._part, self._engine.sub_group) if self.layout.zero == 3 else self._part

    def _flattened_in_fp32(self) -> Tensor:
        builder, copies = self.builder, []
        whole = [self.gradients[parameter.tensor] for parameter in self._trained]
        if self.layout.ranks > 1:
            self._flat(min(self._engine.reduce_bucket, self._part), *whole)  # To reduce them.
        for parameter, grad in zip(self._trained, whole):
            builder.scope = parameter.tensor.scope
            copies.append(self._flat(values_of(parameter), grad, dtype=dtypes.FLOAT32))
        builder.scope = "optimizer"
        return self._flat(self._part, *copies, *whole, dtype=dtypes.FLOAT32, role=Role.GRADIENT)

    def _reduced_at_the_end(self, whole: Sequence[Tensor]) -> Tensor | None:
        """The first bucket's gradients are freed before the rank's part is allocated."""
        builder, bucket = self.builder, self._engine.reduce_bucket
        first = self.gradients[self._trained[0].tensor]
        if sum(self._sizes) <= bucket:
            early = list(whole)
        else:
            is_root = builder.blocks.of(self._trained[0].tensor.scope) == ROOT
            early = [first] if is_root and self._sizes[0] <= bucket else []
        builder.add(Release(), [*early, *self._buckets])
        late = [] if len(early) > 1 else [grad for grad in whole if grad not in early]
        kept = self._sum
        if late and not kept:
            kept = self._flat(self._overlapping(), role=Role.GRADIENT)
        builder.add(Release(), late)
        self._flat(min(bucket, sum(self._sizes)))
        kept = kept or self._flat(self._overlapping(), role=Role.GRADIENT)
        builder.hold(*self._buckets)
        return kept

    def _stepped_part(self, kept: Tensor, optimizer: Optimizer) -> Tensor:
        """The gradient that the optimizer is given: flat, and in its master copy's dtype."""
        wide = dtypes.FLOAT32 if optimizer.has_master else self._dtype
        if self.layout.offloads_gradients:
            with self._keeping(True):
                return self._flat(self._stepped_values, kept, dtype=wide, role=Role.GRADIENT)
        self._flat(self._largest_piece, kept, dtype=dtypes.FLOAT64)
        grad = self._flat(self._stepped_values, kept, role=Role.GRADIENT)
        if wide != self._dtype:
            grad = self._flat(self._stepped_values, grad, kept, dtype=wide, role=Role.GRADIENT)
        return grad


def _plain_dtype(parameters: Sequence[Parameter]) -> DType:
    return next(p.tensor.dtype for p in parameters if not p.tensor.dtype.block)
