"""The shapes that a file declares: for inputs they are the truth, for the rest a last resort."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from liverange.frontends.onnx.values import check_rank, text
from liverange.ir import dtypes
from liverange.ir.symbolic.dims import Dim, Expr, name_after, symbol
from liverange.ir.symbolic.parsing import parse_dim
from liverange.ir.tensors import TensorType
from liverange.support.errors import UsageError, unknown_name
from liverange.support.notes import Note

if TYPE_CHECKING:
    import onnx

Stated = int | str | None
"""A dimension as a file states it: a number, a name or an expression, or nothing."""

_PLACEHOLDERS = frozenset({"", "?", "-1", "*", "none", "null"})
_NAMES = re.compile(r"\b[^\W\d]\w*\b(?!\s*\()")
_OPERATORS = re.compile(r"[-+*/%(]")
# A bare hyphen or slash is punctuation, as in `seq-len`, unless other inputs have the names.
_ARITHMETIC = re.compile(r"[+*%(]|//|\s[-/]\s")


def stated_shape(kind: onnx.TypeProto) -> list[Stated] | None:
    """The shape of a tensor, or of the tensors in a sequence or an optional."""
    tensor = _innermost(kind)
    if not tensor.HasField("shape") or _is_map(kind):
        return None
    check_rank(len(tensor.shape.dim), "a declared shape")
    return [_stated(dim) for dim in tensor.shape.dim]


def stated_text(shape: Iterable[Stated]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def _stated(dim: onnx.TensorShapeProto.Dimension) -> Stated:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = text(dim.dim_param).strip()
    if name.isascii() and name.isdigit() and len(name) < 20:
        return int(name)
    return None if name.lower() in _PLACEHOLDERS else name


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor:
    which = kind.WhichOneof("value")
    if which in ("optional_type", "sequence_type"):
        return _innermost(getattr(kind, which).elem_type)
    if which == "map_type":
        return _innermost(kind.map_type.value_type)
    return kind.sparse_tensor_type if which == "sparse_tensor_type" else kind.tensor_type


def _is_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    is_around = which in ("optional_type", "sequence_type")
    return _is_map(getattr(kind, which).elem_type) if is_around else which == "map_type"


def _is_sequence(kind: onnx.TypeProto) -> bool:
    if kind.HasField("optional_type"):
        return _is_sequence(kind.optional_type.elem_type)
    return bool(kind.HasField("sequence_type"))


def read_type(
    kind: onnx.TypeProto, sizes: Iterable[Dim] | None = None, length: Callable[[], Dim] = int
) -> TensorType:
    """A declared type with these sizes. A sequence gets `length()` members, by default none."""
    dtype = dtypes.dtype(_innermost(kind).elem_type)
    tensor = TensorType(dtype, None if sizes is None else tuple(sizes))
    if not _is_sequence(kind):
        return tensor
    count = length()
    return TensorType(dtype, None, members=((tensor, count),) if count != 0 else ())


class Dimensions:
    """Gives a size to each dimension of a model's inputs."""

    def __init__(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        dims: Mapping[str, Dim],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self.bound, self.given = dims, shapes
        self.stated = {text(value.name): stated_shape(value.type) for value in inputs}
        self.named: dict[str, Dim] = {}
        self.warnings: list[str] = []
        self.overridden = False
        """Whether a given shape contradicts the file, whose other shapes are then stale."""
        self._zeroed: set[str] = set()
        self._settle_zeros()
        for name, shape in shapes.items():
            self._take_given(name, shape)
        texts = [d for shape in self.stated.values() for d in shape or () if isinstance(d, str)]
        # Plain names come first, since expressions refer to them.
        for name in sorted(dict.fromkeys(texts), key=lambda name: bool(_OPERATORS.search(name))):
            if name not in self.named:
                self.named[name] = self._meaning(name)

    def input_type(self, value: onnx.ValueInfoProto) -> TensorType:
        name = text(value.name)
        stated = self.stated[name]
        sizes: Iterable[Dim] | None = None
        if name in self.given:
            sizes = map(int, self.given[name])
        elif stated is not None:
            sizes = [self._input_size(name, axis, dim) for axis, dim in enumerate(stated)]
        elif _is_map(value.type):
            self.warnings.append(
                Note(
                    "input-without-shape",
                    f"input {name!r} declares no shape, as a map cannot, so it is not counted.",
                )
            )
        elif _innermost(value.type).elem_type:
            self.warnings.append(
                Note(
                    "input-without-shape",
                    f"input {name!r} declares no shape, so it is not counted. "
                    f"Give it with --input {name}=2x3x224x224.",
                    "inputs",
                )
            )
        return read_type(value.type, sizes, lambda: self._unnamed(name, "length"))

    def size(self, dim: Stated) -> Dim | None:
        """A dimension declared anywhere in the file, if the inputs decide it."""
        return parse_dim(dim, self.named) if isinstance(dim, str) else dim

    def _input_size(self, name: str, axis: int, dim: Stated) -> Dim:
        if dim is None:
            return self._unnamed(name, f"dim{axis}")
        return self.named[dim] if isinstance(dim, str) else dim

    def unused_name(self, tensor: str, label: str, others: Container[str] = ()) -> str:
        """A name for a tensor's dimension that has none, such as `pixels_dim0`."""
        stem = name_after(tensor, "")[:-1]
        name, count = f"{stem}_{label}", 1
        while name in self.named or name in others:
            count += 1
            name = f"{stem}{count}_{label}"
        return name

    def _unnamed(self, tensor: str, label: str) -> Dim:
        return self._symbol(self.unused_name(tensor, label), low=int(tensor not in self._zeroed))

    def _symbol(self, name: str, low: int = 1) -> Dim:
        self.named[name] = self.bound.get(name, symbol(name, low))
        return self.named[name]

    def _meaning(self, name: str) -> Dim:
        if name in self.bound or not _OPERATORS.search(name):
            return self._symbol(name)
        size = parse_dim(name, self.named)
        new = {found for found in _NAMES.findall(name) if found not in self.named}
        if size is None and len(new) == 1 and _ARITHMETIC.search(name):
            root = new.pop()  # As in `32*h`, where no input has `h` itself.
            if isinstance(parse_dim(name, {**self.named, root: symbol(root)}), Expr):
                self._symbol(root)
                size = parse_dim(name, self.named)
        if isinstance(size, int) and size < 0:
            raise UsageError(
                f"the input dimension {name!r} would be {size}. Give larger sizes.", option="dims"
            )
        return self._symbol(name) if size is None else size

    def _take_given(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.stated:
            raise unknown_name("input", name, self.stated, option="inputs")
        if not all(isinstance(size, Integral) and int(size) >= 0 for size in shape):
            raise UsageError(
                f"the shape of input {name!r} must be whole numbers, not {shape}.", option="inputs"
            )
        stated = self.stated[name]
        if stated is not None and len(stated) != len(shape):
            raise UsageError(
                f"input {name!r} is {stated_text(stated)}, so it takes {len(stated)} "
                f"size{'s' * (len(stated) != 1)} and not {len(shape)}.",
                option="inputs",
            )
        for dim, size in zip(stated or (), map(int, shape)):
            expected: Dim | None = None if isinstance(dim, str) else dim
            if isinstance(dim, str):  # Other inputs with this dimension follow.
                expected = self.named.setdefault(dim, self.bound.get(dim, size))
            self.overridden |= expected is not None and expected != size

    def _settle_zeros(self) -> None:
        """Old converters write 0 for a dynamic size, and runtimes take it for an empty axis."""
        for name, shape in self.stated.items():
            if shape is None or 0 not in shape:
                continue
            # No model is made for empty batches or images, but some take an empty cache or list.
            is_dynamic = len(shape) > 1 and (shape[0] == 0 or shape.count(0) > 1)
            if is_dynamic or name in self.given:
                self.stated[name] = [dim or None for dim in shape]
                self._zeroed.add(name)
            if name not in self.given:
                self.warnings.append(
                    Note(
                        "zero-size-input",
                        f"input {name!r} declares a size of 0, which is taken as "
                        f"{'dynamic' if is_dynamic else 'empty'}. If that is wrong, give its shape "
                        f"with --input {name}=2x3x224x224.",
                        "inputs",
                    )
                )


def contradicts(stated: Sequence[Stated], inferred: Sequence[Dim]) -> bool:
    """Whether a declared shape is wrong, or frozen where the inferred one follows the inputs."""
    if len(stated) != len(inferred):
        return True
    return any(
        isinstance(dim, int) and dim != 0 and dim != size and _is_plain(size)
        for dim, size in zip(stated, inferred)
    )


def _is_plain(size: Dim) -> bool:
    """A size with a minimum or a division in it may be a constant that we failed to simplify."""
    if isinstance(size, int):
        return True
    factors = (factor for monomial, _ in size.terms for factor in monomial)
    return all(factor.kind == "symbol" and not factor.unknown for factor in factors)


def completed(
    inferred: TensorType, kind: onnx.TypeProto, size: Callable[[Stated, str], Dim]
) -> TensorType:
    """An inferred type, with what it lacks from the declared one. `size` also gets a label."""
    stated = stated_shape(kind)
    sizes = inferred.known_shape
    if sizes is None and stated is not None:
        # A declared 0 is as likely to mean "dynamic" as "empty".
        sizes = tuple(size(dim or None, f"dim{axis}") for axis, dim in enumerate(stated))
    declared = read_type(kind, sizes, lambda: size(None, "length"))
    if inferred.dtype == dtypes.UNKNOWN or declared.members is not None:
        return declared
    return TensorType(inferred.dtype, sizes)
