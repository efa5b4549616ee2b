"""Reads the JSON of `analyze`, `train` or `serve`, of any version, and checks what is used."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from liverange.commands.options.files import FILES
from liverange.results.base import FORMAT
from liverange.results.saved import SavedPlan
from liverange.support.errors import FileError, UsageError
from liverange.support.files import PathLike, read_text
from liverange.support.protection import keeping_inputs

MAX_PLAN_BYTES = 2**30
_AGAIN = "Save it again with --json."
_SNIFFED_BYTES = 4096
_RESULT_KEY = re.compile(
    r'"(peak_bytes|arena_bytes|unbound_dims|agrees|trained_parameters|context_limit)"\s*:'
)
_OTHER_COMMANDS = {
    **{"buffers": "pack", "baseline": "compare", "phases": "phases", "agrees": "check"},
    **{"layouts": "fit", "within_tolerance": "diff"},
}


def _is_size(value: object) -> bool:
    return type(value) is int and value >= 0 and value.bit_length() <= 8192


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(size is None or _is_size(size) for size in value)


Rule = tuple[Callable[[Any], bool], str]
_TEXT: Rule = (lambda value: isinstance(value, str), "text")
_TABLE: Rule = (lambda value: isinstance(value, dict), "an object")
_LIST: Rule = (lambda value: isinstance(value, list), "a list")
_TEXTS: Rule = (
    lambda value: isinstance(value, list) and all(isinstance(item, str) for item in value),
    "a list of texts",
)
_STEP: Rule = (_is_size, "a whole number")
_SIZE: Rule = (lambda value: value is None or _is_size(value), "a whole number or null")
_SHAPE: Rule = (lambda value: value is None or _is_shape(value), "a list of sizes or null")
_PLAN: dict[str, Rule] = {
    **{"target": _TEXT, "order": _TEXT, "dims": _TABLE, "peak_bytes": _SIZE},
    "accuracy": (lambda value: value in ("exact", "upper_bound", "lower_bound"), "an accuracy"),
}
_OPTIONAL: dict[str, Rule] = {
    **{"tensors": _LIST, "steps": _LIST, "warnings": _TEXTS, "unbound_dims": _TEXTS},
    **{"settings": _TABLE, "options": _TABLE, "kv_capacity_tokens": _SIZE},
    "fits": (lambda value: value is None or isinstance(value, bool), "true, false or null"),
}
_TENSOR: dict[str, Rule] = {
    **dict.fromkeys(("name", "role", "buffer", "module"), _TEXT),
    **{"first_step": _STEP, "last_step": _STEP, "bytes": _SIZE},
    **{"shape": _SHAPE, "max_shape": _SHAPE},
    "dtype": (lambda value: isinstance(value, str | None), "text or null"),
}


@keeping_inputs
def load_plan(source: PathLike | Mapping[str, Any]) -> SavedPlan:
    """A plan from the JSON that `--json` printed or `Plan.save` wrote, or from that as a dict."""
    if isinstance(source, Mapping):
        try:
            return _parsed("the saved plan", json.dumps(dict(source)))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"the dict is no plan's JSON: {error}.") from None
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a {type(source).__name__} is no saved plan. Give a path or a dict.")
    return _parsed(os.fspath(source), read_text(source, MAX_PLAN_BYTES))


def saved_plan(source: object) -> SavedPlan | None:
    """None for a model. A config and an ONNX model can be JSON too, so the keys decide."""
    if isinstance(source, Mapping):
        return load_plan(source) if "peak_bytes" in source else None
    if not isinstance(source, str | os.PathLike) or os.path.isdir(source):
        return None
    if not os.path.isfile(source):  # A pipe can be read only once, and no model is read from one.
        return load_plan(source) if os.path.exists(source) else None
    is_json = os.fspath(source).lower().endswith(".json")
    if not (is_json or _starts_an_object(source)):
        return None
    text = read_text(source, MAX_PLAN_BYTES)
    is_plan = _RESULT_KEY.search(text) or not text.lstrip().startswith("{")
    return _parsed(os.fspath(source), text) if is_plan else None


def _starts_an_object(path: PathLike) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_SNIFFED_BYTES).lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n").startswith(b"{")
    return False


def _parsed(name: str, text: str) -> SavedPlan:
    if not (text := text.rstrip("\x1a")).strip():
        raise FileError(
            f"{name} is empty. If it is a saved plan, the command that wrote it failed."
        )
    try:
        plan = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        cause = str(error) if text.lstrip().startswith("{") else f"it starts with {text[:30]!r}"
        cause = "it has a merge conflict" if re.search("(?m)^<<<<<<<", text) else cause
        raise FileError(f"{name} is not JSON: {cause}. {_AGAIN}") from None
    if not isinstance(plan, dict) or not _is_size(plan.get("format")):
        raise FileError(f"{name} is no plan: it has no whole number as its 'format'. {_AGAIN}")
    if command := next((command for key, command in _OTHER_COMMANDS.items() if key in plan), None):
        raise FileError(f"{name} is from `{command}`. Save the JSON of analyze, train or serve.")
    if plan["format"] != FORMAT:
        raise FileError(
            f"{name} has the format {plan['format']!r:.20}, and this version reads {FORMAT}. "
            "Upgrade liverange, or save the plan again."
        )
    _check(name, plan)
    return SavedPlan(name, {"warnings": [], "unbound_dims": [], **plan})


def _number(text: str) -> int | float:
    """Tools that hold every number as a float write 1e+18 or 4096.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _check(name: str, plan: Mapping[str, Any]) -> None:
    def expect(record: object, rules: Mapping[str, Rule], place: str = "") -> None:
        for key, (holds, what) in rules.items():
            if not isinstance(record, dict) or key not in record:
                raise FileError(f"{name} has no {place}{key}. {_AGAIN}")
            if not holds(record[key]):
                found = f"{place}{key:.60} is {record[key]!r:.60}"
                raise FileError(f"{name}: {found}, but must be {what}. {_AGAIN}")

    expect(plan, _PLAN | {key: rule for key, rule in _OPTIONAL.items() if key in plan})
    expect(plan, {key: _SIZE for key in plan if key.endswith("_bytes")})
    dimension: Rule = (lambda value: isinstance(value, str) or _is_size(value), "a size")
    expect(plan["dims"], dict.fromkeys(plan["dims"], dimension), "dims.")
    if "given" in plan.get("options", ()):
        given = plan["options"]["given"]
        expect(given, {"dims": _TABLE}, "options.given.")
        expect(given, {name: _TEXT for name in FILES if name in given}, "options.given.")
    if plan.get("peak_step") is not None:
        expect(plan["peak_step"], {"index": _STEP, "node": _TEXT}, "peak_step.")
    for index, step in enumerate(plan.get("steps", ())):
        expect(step, {"node": _TEXT}, f"steps[{index}].")
    for index, tensor in enumerate(plan.get("tensors", ())):
        expect(tensor, _TENSOR, f"tensors[{index}].")
