"""ZeRO's third stage as PyTorch's FSDP2 runs it, with `fully_shard` on each block.

A block's shards are gathered into one flat buffer on a stream of their own, and copied out into
whole weights. The forward pass keeps that buffer until the next block's has been copied, and the
backward pass gathers one block ahead. A block's gradients are copied into another flat buffer,
which stays until the next block's, and the reduced shards are views of a third, on a third stream.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.graph import Node
from liverange.ir.ops.kernels.collectives import Buckets, GatherWeights, ScatterGradients, Shard
from liverange.ir.ops.kernels.tiled_loss import (
    TiledCrossEntropy,
    TiledCrossEntropyGrad,
    weight_tile,
)
from liverange.ir.program import Parameter
from liverange.ir.symbolic.dims import Dim, ceil_divide, product
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.transforms.training.data_parallel import ROOT, Fsdp, RankStep

_GATHERING, _REDUCING = 1, 2
"""Streams."""
_TILED_LOSS = (TiledCrossEntropy, TiledCrossEntropyGrad)
_HALVES = (dtypes.FLOAT16, dtypes.BFLOAT16)
_HEAD = "head"
_ENDS = {"embedding": "embedding", "final_norm": _HEAD, _HEAD: _HEAD}
"""The unit of each module outside the blocks, where those are wrapped."""


class FullyShardedStep(RankStep):
    def run(
        self, nodes: Sequence[Node], parameters: Sequence[Parameter], grads: Mapping[Tensor, Tensor]
    ) -> None:
        is_untied = any(parameter.tensor.scope == _HEAD for parameter in parameters)
        self._ends = _ENDS if self._policy.wraps_ends and is_untied else {}
        tiled = {t for n in nodes if isinstance(n.op, TiledCrossEntropy) for t in n.reads}
        is_frozen = not any(p.trainable for p in parameters if p.tensor in tiled)
        # Under peft the head is a unit by itself, which TRL never calls and FSDP never gathers.
        self._has_own_head = is_untied and bool(tiled) and is_frozen
        if self._has_own_head:
            self._ends = {"embedding": "embedding"}
            self._units = self._units_of([p for p in parameters if p.tensor.scope != _HEAD])
        else:
            self._units = self._units_of(parameters)
        for parameter in parameters:
            self._keep_shard(parameter)
        self._units |= self._borrowed(nodes, self._units)
        self._grads = dict(grads)
        self._awaited: dict[Tensor, Parameter] = {}
        self._head_copies: dict[Tensor, Tensor] = {}
        """By the hidden states that each is multiplied with."""
        if self.layout.defers_reduction:
            trained = [parameter for parameter in parameters if parameter.tensor in grads]
            self._awaited = {grads[parameter.tensor]: parameter for parameter in trained}
            self._add_earlier_gradients(trained, None)
        self._forward([node for node in nodes if node.phase == "forward"])
        self._backward([node for node in nodes if node.phase != "forward"])

    @property
    def _policy(self) -> Fsdp:
        return self.layout.fsdp or Fsdp()

    def _unit_of(self, scope: str) -> str:
        return self.builder.blocks.of(scope) or self._ends.get(scope.partition(".")[0], ROOT)

    def _forward(self, nodes: Sequence[Node]) -> None:
        self.builder.phase, self.builder.scope = "forward", "root"
        flat = self._gather_flat(ROOT)
        self._copy_out(ROOT, flat)
        for unit, run in groupby(nodes, lambda node: self._unit_of(node.scope)):
            if unit and unit not in self._by_unit:
                self.builder.scope, earlier = unit, flat
                self._copy_out(unit, flat := self._gather_flat(unit))
                self.builder.hold(earlier)
            self._compute(list(run))
            if unit != _HEAD:  # It stays gathered, since the backward pass starts there.
                self._reshard(unit)
        self.builder.hold(flat)

    def _backward(self, nodes: Sequence[Node]) -> None:
        builder = self.builder
        runs = [(unit, list(run)) for unit, run in groupby(nodes, lambda n: self._unit_of(n.scope))]
        ahead = iter([unit for unit, _ in runs if unit not in (ROOT, _HEAD)])
        builder.phase, builder.scope = "backward", "root"
        flat = None if _HEAD in self._ends else self._gather_flat(next(ahead, None))
        for unit, run in runs:
            builder.scope = unit or "root"
            if unit == _HEAD:  # The loss is outside it.
                loss = list(takewhile(lambda node: node.scope.endswith("loss"), run))
                self._compute(loss)
                run, builder.scope = run[len(loss) :], unit
            elif unit:
                self._copy_out(unit, flat)
            if unit:
                flat = self._gather_flat(next(ahead, None))
            self._compute(run)
            if unit:
                self._reshard(unit)
                self._reduce(unit)
        builder.scope = "root"
        builder.hold(*self._by_unit.pop(ROOT, ()))
        self._reduce(ROOT)

    def _compute(self, nodes: Sequence[Node]) -> None:
        whole = self._gathered
        for node in nodes:
            if self._has_own_head and isinstance(node.op, _TILED_LOSS):
                node = self._with_own_head(node)
            if any(tensor in whole for tensor in (*node.reads, *node.holds)):
                inputs, holds = ([whole.get(t, t) for t in ts] for ts in (node.reads, node.holds))
                node = replace(node, inputs=tuple(inputs), holds=tuple(holds))
            self.builder.nodes.append(node)
            for grad in (tensor for tensor in node.writes if tensor in self._awaited):
                parameter, self.builder.scope = self._awaited[grad], node.scope
                self._grads[parameter.tensor] = self._added_to_earlier(parameter, grad)

    def _with_own_head(self, node: Node) -> Node:
        """TRL's loss gathers the head's weight by itself, in the shards' dtype, and saves that."""
        x, head = node.reads[-3:-1]
        self.builder.phase, self.builder.scope = node.phase, node.scope
        shard = self.weights[head]
        if isinstance(node.op, TiledCrossEntropy):
            op = GatherWeights(types=(head.type.like(dtype=shard.dtype),))
            self._head_copies[x] = self.builder.apply(op, shard)
        holds = [self._head_copies[x]]
        if shard.dtype != head.dtype:
            tiles = Buckets(types=(weight_tile(head.type, head.dtype),) * 2)
            holds += self.builder.add(tiles, holds).writes
        inputs = (holds[0] if t is head else t for t in node.inputs)
        return replace(node, inputs=tuple(inputs), holds=(*node.holds, *holds))

    def _reshard(self, unit: str) -> None:
        if unit:
            self.builder.hold(*self._by_unit.pop(unit, ()))

    def _shard_size(self, parameter: Parameter) -> Dim:
        """The first axis is cut, and padded to divide."""
        rows, *rest = parameter.tensor.shape or (1,)
        return ceil_divide(rows, self.layout.holders(parameter)) * product(rest)

    def _keep_shard(self, parameter: Parameter) -> None:
        whole = parameter.tensor
        frozen = self._policy.frozen_dtype if whole.dtype in _HALVES else None
        dtype = self._policy.shard_dtype if parameter.trainable else frozen
        self._declare_shard(whole, whole.type.like([self._shard_size(parameter)], dtype))

    def _gather_flat(self, unit: str | None) -> Tensor | None:
        """Shards that are kept in another dtype or on the host go into one more buffer first."""
        parameters = self._units.get(unit) if unit is not None else None
        if not parameters:
            return None
        shards = [self.weights[parameter.tensor] for parameter in parameters]
        sizes = [p.tensor.dtype.nbytes(self._shard_size(p)) for p in parameters]
        moved = self.layout.offloads_weights
        cast = sum(
            n for n, p, s in zip(sizes, parameters, shards) if moved or s.dtype != p.tensor.dtype
        )
        whole = sum(size * self.layout.holders(p) for size, p in zip(sizes, parameters))
        kinds = tuple(TensorType(dtypes.UINT8, (size,)) for size in (cast, whole) if size != 0)
        name = unit and f"{unit}.gather_{self.builder.phase}"
        op = Buckets(types=kinds, stream=_GATHERING)
        return self.builder.add(op, shards, name=name or "").writes[-1]

    def _copy_out(self, unit: str, flat: Tensor | None) -> None:
        if flat is not None:
            wholes = [parameter.tensor for parameter in self._units[unit]]
            op = GatherWeights(types=tuple(whole.type for whole in wholes))
            self._by_unit[unit] = self.builder.add(op, [flat]).writes
            self._gathered.update(zip(wholes, self._by_unit[unit]))

    def _reduce(self, unit: str) -> None:
        builder, grads = self.builder, self._grads
        trained = [p for p in self._units[unit] if p.tensor in grads]
        if not trained:
            return
        fresh = [grads[parameter.tensor] for parameter in trained]
        dtype = self._policy.reduce_dtype or fresh[0].dtype
        padded = sum(self._shard_size(p) * self.layout.holders(p) for p in trained)
        builder.hold(self._bucket)
        self._bucket = builder.apply(Buckets(types=(TensorType(dtype, (padded,)),)), *fresh)
        kept = self.weights[trained[0].tensor].dtype
        flat = self._scattered(sum(map(self._shard_size, trained)), dtype, kept)
        for parameter in trained:
            part = Shard(types=(TensorType(kept, (self._shard_size(parameter),)),))
            builder.scope = parameter.tensor.scope
            with self._keeping(self.layout.offloads_gradients):
                self.gradients[parameter.tensor] = builder.apply(part, flat, role=Role.GRADIENT)

    def _scattered(self, size: Dim, reduced: DType, kept: DType) -> Tensor:
        builder, flat = self.builder, self._bucket
        for dtype in dict.fromkeys((reduced, kept)):
            role = self.layout.reduced_role if dtype == kept else Role.INTERMEDIATE
            op = ScatterGradients(types=(TensorType(dtype, (size,)),), stream=_REDUCING)
            flat = builder.apply(op, flat, role=role)
        assert flat
        return self._kept(f"{flat.name}.sum", flat, kept)
