"""The optimizer's state and its step, as nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from liverange.ir import dtypes
from liverange.ir.builder import GraphBuilder
from liverange.ir.ops.elementwise import Cast, Scale
from liverange.ir.ops.kernels.collectives import Transfer
from liverange.ir.ops.kernels.fused import Release, Update, types_of
from liverange.ir.tensors import Role, Space, Tensor, TensorType

OPTIMIZERS = ("adamw", "adamw8bit", "paged_adamw8bit", "sgd")
IMPLEMENTATIONS = ("loop", "foreach", "fused")

# bitsandbytes keeps an fp32 scale for each 256 values, and leaves small tensors in fp32.
_EIGHT_BIT = dtypes.UINT8.in_blocks(256, 32)
_SMALLEST_EIGHT_BIT = 4096
_SMALLEST_PAGED = 100_000


@dataclass(frozen=True)
class Optimizer:
    name: str
    implementation: str
    has_master: bool
    """Whether it steps an fp32 copy of 16-bit parameters."""
    on_host: bool = False
    spares_embeddings: bool = False
    """Whether 8-bit state stays in fp32 for embeddings."""


@dataclass
class _Entry:
    weight: Tensor
    grad: Tensor
    state: list[Tensor]


def add_optimizer_step(
    builder: GraphBuilder, optimizer: Optimizer, updates: Sequence[tuple[Tensor, Tensor]]
) -> None:
    """Update each weight from its gradient, which has the shape of this rank's part."""
    entries = [_Entry(w, g, declare_state(builder, optimizer, w, g.type)) for w, g in updates]
    builder.phase, builder.space = "optimizer", Space.HOST if optimizer.on_host else Space.DEVICE
    for entry in entries if optimizer.on_host else ():
        _to_host(builder, optimizer, entry)
    if optimizer.implementation == "fused":
        for entry in entries:
            _update(builder, entry, entry.grad, *_paged_in(builder, entry))
    elif optimizer.implementation == "foreach":
        _all_at_once(builder, optimizer, entries)
    else:
        _one_by_one(builder, optimizer, entries)
    builder.scope, builder.space = "optimizer", Space.DEVICE
    builder.add(Release(), [entry.grad for entry in entries], name="zero_grad")


def _to_host(builder: GraphBuilder, optimizer: Optimizer, entry: _Entry) -> None:
    """The host steps its own copies of a gradient and a weight that are on the device."""
    builder.scope = entry.weight.scope
    if entry.grad.space is Space.DEVICE:
        entry.grad = builder.apply(Transfer(types=types_of(entry.grad)), entry.grad)
    if entry.weight.space is Space.DEVICE and not optimizer.has_master:
        kind = entry.grad.type.like(dtype=entry.weight.dtype)
        entry.state.insert(0, builder.declare(f"{entry.weight.name}.host", kind, Role.INTERMEDIATE))


def declare_state(
    builder: GraphBuilder, optimizer: Optimizer, weight: Tensor, grad: TensorType
) -> list[Tensor]:
    dtype = dtypes.FLOAT32 if optimizer.has_master else weight.dtype
    kinds = {"master": dtype} if optimizer.has_master else {}
    count = grad.size
    if optimizer.name.endswith("adamw8bit"):
        is_spared = optimizer.spares_embeddings and weight.scope.startswith("embedding")
        is_large = isinstance(count, int) and count >= _SMALLEST_EIGHT_BIT
        dtype = _EIGHT_BIT if is_large and not is_spared else dtypes.FLOAT32
    if optimizer.name != "sgd":
        kinds |= {"exp_avg": dtype, "exp_avg_sq": dtype}
    builder.scope = weight.scope
    is_paged = (
        optimizer.name.startswith("paged") and isinstance(count, int) and count >= _SMALLEST_PAGED
    )
    state = []
    for name, kind in kinds.items():
        is_away = optimizer.on_host or (is_paged and name != "master")
        builder.space = Space.HOST if is_away else Space.DEVICE
        state.append(
            builder.declare(f"{weight.name}.{name}", grad.like(dtype=kind), Role.OPTIMIZER)
        )
    builder.space = Space.DEVICE
    return state


def _paged_in(builder: GraphBuilder, entry: _Entry) -> list[Tensor]:
    """Paged state can wait on the host, but a parameter's is on the device for its update."""
    away = [tensor for tensor in entry.state if tensor.space is not builder.space]
    builder.scope = entry.weight.scope
    return builder.add(Transfer(types=types_of(*away)), away).writes if away else []


def _matching(builder: GraphBuilder, entry: _Entry, role: Role) -> Tensor:
    """The gradient in the dtype of what it updates, as `torch.optim` requires."""
    dtype = (entry.state[0] if entry.state else entry.weight).dtype
    builder.scope = entry.weight.scope
    return (
        entry.grad
        if entry.grad.dtype == dtype
        else builder.apply(Cast(to=dtype), entry.grad, role=role)
    )


def _update(builder: GraphBuilder, entry: _Entry, *temporaries: Tensor) -> None:
    builder.scope = entry.weight.scope
    builder.apply(
        Update(), entry.weight, *entry.state, *temporaries, overwrites=0, role=Role.WEIGHT
    )


def _all_at_once(builder: GraphBuilder, optimizer: Optimizer, entries: list[_Entry]) -> None:
    """Each operation runs over all parameters, so the root of Adam's variance is model-sized."""
    for entry in entries:
        entry.grad = _matching(builder, entry, Role.GRADIENT)
    roots: list[list[Tensor]] = []
    for entry in entries:
        builder.scope = entry.weight.scope
        roots.append([] if optimizer.name == "sgd" else [builder.apply("Sqrt", entry.state[-1])])
    for entry, root in zip(entries, roots):
        _update(builder, entry, entry.grad, *root)
    builder.hold(*(tensor for root in roots for tensor in root))


def _one_by_one(builder: GraphBuilder, optimizer: Optimizer, entries: list[_Entry]) -> None:
    """Each parameter makes the root of its variance, and from that its denominator.

    The loop's variable still holds the previous parameter's denominator at that moment.
    """
    denominators: list[Tensor] = []
    for entry in entries:
        grad = _matching(builder, entry, Role.INTERMEDIATE)
        if optimizer.name != "sgd":
            latest = builder.apply(Scale(factor=1.0), builder.apply("Sqrt", entry.state[-1]))
            builder.hold(*denominators)
            denominators = [latest]
        _update(builder, entry, grad, *denominators)
