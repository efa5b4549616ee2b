"""`diff`: whether memory grew from one model or saved plan to another, and where."""

import os
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

from liverange.analysis.binding import Dims, dim_flags, expect_dims
from liverange.commands.diff import questions
from liverange.commands.diff.changes import module_changes, tensor_changes
from liverange.commands.diff.migration import settings_of
from liverange.commands.diff.questions import NOT_TAKEN
from liverange.commands.diff.saved_plans import saved_plan
from liverange.frontends.loading import Model
from liverange.ir.tensors import shape_text
from liverange.results.diff import Diff, DiffBasis, Side
from liverange.results.plan import Plan
from liverange.results.saved import SavedPlan
from liverange.support.errors import FileError, LiverangeError, UsageError, unknown_name
from liverange.support.notes import Note
from liverange.support.option_kinds import Switch
from liverange.support.options import flag
from liverange.support.progress import report_progress
from liverange.support.protection import keeping_inputs
from liverange.support.units import lacks_unit, parse_size, size_notes

Tolerance = float | str
_MOST_LISTED = 6


@keeping_inputs
def diff(
    before: Model,
    after: Model,
    dims: Dims | None = None,
    *,
    tolerance: Tolerance = "0%",
    train: bool = False,
    serve: bool = False,
    **options: Any,
) -> Diff:
    """Whether the peak or the required memory grew too much, or the job stopped fitting, and why.

    Each side is a model, a plan, or a saved plan's JSON. The options that a plan was given apply
    to a model on the other side, unless they are given here. `tolerance` is a share of the figure
    before, such as `"5%"` or 0.05, or a size. The other keywords are those of `plan`, or with
    `train` or `serve` those of that function.
    """
    share, size = _read_tolerance(tolerance)
    sources = (before, after)
    made = [s if isinstance(s, Plan | SavedPlan) else saved_plan(s) for s in sources]
    like = next((side for side in made if side is not None), None)
    command = _command(like, Switch().read("--train", train), Switch().read("--serve", serve))
    given = _given(command, dims, options, has_model=any(side is None for side in made))
    names = _name(before, "the first model"), _name(after, "the second model")
    for side, name in zip(made, names):
        if side is not None and side.peak_bytes is None:
            flags = dim_flags(map(str, side.unbound_dims))
            raise UsageError(f"{name} has no peak to compare. Plan it again with {flags}")
    old, new = (
        side if side is not None else _planned(command, source, name, given, like)
        for side, source, name in zip(made, sources, names)
    )
    _expect_peaks(old, new, given["dims"])
    doubts = list(_doubts(old, new))
    notes = [*doubts, *_differences(old, new), *_own_notes(old, new)]
    if like is not None and None in made:
        notes += _file_notes(like, given)
    basis = DiffBasis(
        names=names,
        is_settled=not doubts,
        modules=partial(module_changes, old, new),
        tensors=partial(tensor_changes, old, new),
    )
    notes += size_notes(tolerance=tolerance) if size else ()
    judged = ["peak_bytes", "required_bytes"] if _is_same_version(old, new) else ["peak_bytes"]
    allowed = {name: size + int(share * (getattr(old, name) or 0)) for name in judged}
    return Diff(old, new, allowed, notes, basis)


def _is_same_version(old: Side, new: Side) -> bool:
    """Versions that did not record their options also counted less in `required_bytes`."""
    return (questions.given_to(old) is None) == (questions.given_to(new) is None)


def _file_notes(like: Side, given: Mapping[str, Any]) -> Iterator[Note]:
    for name in questions.unreadable_files(like, given):
        yield Note(
            "config-file-absent",
            f"the plan's {flag(name)} is not here, so its saved settings apply. To see changes "
            "in it, give it again.",
            name,
        )


def _read_tolerance(given: Tolerance) -> tuple[Fraction, int]:
    """A share of the peak, or bytes. A bare 5 could be either, so it is refused."""
    text = f"{given:.20f}" if isinstance(given, float) and given < 1e-4 else str(given).strip()
    if found := re.fullmatch(r"\+?(\d{1,9}\.?\d{0,20}|\.\d{1,20})\s*(%?)", text):
        share = Fraction(found[1]) / (100 if found[2] else 1)
        if found[2] or share < 1:
            return share, 0
    try:
        if not lacks_unit(text):
            return Fraction(0), parse_size(text)
    except UsageError:
        pass
    raise UsageError(
        f"the tolerance cannot be {given!r:.60}. Write a share such as 5%, or a size such as "
        "10MiB.",
        "tolerance",
    )


def _command(like: Side | None, train: bool, serve: bool) -> str:
    if train and serve:
        raise UsageError("give --train or --serve, not both.")
    asked = "train" if train else "serve" if serve else None
    own = None if like is None else questions.command_of(like)
    if asked and own and asked != own:
        raise UsageError(f"the plan is from `{own}`, and that applies. Leave out --{asked}.")
    return own or asked or "analyze"


def _given(
    command: str, dims: Dims | None, options: Mapping[str, Any], has_model: bool
) -> dict[str, Any]:
    expect_dims(dims := dims or {})
    given = {name: value for name, value in options.items() if value is not None}
    if (given or dims) and not has_model:
        unused = flag(next(iter(given), "dim"))
        raise UsageError(
            f"both sides are plans already, so {unused} changes nothing. Leave it out."
        )
    sizes: dict[str, Any] = {name: given.pop(name) for name in ("batch", "seq") if name in given}
    if twice := next((name for name in sizes if name in dims), None):
        raise UsageError(f"{twice} is given twice, as {flag(twice)} and with --dim.", twice)
    valid = [name for name in questions.OPTIONS[command].declared() if name not in NOT_TAKEN]
    if stray := next((name for name in given if name not in valid), None):
        takers = [c for c, kind in questions.OPTIONS.items() if stray in kind.declared()]
        if not takers or stray in NOT_TAKEN:
            raise unknown_name("option", stray, valid, stray)
        is_flag = command == "analyze" and takers[0] != "dry-run"
        remedy = f"Add --{takers[0]}" if is_flag else "Leave it out"
        raise UsageError(f"{flag(stray)} is an option of {' and '.join(takers)}. {remedy}.", stray)
    return given | {"dims": {**dims, **sizes}}


def _name(source: Model, otherwise: str) -> str:
    if isinstance(source, Plan):
        return source.basis.name
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, SavedPlan) else otherwise


def _planned(
    command: str, model: Model, name: str, given: dict[str, Any], like: Side | None
) -> Plan:
    report_progress(f"Planning {name}")
    try:
        keywords = given if like is None else questions.keywords_of(like, given)
        return questions.ask(command, model, keywords, like)
    except LiverangeError as error:
        said = str(error) if name in str(error) else f"{name}: {error}"
        if like is not None and not (isinstance(error, FileError) and command == "analyze"):
            said += f"\nIt is planned as by `{command}`, with the settings of {_name(like, '')}."
        error.args = (said,)
        raise


def _expect_peaks(old: Side, new: Side, dims: Dims) -> None:
    """A gate that compared nothing would always pass."""
    unbound = dict.fromkeys([*old.unbound_dims, *new.unbound_dims])
    known = dict.fromkeys([*old.dims, *new.dims, *unbound])
    if stray := next((name for name in dims if name not in known), None):
        raise unknown_name("dimension", stray, known, "dims")
    if old.peak_bytes is None or new.peak_bytes is None:
        raise UsageError(f"the peak depends on the dimensions. Give them: {dim_flags(unbound)}")


def _doubts(old: Side, new: Side) -> Iterator[str]:
    if new.accuracy == "lower_bound":
        yield Note(
            "unknown-size", "some sizes after are not known, so the peak may have grown by more."
        )
    if settings_of(new).get("recompute") == "auto":
        yield Note(
            "adapts-to-budget",
            "--recompute auto recomputes more to fit, which hides growth from the peak.",
        )
    if settings_of(new).get("utilization"):
        had, has = (getattr(side, "kv_capacity_tokens", None) or 0 for side in (old, new))
        yield Note(
            "adapts-to-budget",
            "the KV cache is a pool of what is left, which hides growth from the peak. It had "
            f"room for {had:,} tokens, and has for {has:,}. For a gate, give no budget or device.",
        )


def _differences(old: Side, new: Side) -> Iterator[str]:
    """Where the two sides answer different questions, the model is not all that changed."""
    first, second = (_assumed(side, with_inputs=old.dims == new.dims) for side in (old, new))
    changed = [
        f"{name} from {value!s:.40} to {second[name]!s:.40}"
        for name, value in first.items()
        if second.get(name, value) != value
    ]
    if changed:
        more = f", and {len(changed) - _MOST_LISTED} more" if changed[_MOST_LISTED:] else ""
        yield Note(
            "settings-changed", f"these changed too: {', '.join(changed[:_MOST_LISTED])}{more}."
        )


def _assumed(side: Side, with_inputs: bool) -> dict[str, object]:
    command, settings = questions.command_of(side), settings_of(side)
    if not settings.get("utilization"):
        settings.pop("overhead", None)
    found = {"the command": command, "the target": side.target, "the order": side.order}
    inputs = [t for t in side.tensors if t.role == "input"] if with_inputs else []
    shapes = {f"input {tensor.name}": shape_text(tensor.shape) for tensor in inputs}
    dims = {name: size for name, size in side.dims.items() if name != "pool"}
    if side.options is not None:
        found |= {flag(n): side.options.get(n, "none") for n in ("set", "align", "allocator")}
    return {**found, **settings, **dims, **shapes}


def _own_notes(old: Side, new: Side) -> Iterator[str]:
    for side in (side for side in (old, new) if isinstance(side, SavedPlan)):
        if side.options is None:
            yield Note(
                "earlier-version",
                f"{side.name} is from an earlier version, which may have planned otherwise and "
                "did not record --set, --input or --align. If it had any of those, give them "
                "again.",
            )
        elif not _is_same_version(old, new) and questions.given_to(side) is None:
            yield Note(
                "earlier-version",
                f"{side.name} is from an earlier version, so all its settings apply and only the "
                "peak is judged. Save it again to judge the required memory too.",
            )
        if not side.tensors:
            yield Note(
                "no-tensors", f"{side.name} lists no tensors, so only the figures are compared."
            )
    if old.accuracy == "lower_bound":
        yield Note(
            "unknown-size-before",
            "some sizes before were not known, so the peak may have grown by less.",
        )
    if "upper_bound" in (old.accuracy, new.accuracy):
        yield Note("worst-case", "data decides some sizes, and the worst cases are compared.")
    yield from new.warnings
