"""Runs a .tflite model before and after its rewrite, in TFLite Micro if that is installed.

The runtime aborts on some models, so it runs in a process of its own: this module as a script.
"""

import pickle
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from liverange.frontends.tflite.model import Model, TensorDef
from liverange.ir.tensors import Array
from liverange.results.shrink import Proof
from liverange.runtimes.tflite_micro.arena import lay_out
from liverange.runtimes.tflite_micro.builds import REFERENCE
from liverange.support.errors import GraphError
from liverange.support.notes import Note
from liverange.support.progress import report_progress

_INVOCATIONS = 2
"""The second sees the state that the first left."""
_SPARE_BYTES = 1 << 16
"""For a version of the runtime whose records are larger than those that we know."""


def prove(before: Model, after: Model) -> tuple[Proof | None, list[Note]]:
    """Raise a `GraphError` unless their outputs are the same, bit for bit."""
    if find_spec("tflite_micro") is None:
        text = "the saved model was not run. With `pip install tflite-micro` it is."
        return None, [Note("not-run", text)]
    report_progress("Running the model before and after")
    random = np.random.default_rng(0)
    inputs = [[_values(x, random) for x in before.main.inputs] for _ in range(_INVOCATIONS)]
    if (expected := _outputs(before, inputs)) is None:
        text = "the saved model was not run: the installed TFLite Micro fails on the original."
        return None, [Note("not-run", text)]
    if _outputs(after, inputs) != expected:
        raise GraphError(
            "the rewritten model does not give the same outputs, so nothing was saved. This is a "
            "fault in liverange. `pack --save` changes no operator."
        )
    return Proof(0.0, [{x.name: list(x.shape) for x in before.main.inputs}]), []


def _values(tensor: TensorDef, random: np.random.Generator) -> Array:
    if tensor.dtype.kind == "float":
        return np.asarray(random.standard_normal(tensor.shape), tensor.dtype.name)
    low, high = 0, 1  # Other integers may be indices.
    if tensor.dtype.is_integer and (tensor.quantization or tensor.dtype.bits <= 16):
        low, high = np.iinfo(tensor.dtype.name).min, np.iinfo(tensor.dtype.name).max
    return np.asarray(random.integers(low, high, tensor.shape, endpoint=True), tensor.dtype.name)


def _outputs(model: Model, inputs: list[list[Array]]) -> bytes | None:
    size = lay_out(model, REFERENCE).size + _SPARE_BYTES
    request = pickle.dumps((model.source, size, inputs, len(model.main.outputs)))
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, capture_output=True
    )
    return None if done.returncode else done.stdout


def _invoke() -> None:
    data, size, invocations, count = pickle.load(sys.stdin.buffer)
    runtime = import_module("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=size)
    for inputs in invocations:
        for index, values in enumerate(inputs):
            interpreter.set_input(values, index)
        interpreter.invoke()
        for index in range(count):
            sys.stdout.buffer.write(np.asarray(interpreter.get_output(index)).tobytes())


if __name__ == "__main__":
    _invoke()
