"""Runs two ONNX files in ONNX Runtime on the same random inputs, and compares their outputs."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from liverange.ir.tensors import Array

_TOLERANCES = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-9}
"""As shares of an output's largest value. Kernels add in another order when shapes change."""
_DIFFERING_INTEGERS = 1e-3
"""A rounding or an argmax may go the other way in so many of the elements."""
_LEAST_SCALE_OF_PROBABILITIES = 1e-3
"""A sigmoid that is all but 0 throughout has only the rounding errors of 1 left."""
_SEEDED = ("Random", "Bernoulli", "Multinomial")

Shapes = Mapping[str, Sequence[int]]


class CannotRun(Exception):
    """ONNX Runtime refuses a model, or the inputs that were made up for it."""


class Difference(NamedTuple):
    output: str
    share: float
    """The largest error over the largest value. For integers, the share of elements that differ."""
    tolerance: float

    @property
    def is_rounding(self) -> bool:
        return self.share <= self.tolerance


def run(model: Path | onnx.ModelProto, all_shapes: Sequence[Shapes], seeds: bool) -> list[Any]:
    """The outputs by name for each set of input shapes, or the `CannotRun` that it gave."""
    try:
        session = _session(model, seeds)
    except Exception as error:  # Its errors share no narrower class.
        return [CannotRun(_brief(error))] * len(all_shapes)
    names = [value.name for value in session.get_outputs()]
    results: list[Any] = []
    for shapes in all_shapes:
        try:
            results.append(dict(zip(names, session.run(None, _inputs(session, shapes)))))
        except Exception as error:
            results.append(CannotRun(_brief(error)))
    return results


def _session(model: Path | onnx.ModelProto, seeds: bool) -> Any:
    """With `seeds`, each random node draws the same values in either model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if isinstance(model, Path) and seeds:
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(model.parent))
        model = onnx.load(model, format="protobuf", load_external_data=False)
    source: str | bytes = str(model) if isinstance(model, Path) else _seeded(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _seeded(model: onnx.ModelProto) -> bytes:
    copied = onnx.ModelProto()
    copied.CopyFrom(model)
    for node in copied.graph.node:
        if node.op_type.startswith(_SEEDED) and all(a.name != "seed" for a in node.attribute):
            seed = float(zlib.crc32(node.output[0].encode()) % 2**20)
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return bytes(copied.SerializeToString())


def _inputs(session: Any, shapes: Shapes) -> dict[str, Array]:
    """Integers are 0 or 1, which every table has a row for. A length is the longest axis."""
    random, values = np.random.default_rng(0), {}
    longest = max((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
    for value in session.get_inputs():
        element = value.type.removeprefix("tensor(").removesuffix(")").upper()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
        shape = tuple(shapes[value.name])
        made: Array
        if dtype.kind == "f":  # A short vector holds settings, such as scales.
            made = (
                random.standard_normal(shape) if len(shape) > 1 else random.uniform(0.5, 1, shape)
            )
        elif len(shape) < 2:
            made = np.full(shape, longest if "len" in value.name.lower() else 0)
        elif dtype.itemsize == 1 and dtype.kind != "b":
            made = random.integers(0, 128, shape)
        else:
            made = random.integers(0, 2, shape)
            made[..., :1] = 1
        values[value.name] = np.asarray(made).astype(dtype)
    return values


def largest_difference(before: Mapping[str, Any], after: Mapping[str, Any]) -> Difference:
    found = (Difference(name, *_difference(before[name], after.get(name))) for name in before)
    return max(found, key=lambda difference: difference.share / difference.tolerance)


def _difference(old: Any, new: Any) -> tuple[float, float]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        old, new = (np.array([each[key] for key in old], np.float32) for each in (old, new))
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = map(_difference, old, new)
        return max(pairs, key=lambda pair: pair[0] / pair[1], default=(0, 1))
    old, new = np.asarray(old), np.asarray(new)
    tolerance = _TOLERANCES.get(old.dtype.name, _DIFFERING_INTEGERS)
    if old.shape != new.shape or old.dtype != new.dtype:
        return np.inf, tolerance
    if old.dtype.name not in _TOLERANCES or not old.size:
        return float(np.count_nonzero(old != new) / max(old.size, 1)), tolerance
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return np.inf, tolerance
    old, new = old[finite].astype(np.float64), new[finite].astype(np.float64)
    error = np.nan_to_num(np.abs(old - new), nan=np.inf).max(initial=0)
    scale = np.abs(old).max(initial=0)
    if old.min(initial=0) >= 0:
        scale = max(scale, _LEAST_SCALE_OF_PROBABILITIES)
    return float(error / scale), tolerance


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[-200:].rstrip(".")
