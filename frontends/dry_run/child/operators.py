"""Gives small tensors their true values, so that masks, lengths and counts take their real path.

Each CUDA kernel runs as it is, which makes its real allocations and computes nothing. If a result
is small and its inputs have values, the CPU's kernel then computes it into the mock's memory.
Doing that at the dispatcher's last step also covers the backward pass, and calls from C++.
"""

import re
from collections.abc import Callable
from functools import cache, cached_property
from itertools import count
from typing import Any

import torch

from liverange.frontends.dry_run.child import findings, values
from liverange.frontends.dry_run.child.patching import replace_kernel, wrap
from liverange.frontends.dry_run.child.stand_ins import stand_in, tests_finiteness
from liverange.frontends.dry_run.child.values import Worth, on_host, tensors_in

Kernel = Callable[..., Any]

_LEFT_ALONE = re.compile(
    r"empty.*|resize.*|_resize.*|set_|record_stream|is_set_to|_assert.*|_amp_foreach.*|.*sparse.*"
    r"|view.*|as_strided|unfold|_reshape_alias|mm|bmm|silu.*|gelu.*|_scaled_dot_product.*"
)
"""These write no values, or only floats into new tensors. They are also the most called."""
_BOXES_BADLY = {"pow.Tensor_Tensor_out"}
"""`2 ** x` calls this with a number on the GPU, which PyTorch cannot hand to Python."""
_NOT_COMPUTED = re.compile(
    r"_foreach_.*|_fused_.*|.*_backward.*|.*conv.*|.*mm|.*(batch|layer|group)_norm.*|.*attention.*"
)
"""A model's layers are not computed, however small they are."""
_OVERWRITES = re.compile(r"(fill|zero|random|normal|uniform|bernoulli|exponential)_")
_SIZED_BY_VALUES = ("bincount", "repeat_interleave")
_UNIQUE = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
_COPIES_BETWEEN_CALLS = 5000
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def install(taken: set[str], now_and_then: Callable[[], None]) -> None:
    """`taken` names the operators that have another kernel of ours."""
    copies = count(1)

    def copy(*args: Any) -> Any:
        if next(copies) % _COPIES_BETWEEN_CALLS == 0:
            now_and_then()
        return _copy(*args)

    special: dict[str, Kernel] = {
        "copy_": copy,
        "_local_scalar_dense": _item,
        "equal": _equal,
        "nonzero": _nonzero,
        "nonzero.out": _nonzero,
        **{name: _unique(name) for name in _UNIQUE},
    }
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space, _, name = qualified.partition("::")
        is_left = name in taken or name in _BOXES_BADLY or _LEFT_ALONE.fullmatch(name.split(".")[0])
        if space == "aten" and not is_left:
            special.setdefault(name, _Operator(name))
    for name, kernel in special.items():
        replace_kernel(name, "CUDA", kernel)
    wrap(torch.ops, "load_library", _load_extension)


def _load_extension(load: Callable[[str], None], path: str) -> None:
    """An extension's kernel, such as torchvision's, may write over a tensor that it filled."""
    known = set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
    load(path)
    for name in set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")) - known:
        replace_kernel(name, "CUDA", _extension)


def _extension(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    result = kernel(*args, **kwargs)
    for output in tensors_in(result):
        if output.dtype is torch.int64:  # Indices, such as those of the boxes that NMS keeps.
            findings.unknown_size()
        if output.is_cuda and values.is_small(output):
            values.mark(output, Worth.JUNK)
    return result


class _Operator:
    def __init__(self, name: str) -> None:
        self._name, _, self._overload = name.partition(".")

    @cached_property
    def _op(self) -> Any:
        return getattr(getattr(torch.ops.aten, self._name), self._overload or "default")

    @cached_property
    def _tensor_slots(self) -> list[int]:
        arguments = self._op._schema.arguments
        return [i for i, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]

    @cached_property
    def _written_slots(self) -> list[int]:
        arguments = self._op._schema.arguments
        return [i for i, a in enumerate(arguments) if a.is_write and not a.kwarg_only]

    @cached_property
    def _out_names(self) -> list[str]:
        return [a.name for a in self._op._schema.arguments if a.is_write and a.kwarg_only]

    @cached_property
    def _is_computed(self) -> bool:
        return not _NOT_COMPUTED.fullmatch(self._name)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether it writes only a new tensor, and by one kernel."""
        is_simple = torch.Tag.pointwise in self._op.tags or self._name == "mean"
        return is_simple and not self._op._schema.is_mutable and self._tensor_slots[:1] == [0]

    def __call__(self, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain and values.is_junk_float(args[0]):  # Most calls of a model end here.
            result = kernel(*self._with_tensors(args, _any_scalar), **kwargs)
            if isinstance(result, torch.Tensor) and result.dtype.is_floating_point:
                return result
            self._make_up(args, [t for t in tensors_in(result) if values.is_small(t)])
            return result
        written = tensors_in([args[i] for i in self._written_slots]) if self._written_slots else []
        before = [self._saved(tensor) for tensor in written] if self._is_computed else []
        if self._name in _SIZED_BY_VALUES:
            self._check_size(args, kwargs)
        result = kernel(*self._with_tensors(args, _any_scalar), **kwargs)
        outputs = written or tensors_in(result)
        if small := [t for t in outputs if t.is_cuda and values.is_small(t)]:
            # The kernel may have called others, which computed their part already.
            for tensor, (old_values, old_worth) in zip(written, before):
                if old_values is not None:
                    on_host(tensor).copy_(old_values)
                    tensor.untyped_storage().dry_worth = old_worth
            if len(small) < len(outputs) or not self._compute(args, kwargs, outputs):
                self._make_up(args, small)
        return result

    @staticmethod
    def _saved(tensor: Any) -> tuple[Any, Worth]:
        worth = values.worth(tensor)
        return None if worth is Worth.JUNK else on_host(tensor).clone(), worth

    def _check_size(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_given = kwargs.get("output_size") or (len(args) > 2 and args[2])
        if values.worth(args[0]) is not Worth.TRUE and not is_given:
            findings.unknown_size()

    def _with_tensors(self, args: tuple[Any, ...], convert: Kernel) -> Any:
        """The 2 of `x * 2` arrives as a number, where the kernel takes a tensor."""
        for slot in self._tensor_slots:
            if type(args[slot]) in _NUMBERS:
                args = (*args[:slot], convert(args[slot], args), *args[slot + 1 :])
        return args

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]) -> bool:
        if not self._is_computed:
            return False
        read = args[1:] if _OVERWRITES.fullmatch(self._name) else args
        read = args[:1] if self._name in ("_cummax_helper", "_cummin_helper") else read
        options = [value for name, value in kwargs.items() if name not in self._out_names]
        worth = Worth.TRUE
        for tensor in tensors_in([read, options]):
            own = values.worth(tensor)
            if own is Worth.JUNK:
                return False
            worth = max(worth, own)
        if worth is not Worth.TRUE and tests_finiteness(self._name, args):
            return False
        given = _for_host(self._with_tensors(args, _true_scalar))
        try:
            result = self._op(*given, **{k: _for_host(v) for k, v in kwargs.items()})
        except (RuntimeError, IndexError):  # The CPU lacks this kernel, or a guess is out of range.
            return False
        if self._written_slots or self._out_names:
            for output in outputs:
                values.mark(output, worth)
            return True
        results = tensors_in(result)
        if [t.shape for t in results] != [t.shape for t in outputs]:
            return False
        for output, computed in zip(outputs, results):
            values.write(output, computed, worth)
        return True

    def _make_up(self, args: tuple[Any, ...], outputs: list[Any]) -> None:
        for output in outputs:
            if values.is_discrete(output) and output.dtype is not torch.uint8:
                values.write(output, *stand_in(self._name, args, output))
            else:
                values.mark(output, Worth.JUNK)


def _any_scalar(number: complex, args: tuple[Any, ...]) -> Any:
    """On the device only its type matters, which must give the result that the number gives."""
    tensor = next(arg for arg in args if isinstance(arg, torch.Tensor))
    return _one(torch.result_type(tensor, number))


@cache
def _one(dtype: Any) -> Any:
    return torch.ones((), dtype=dtype, device="cpu")


def _true_scalar(number: complex, _: object = None) -> Any:
    return torch.scalar_tensor(number, dtype=_NUMBERS[type(number)], device="cpu")


def _for_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return on_host(value)
    if isinstance(value, list | tuple):
        return [_for_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _copy(kernel: Kernel, target: Any, source: Any, *rest: Any) -> Any:
    if type(source) in _NUMBERS:
        source = _true_scalar(source)
    if values.is_junk_float(source) and values.is_junk_float(target):
        return kernel(target, source, *rest)
    if source.is_meta or source._is_zerotensor():
        return kernel(target, source, *rest)
    worth = values.worth(source)
    kernel(target, source, *rest)
    if target.is_cuda:
        if worth is not Worth.JUNK:
            values.write(target, on_host(source), worth)
        elif values.is_small(target):
            values.mark(target, worth)
        return target
    if worth is not Worth.TRUE:
        findings.unknown_read(values.is_discrete(source))
    if values.is_small(target) or target.dtype in (torch.int64, torch.int32, torch.bool):
        target.copy_(values.readable(source))
    values.mark(target, worth)
    return target


def _item(_: Kernel, tensor: Any) -> Any:
    if values.worth(tensor) is not Worth.TRUE:
        findings.unknown_read(values.is_discrete(tensor))
    return values.readable(tensor).item()


def _equal(kernel: Kernel, first: Any, second: Any) -> bool:
    kernel(first, second)
    if first.shape == second.shape and max(map(values.worth, (first, second))) is not Worth.TRUE:
        findings.unknown_read(True)
    return bool(torch.equal(values.readable(first), values.readable(second)))


def _nonzero(_: Kernel, mask: Any, out: Any = None) -> Any:
    """It sizes `x[mask]` and `torch.where(mask)` too, in both passes."""
    worth, found = values.worth(mask), None
    if worth is Worth.ROUTED:
        findings.unknown_size()
    if worth in (Worth.TRUE, Worth.ROUTED):
        found = on_host(mask).nonzero()
    else:
        findings.worst_case()
        if mask.numel() * mask.dim() <= values.MOST_INTEGERS:
            found = torch.ones(mask.shape, dtype=torch.bool, device="cpu").nonzero()
    rows = mask.numel() if found is None else len(found)
    if out is None:
        out = torch.empty(mask.dim(), rows, dtype=torch.int64, device=mask.device).t()
    else:
        out.resize_(rows, mask.dim())
    if found is not None:
        values.write(out, found, Worth.GUESSED if worth is Worth.JUNK else worth)
    return out


def _unique(name: str) -> Kernel:
    def run(_: Kernel, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        worth = values.worth(tensor)
        if worth is Worth.ROUTED:
            findings.unknown_size()
        if worth in (Worth.TRUE, Worth.ROUTED):
            given = on_host(tensor)
        else:
            findings.worst_case()
            given, worth = (
                torch.arange(tensor.numel(), device="cpu").view(tensor.shape),
                Worth.GUESSED,
            )
        found = getattr(torch.ops.aten, name)(given, *args, **kwargs)
        # The real kernel sorts a copy, with its indices, in double buffers.
        _sorting = tensor.new_empty(2 * tensor.numel() * (tensor.itemsize + 8), dtype=torch.uint8)
        dtypes = [tensor.dtype, torch.int64, torch.int64]
        results = [tensor.new_empty(t.shape, dtype=dtype) for t, dtype in zip(found, dtypes)]
        for result, computed in zip(results, found):
            values.write(result, computed, worth)
        return tuple(results)

    return run
