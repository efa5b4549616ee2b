"""Checks on the options that training and serving share."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from liverange.analysis.binding import Dims
from liverange.analysis.target import Target, find_target
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WeightFormat, weight_format
from liverange.ir.errors import UsageError, unknown_name

MAX_COUNT = 10**9

Setup = TypeVar("Setup")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def make_setup(kind: type[Setup], options: Mapping[str, Any]) -> Setup:
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in options.keys() - names:
        raise unknown_name("option", name, names)
    return kind(**{name: _plain(value) for name, value in options.items() if value is not None})


def _plain(value: Any) -> Any:
    """numpy's numbers, as from a loop over `arange`, become Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def expect_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown_name(flag(name), str(value), choices)


def expect_count(name: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> None:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or not least <= operator.index(value) <= most:
        raise UsageError(
            f"{flag(name)} must be a whole number from {least} to {most:,}, not {value!r}."
        )


def expect_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{flag(name)} must be true or false, not {value!r}.")


def with_sizes(dims: Dims | None, **sizes: int | None) -> dict[str, int | str]:
    """`--batch` and `--seq` are dimensions like any other."""
    if not isinstance(dims or {}, Mapping):
        raise UsageError(f'dims must be a dict such as {{"seq": 512}}, not {dims!r:.60}.')
    merged = dict(dims or {})
    for name, size in sizes.items():
        if size is not None:
            expect_count(name, size, most=2**62)
            if str(merged.setdefault(name, size)) != str(size):
                raise UsageError(f"{name} is given twice, as {flag(name)} and with --dim.")
    return merged


def stateful_target(target: Target | str, align: int | None) -> Target:
    """Under any target, an update of the weights or the cache makes no second copy of them."""
    found = find_target(target, align)
    if found.overwrites:
        return found
    assumes = "; ".join(filter(None, (found.assumes, "updates are in place")))
    return dataclasses.replace(found, overwrites=True, assumes=assumes)


def listed(values: Iterable[int]) -> str:
    return ", ".join(map(str, values))


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def expect_layout(model: Architecture, tp: int, pp: int, interleave: int = 1) -> None:
    widths = [model.heads]
    widths += [model.ffn] if not all(map(model.has_experts, range(model.layers))) else []
    widths += [model.experts.width, model.experts.shared_width] if model.experts else []
    kv_heads = model.kv_heads
    valid = [t for t in divisors(math.gcd(*widths)) if kv_heads % t == 0 or t % kv_heads == 0]
    if tp not in valid:
        raise UsageError(
            f"--tp {tp} does not divide {model.name}'s {model.heads} heads ({kv_heads} for keys "
            f"and values) and its feed-forward width. These would work: {listed(valid)}."
        )
    if pp * interleave > model.layers:
        chunks = f" with {interleave} chunks each" if interleave > 1 else ""
        raise UsageError(
            f"{pp} stages{chunks} need more than {model.name}'s {model.layers} layers. "
            f"--pp{' times --interleave' if chunks else ''} can be from 1 to {model.layers}."
        )


def expect_context(model: Architecture, dims: Dims, sweep: object = None) -> None:
    swept = sweep.get("seq") if isinstance(sweep, Mapping) else None
    given = map(str, [dims.get("seq"), *(swept if isinstance(swept, Collection) else ())])
    seq = max((int(size) for size in given if size.isdecimal() and len(size) < 20), default=0)
    if not model.rotary_dim and seq > model.context:
        raise UsageError(
            f"{model.name} has learned only {model.context:,} positions, so seq cannot be {seq:,}. "
            f"For a model with more, add --set max_position_embeddings={seq}."
        )


def context_notes(model: Architecture, dims: Mapping[str, object]) -> list[str]:
    seq = dims.get("seq")
    if isinstance(seq, int) and seq > model.context:
        return [f"seq={seq:,} is past the model's own context limit of {model.context:,} tokens."]
    return []


def frozen_format(model: Architecture, name: str | None) -> WeightFormat | None:
    """The format that is asked for, or else the checkpoint's own."""
    if name is not None:
        return weight_format(name)
    if isinstance(model.stored_as, str):
        raise UsageError(
            f"{model.name} is quantised with {model.stored_as!r} in a way that is not understood. "
            "Name the nearest format with --weights."
        )
    return model.stored_as
