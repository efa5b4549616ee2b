"""What an operator is, and the registry that finds one by name."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache
from typing import Any, ClassVar, Protocol, TypeVar

from liverange.ir.graph import Graph, Node
from liverange.ir.strides import Strides, reshaped
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr, Shape, Unknown
from liverange.ir.symbolic.facts import Facts, unless_empty
from liverange.ir.symbolic.limits import has_long_formula, is_long, shortened
from liverange.ir.symbolic.polynomial import Cause, from_atom, range_of
from liverange.ir.tensors import Tensor, TensorType, Undetermined
from liverange.support.errors import unknown_name

LATEST_OPSET = 1_000
KERNELS = "liverange"
"""The domain of fused kernels and collectives that ONNX has no name for."""

Inferred = TensorType | Sequence[TensorType]


class Conflict(Exception):
    """A rule found inputs that cannot be right. The builder adds the node and its shapes."""


class View(Enum):
    """How an operator's outputs can share the storage of one of its inputs."""

    FLAT = "flat"
    """The same bytes in the same order."""
    STRIDED = "strided"
    """Only for a runtime whose tensors have strides."""


class Op:
    """An operator with its attributes, which are hashable and named as in ONNX.

    A subclass states all that is known of the operator. Only `infer` is required.
    """

    name: ClassVar[str] = "Op"
    domain: ClassVar[str] = ""
    view: ClassVar[View | None] = None
    viewed = 0
    """Which input a view is of."""
    stream = 0
    """The CUDA stream that its outputs are allocated on. Each has pools of its own."""
    in_place: ClassVar[bool] = False
    """Whether its first output may take the storage of a dying input of the same shape."""
    random: ClassVar[bool] = False
    """Whether equal inputs may give different outputs, so that it is never folded."""
    has_rule: ClassVar[bool] = True
    rounds: ClassVar[bool] = False
    """Whether it computes sizes in floating point, so that a formula can be off by one."""
    never_saved: ClassVar[bool] = False
    """Whether the backward pass always recomputes its output, in place of saving it."""
    returns_body_outputs: ClassVar[bool] = False
    """Whether a body's outputs are the node's own."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, opset: int = LATEST_OPSET, /, **attrs: Any) -> None:
        self.opset, self.attrs = opset, attrs
        self._key = (type(self), opset, tuple(attrs.items()))
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by its name, which fails for one made by `variant`."""
        return _restored, (vars(type(self)).get("_recipe", type(self)), self.opset, self.attrs)

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Inferred:
        """The outputs' types from the inputs', which are None where omitted.

        Types beyond the outputs that the node uses are ignored. Raise `Conflict` for inputs that
        cannot be right. Reading an unknown rank or value raises `Undetermined`: let it pass.
        """
        raise Undetermined

    def scratch(self, node: Node, runtime: str) -> Dim:
        """For an operator of your own: bytes that its kernel holds only while it runs.

        `runtime` is the target's name. What a runtime's own kernels hold is the target's to say.
        """
        return 0

    def strides(self, node: Node, given: Strides) -> Strides | None:
        """For a view: its outputs' strides from the viewed input's, or None if it must copy."""
        shape = node.writes[0].shape
        if self.view is View.FLAT:
            return reshaped(node.reads[self.viewed].shape, given, shape)
        return (None,) * len(shape)

    def runs_body(self, node: Node, index: int) -> Dim:
        """1 at the dimensions at which this one of a node's bodies may run, and 0 at others."""
        return 1

    def returned(self, node: Node, body: Graph) -> dict[Tensor, Tensor]:
        """The outputs of a body that are the node's own outputs, and so are counted once."""
        pairs = zip(body.outputs, node.outputs) if self.returns_body_outputs else ()
        return {inner: outer for inner, outer in pairs if outer}

    def body_scratch(self, node: Node) -> Sequence[Dim]:
        """Bytes that the node itself holds while each of its bodies runs, and then after them."""
        return [0] * (len(node.bodies) + 1)

    def counts_worst_case(self, node: Node) -> bool:
        """Whether data decides what the node runs, so that a run may need less than is counted."""
        return False

    def flops(self, node: Node) -> Dim:
        """Floating-point operations. Without a better rule, one for each element written."""
        return 0 if self.view else sum(tensor.type.size for tensor in node.writes)

    def gradient(self, back: Backward, index: int) -> Tensor | None:
        """Emit the gradient of input `index`. Broadcasting is undone by the caller."""
        raise NotImplementedError(f"{self.name} has no gradient rule")

    def ints(self, attribute: str, given: TensorType | None) -> tuple[int, ...] | None:
        """Integers that are an input in newer opsets and an attribute in older ones."""
        return given.ints() if given is not None else self.attrs.get(attribute)

    def sizes(self, attribute: str, given: TensorType | None) -> tuple[Dim | None, ...] | None:
        """The same for sizes, which may be symbolic or not known."""
        return given.sizes() if given is not None else self.attrs.get(attribute)


def variant(name: str, bases: tuple[type[Op], ...], /, **members: Any) -> type[Any]:
    """A class of operators made at run time. A pickle keeps its bases and its plain members."""
    plain = tuple(item for item in members.items() if isinstance(item[1], str | bool))
    recipe = (name, tuple(vars(base).get("_recipe", base) for base in bases), plain)
    return type(name, bases, {**members, "_recipe": recipe})


@cache
def _class_of(recipe: Any) -> type[Op]:
    if isinstance(recipe, type):
        return recipe
    name, bases, members = recipe
    return variant(name, tuple(map(_class_of, bases)), **dict(members))


def _restored(recipe: Any, opset: int, attrs: dict[str, Any]) -> Op:
    rule = _class_of(recipe)
    op = rule.__new__(rule)
    Op.__init__(op, opset, **attrs)
    return op


class Backward(Protocol):
    """What a gradient rule sees of one node. Whatever it passes to `emit` stays alive till then."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    """The gradient of each output that has one."""

    @property
    def grad(self) -> Tensor:
        """The gradient of the first output."""

    def emit(self, op: Op, *inputs: Tensor, overwrites: int | None = None) -> Tensor: ...

    def emit_all(self, op: Op, *inputs: Tensor) -> Sequence[Tensor]:
        """All outputs of a node. Asked again for another input, it is not emitted again."""


class Context:
    """What a shape rule may ask and state while it infers one node."""

    def __init__(self, node: str, op: Op, output_count: int) -> None:
        self.node, self.op, self.output_count = node, op, output_count
        self.constraints: list[tuple[tuple[Dim, ...], str]] = []
        self.assumptions: list[Dim] = []
        self.bodies: list[Graph] = []
        self.warnings: list[str] = []
        self.unknown_count = 0
        self.facts = Facts()

    def run(self, inputs: Sequence[TensorType | None]) -> tuple[TensorType, ...]:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        for kind in filter(None, given):
            for size in kind.known_shape or ():
                self.facts.state(size)
        result = self.op.infer(self, *given)
        types = (result,) if isinstance(result, TensorType) else tuple(result)
        types = tuple(map(self._simplified, types)) if self.facts else types
        if not any(map(has_long_formula, types)):
            return types
        named = cache(self._named)
        return tuple(shortened(kind, named) for kind in types)

    def _named(self, size: Dim) -> Dim:
        """A symbol for a size whose formula is too long. Inference with numbers replaces it."""
        return self.unknown(low=int(max(range_of(size)[0], 0)), cause="length")

    def _simplified(self, kind: TensorType) -> TensorType:
        shape = kind.known_shape and tuple(map(self.facts.simplify, kind.known_shape))
        return TensorType(kind.dtype, shape, kind.value, kind.members)

    def unknown(
        self, bound: Dim | None = None, low: int = 0, cause: Cause = "data", label: str = ""
    ) -> Dim:
        """A new symbol, named after the node, for a size that data decides."""
        if bound == low:
            return low
        self.unknown_count += 1
        label = label or f"size{self.unknown_count if self.unknown_count > 1 else ''}"
        name = dims.name_after(self.node, label, self.op.name)
        high = None if bound is None else range_of(bound)[1]
        origin = Unknown(self.node, self.op.name, bound, cause)
        return dims.symbol(name, low, high if isinstance(high, int) else None, origin)

    def shape(self, sizes: Iterable[Dim | None]) -> Shape:
        """These sizes, with a new symbol for each that is not known."""
        return tuple(self.unknown() if size is None else size for size in sizes)

    def require_zero(self, options: Sequence[Dim], reason: str) -> None:
        """One of the options must be 0: now if that can be decided, else at every binding."""
        verdicts = [dims.equal(option, 0) for option in options]
        if all(verdict is False for verdict in verdicts):
            raise Conflict(reason)
        if not any(verdicts):
            open_options = tuple(o for o, verdict in zip(options, verdicts) if verdict is None)
            self.constraints.append((open_options, reason))

    def require_at_least(self, size: Dim, least: Dim, reason: str) -> None:
        if not dims.less_equal(least, size):
            self.require_zero([self.facts.simplify(dims.minimum(size - least, 0))], reason)
            self.facts.state(size - least)

    def assume_at_least(self, size: Dim, least: Dim) -> None:
        """The rule's formula assumes `size >= least`. Otherwise it is inferred with numbers."""
        if not dims.less_equal(least, size):
            self.assumptions.append(size - least)
            self.facts.are_assumed = True

    def same(self, a: Dim, b: Dim, reason: str) -> Dim:
        """Require two sizes to be equal, and return the simpler expression."""
        if a != b:
            a, b = self.facts.simplify(a), self.facts.simplify(b)
            self.require_zero([a - b], reason)
        return min(a, b, key=_vagueness)

    def broadcast(self, *shapes: Shape) -> Shape:
        """numpy's broadcasting. Two symbols are not merged, since either may be 1."""
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                both = self._broadcast_sizes(result[axis], size)
                result[axis] = self._named(both) if len(shapes) > 2 and is_long(both) else both
        return tuple(result)

    def _broadcast_sizes(self, a: Dim, b: Dim) -> Dim:
        if a != b:
            a, b = self.facts.simplify(a), self.facts.simplify(b)
        if a == b or a == 1 or b == 1:
            return b if a == 1 else a
        self.require_zero([a - b, a - 1, b - 1], "the shapes do not broadcast")
        for size in sorted((a, b), key=_vagueness):
            if dims.equal(size, 1) is False:
                return size
        plain, other = sorted((a, b), key=_vagueness)
        if dims.equal(plain, unless_empty(other, plain)):
            return plain  # An empty axis wins over one of size 1.
        (x, x_filled), (y, y_filled) = _unless_zero(a), _unless_zero(b)
        if _vagueness(other)[0]:  # The size depends on data, so it is an upper bound in any case.
            return dims.maximum(x, y)
        return dims.maximum(x, y) * dims.maximum(dims.minimum(x_filled, y_filled), 0)


def _unless_zero(size: Dim) -> tuple[Dim, Dim]:
    """Factor a size into a value and a 0/1 flag, so that chained broadcasts do not nest."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        for factor in map(from_atom, size.terms[0][0]):
            rest = size // factor
            if range_of(factor) == (0, 1) and dims.less_equal(factor, rest):
                return rest, factor
    return size, dims.minimum(size, 1)


def _vagueness(size: Dim) -> tuple[bool, int]:
    if isinstance(size, int):
        return False, 0
    return any(symbol.unknown for symbol in size.symbols), len(size.text)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Conflict(f"axis {axis} is outside a rank of {rank}")
    return axis % rank


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """The shape with these sizes, or none, in the place of one axis."""
    axis = normal_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


_registry: dict[tuple[str, str], type[Op]] = {}
_USUAL_FAMILIES = "elementwise indexing layout norms products reduce slicing sources unary"
OpClass = TypeVar("OpClass", bound=type[Op])


def register(*names: str, domain: str = "") -> Callable[[OpClass], OpClass]:
    """Make a class the rule for these operators of a domain, or for the one that it is named."""

    def decorate(cls: OpClass) -> OpClass:
        if not cls.__module__.startswith("liverange."):
            _load_families()  # So that a user's rule replaces ours, and not the other way round.
        if not names:
            cls.domain = domain
            _registry[domain, cls.name] = cls
        for name in names:
            _registry[domain, name] = variant(name, (cls,), domain=domain, name=name)
        return cls

    return decorate


def find_op(name: str, domain: str = "") -> type[Op] | None:
    """Imports files of operators until one has it, so most runs load only half of them."""
    key = ("" if domain == "ai.onnx" else domain, name)
    for family in () if key in _registry else _families():
        importlib.import_module(family)
        if key in _registry:
            break
    return _registry.get(key)


def make_op(name: str, /, **attrs: Any) -> Op:
    """An operator of ONNX's default domain, or one of our kernels, by name."""
    found = find_op(name) or find_op(name, KERNELS)
    if found is None:
        raise unknown_name("operator", name, (n for d, n in _registry if d in ("", KERNELS)))
    return found(**attrs)


def _load_families() -> None:
    for family in _families():
        importlib.import_module(family)


@cache
def _families() -> list[str]:
    package = importlib.import_module("liverange.ir.ops")
    found = (
        module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    return sorted(found, key=lambda name: name.rpartition(".")[2] not in _USUAL_FAMILIES.split())
