"""What becomes of weights and gradients across data-parallel ranks and micro-batches.

ZeRO's stages (arXiv 1910.02054) shard the optimizer's state, then the gradients too, then the
weights too. As in PyTorch's FSDP, a block is gathered and reduced as one unit.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from liverange.ir import dtypes
from liverange.ir.builder import GraphBuilder
from liverange.ir.dtypes import DType
from liverange.ir.graph import Node
from liverange.ir.ops.kernels.collectives import (
    AllReduce,
    Buckets,
    GatherWeights,
    ScatterGradients,
    Shard,
    Transfer,
)
from liverange.ir.ops.kernels.fused import Update, Workspace
from liverange.ir.program import Parameter
from liverange.ir.symbolic.dims import ceil_divide
from liverange.ir.tensors import Role, Space, Tensor, TensorType
from liverange.transforms.training.optimizer import Optimizer, add_optimizer_step

ROOT = ""
"""The unit of all that is outside the blocks. It stays gathered through both passes."""


@dataclass(frozen=True)
class Fsdp:
    """FSDP2's policy. A dtype of None is that of the weights as the passes use them."""

    shard_dtype: DType | None = None
    """Of what is trained."""
    reduce_dtype: DType | None = None
    wraps_ends: bool = False
    """Whether an untied embedding is a unit of its own, and so is the head with the final norm."""
    frozen_dtype: DType | None = None
    """Of the shards of what is neither trained nor quantised. They stay as they were loaded."""


@dataclass(frozen=True)
class ZeroEngine:
    """DeepSpeed's settings, in values."""

    reduce_bucket: int
    prefetch_bucket: int
    reuse_distance: int
    sub_group: int
    overlaps: bool
    """Whether stages 1 and 2 reduce on a stream of their own, from two buckets in turn."""


@dataclass(frozen=True)
class DataParallel:
    ranks: int = 1
    expert_ranks: int = 1
    """The ranks that hold the same experts."""
    zero: int = 0
    accumulates: bool = False
    """Whether gradients are added into buffers that are there from the start."""
    fp32_gradients: bool = False
    has_buckets: bool = False
    """Whether gradients are copied into buckets to be reduced, as DDP does by default."""
    fsdp: Fsdp | None = None
    defers_reduction: bool = False
    """Whether FSDP reduces only in the last micro-batch, and keeps whole gradients until then."""
    engine: ZeroEngine | None = None
    offloads_weights: bool = False
    offloads_gradients: bool = False
    """Whether these shards are kept on the host."""

    @property
    def reduced_role(self) -> Role:
        """Of a shard as it arrives, which is kept unless it is added to a sum or moved."""
        return Role.INTERMEDIATE if self.accumulates or self.offloads_gradients else Role.GRADIENT

    def holders(self, parameter: Parameter) -> int:
        return self.expert_ranks if parameter.is_expert else self.ranks

    def shard(self, parameter: Parameter, kind: TensorType) -> TensorType:
        return kind.like([ceil_divide(kind.size, self.holders(parameter))])


class RankStep:
    """Copies a joint graph's nodes into a builder, with the collectives that one rank adds."""

    def __init__(self, builder: GraphBuilder, layout: DataParallel) -> None:
        self.builder, self.layout = builder, layout
        self.weights: dict[Tensor, Tensor] = {}
        """What the rank keeps of each parameter."""
        self.gradients: dict[Tensor, Tensor] = {}
        """And of each one's gradient, once the backward pass is over."""
        self.roles: dict[Tensor, Role] = {}
        """The results of the backward pass that are kept as they are."""
        self._gathered: dict[Tensor, Tensor] = {}
        self._by_unit: dict[str, list[Tensor]] = {}
        self._bucket: Tensor | None = None
        self._earlier: dict[Tensor, Tensor] = {}

    def run(
        self, nodes: Sequence[Node], parameters: Sequence[Parameter], grads: Mapping[Tensor, Tensor]
    ) -> None:
        units = self._units_of(parameters)
        for parameter in parameters:
            self._keep_weight(parameter)
        finished = self._finishing(nodes, units, grads)
        units |= self._borrowed(nodes, units) if self.layout.zero == 3 else {}
        gathers = self._gathers(nodes) if self.layout.zero == 3 else {}
        for index, node in enumerate(nodes):
            for unit in gathers.get(index, ()):
                self._gather(unit, units[unit], node)
            self.builder.nodes.append(self._reading_gathered(node))
            for done in finished.get(index, ()):
                self.builder.phase, self.builder.scope = "backward", done[0].tensor.scope
                self._collect(done, grads)
        self.builder.hold(*self._by_unit.pop(ROOT, ()))

    def _units_of(self, parameters: Sequence[Parameter]) -> dict[str, list[Parameter]]:
        units: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in parameters:
            units[self._unit_of(parameter.tensor.scope)].append(parameter)
        return units

    def _unit_of(self, scope: str) -> str:
        return self.builder.blocks.of(scope)

    def _borrowed(
        self, nodes: Sequence[Node], units: Mapping[str, list[Parameter]]
    ) -> dict[str, list[Parameter]]:
        """A block that runs another's weights again, as DPO's reference can, gathers those."""
        blocks = self.builder.blocks
        bare = set(blocks.names) - units.keys()
        return {
            blocks.of(node.scope): units[blocks.of(tensor.scope)]
            for node in (nodes if bare else ())
            for tensor in (node.reads if blocks.of(node.scope) in bare else ())
            if tensor in self.weights and blocks.of(tensor.scope)
        }

    def _add_earlier_gradients(self, trained: Sequence[Parameter], dtype: DType | None) -> None:
        """The whole gradients that earlier micro-batches left, which the last one frees."""
        builder = self.builder
        for unit, own in self._units_of(trained).items():
            builder.phase, builder.scope = "forward", unit or "root"
            op = Buckets(types=tuple(p.tensor.type.like(dtype=dtype) for p in own))
            sums = builder.add(op, [], role=Role.GRADIENT).writes
            self._earlier.update(zip((parameter.tensor for parameter in own), sums))

    def _added_to_earlier(self, parameter: Parameter, grad: Tensor) -> Tensor:
        if (total := self._earlier.get(parameter.tensor)) is None:
            return grad
        return self.builder.apply(Update(), total, grad, overwrites=0, role=Role.GRADIENT)

    def optimize(self, parameters: Sequence[Parameter], optimizer: Optimizer) -> None:
        add_optimizer_step(self.builder, optimizer, self._updates(parameters))

    def _updates(self, parameters: Sequence[Parameter]) -> list[tuple[Tensor, Tensor]]:
        """Each trained weight, with the part of its gradient that this rank's optimizer takes."""
        builder, layout = self.builder, self.layout
        builder.phase = "optimizer"
        pairs = []
        for parameter in (p for p in parameters if p.tensor in self.gradients):
            grad, builder.scope = self.gradients[parameter.tensor], parameter.tensor.scope
            if layout.holders(parameter) > 1 and layout.zero < 2:
                grad = self._reduced(parameter, grad)
            pairs.append((self.weights[parameter.tensor], grad))
        return pairs

    def _reduced(self, parameter: Parameter, grad: Tensor) -> Tensor:
        builder = self.builder
        if self.layout.has_buckets:
            bucket = builder.declare(
                f"{parameter.tensor.name}.bucket", grad.type, Role.INTERMEDIATE
            )
            builder.apply(AllReduce(), builder.apply(Update(), bucket, grad, overwrites=0))
        else:
            grad = builder.apply(AllReduce(), grad, role=Role.GRADIENT)
        if not self.layout.zero:
            return grad
        part = Shard(types=(self.layout.shard(parameter, grad.type),))
        return builder.apply(part, grad, role=Role.GRADIENT)

    def _declare_shard(self, whole: Tensor, kind: TensorType) -> None:
        self.builder.scope = whole.scope
        with self._keeping(self.layout.offloads_weights):
            self.weights[whole] = self.builder.declare(f"{whole.name}.shard", kind, Role.WEIGHT)

    @contextmanager
    def _keeping(self, on_host: bool) -> Iterator[None]:
        self.builder.space = Space.HOST if on_host else Space.DEVICE
        yield
        self.builder.space = Space.DEVICE

    def _kept(self, name: str, grad: Tensor, dtype: DType) -> Tensor:
        """A reduced gradient in its place: moved to the host, or added to the sum, or both."""
        builder, layout = self.builder, self.layout
        with self._keeping(layout.offloads_gradients):
            if layout.offloads_gradients:
                role = Role.INTERMEDIATE if layout.accumulates else Role.GRADIENT
                grad = builder.apply(Transfer(types=(grad.type,)), grad, role=role)
            if layout.accumulates:
                total = builder.declare(name, grad.type.like(dtype=dtype), Role.GRADIENT)
                grad = builder.apply("Add", total, grad, overwrites=0, role=Role.GRADIENT)
        return grad

    def _keep_weight(self, parameter: Parameter) -> None:
        whole = parameter.tensor
        if self.layout.zero == 3:
            self._declare_shard(whole, self.layout.shard(parameter, whole.type))
        else:
            self.builder.resident.append(whole)
            self.weights[whole] = whole

    def _finishing(
        self,
        nodes: Sequence[Node],
        units: Mapping[str, list[Parameter]],
        grads: Mapping[Tensor, Tensor],
    ) -> dict[int, list[list[Parameter]]]:
        """After which node gradients are complete: one by one, or a unit at a time if sharded."""
        made = {tensor: index for index, node in enumerate(nodes) for tensor in node.writes}
        groups = [[p for p in unit if p.tensor in grads] for unit in units.values()]
        if self.layout.zero < 2:
            groups = [[parameter] for group in groups for parameter in group]
        finished: dict[int, list[list[Parameter]]] = defaultdict(list)
        for group in filter(None, groups):
            finished[max(made[grads[p.tensor]] for p in group)].append(group)
        return finished

    def _collect(self, group: list[Parameter], grads: Mapping[Tensor, Tensor]) -> None:
        builder, layout = self.builder, self.layout
        fresh = [grads[parameter.tensor] for parameter in group]
        dtype = dtypes.FLOAT32 if layout.fp32_gradients else fresh[0].dtype
        if layout.zero < 2 and not layout.accumulates:
            self.roles.update(dict.fromkeys(fresh, Role.GRADIENT))
        if layout.zero >= 2:
            # The bucket before this one is kept until now, so that its reduction can overlap.
            builder.hold(self._bucket)
            flat = TensorType(dtype, (sum(grad.type.size for grad in fresh),))
            fresh = [builder.apply(Workspace(types=(flat,)), *fresh)]
            self._bucket = fresh[0]
            shards = tuple(layout.shard(p, p.tensor.type.like(dtype=dtype)) for p in group)
            op = ScatterGradients(types=shards)
            fresh = builder.add(op, fresh, role=layout.reduced_role).writes
        for parameter, grad in zip(group, fresh):
            name, builder.scope = f"{parameter.tensor.name}.grad", parameter.tensor.scope
            self.gradients[parameter.tensor] = self._kept(name, grad, dtype)

    def _gathers(self, nodes: Sequence[Node]) -> dict[int, list[str]]:
        """Before which node each unit is gathered: as the unit before it starts its work."""
        gathers: dict[int, list[str]] = defaultdict(list)
        gathers[0].append(ROOT)
        for is_forward in (True, False):
            in_pass = [(i, n) for i, n in enumerate(nodes) if (n.phase == "forward") == is_forward]
            starts: dict[str, int] = {}
            for index, node in in_pass:
                starts.setdefault(self.builder.blocks.of(node.scope), index)
            starts.pop(ROOT, None)
            for unit, earlier in zip(starts, [*(i for i, _ in in_pass[:1]), *starts.values()]):
                gathers[earlier].append(unit)
        return gathers

    def _gather(self, name: str, unit: list[Parameter], before: Node) -> None:
        """It runs in the turn of the unit before, so its node is in that one's module."""
        if unit:
            builder, wholes = self.builder, [parameter.tensor for parameter in unit]
            builder.phase, builder.scope = before.phase, builder.blocks.of(before.scope) or "root"
            op = GatherWeights(types=tuple(whole.type for whole in wholes))
            way = "forward" if before.phase == "forward" else "backward"
            label = name and f"{name}.gather_{way}"
            gathered = builder.add(op, [self.weights[w] for w in wholes], name=label).writes
            self._gathered.update(zip(wholes, gathered))
            self._by_unit[name] = gathered

    def _reading_gathered(self, node: Node) -> Node:
        """A unit's weights are gathered into one allocation, so a node that reads one holds all."""
        if self.layout.zero < 3 or not any(t in self.weights for t in (*node.reads, *node.holds)):
            return node
        inputs, holds = ([self._gathered.get(t, t) for t in ts] for ts in (node.reads, node.holds))
        holds += self._by_unit.get(self.builder.blocks.of(node.scope), ())
        return replace(node, inputs=tuple(inputs), holds=tuple(holds))
