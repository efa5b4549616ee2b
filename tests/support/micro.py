"""TFLite Micro itself, from its Python package. It may abort, so each question gets a child."""

import os
import pickle
import re
import tempfile
import warnings

import numpy as np
from tflite_micro.python.tflite_micro import runtime

ROOMY = 1 << 24


def in_child(action):
    """The action's result and what it printed, or None if it failed."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as result:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            status = 1
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                __import__("faulthandler").disable()
                pickle.dump(action(), result)
                result.flush()
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1]:
            return None
        log.seek(0)
        result.seek(0)
        return pickle.load(result), log.read().decode(errors="replace")


def interpreter(data, size=ROOMY):
    return runtime.Interpreter.from_bytes(data, arena_size=size)


def head_and_tail(data):
    """As the runtime reports them, or None if it refuses the model."""
    found = in_child(lambda: interpreter(data).print_allocations())
    parts = (rf"Arena allocation {part} (\d+)" for part in ("head", "tail"))
    return found and tuple(int(re.search(part, found[1])[1]) for part in parts)


def allocates(data, size):
    return in_child(lambda: bool(interpreter(data, size))) is not None


def least_arena(data):
    """By bisection, as people find it."""
    low, high = 0, 2 * sum(head_and_tail(data)) + 65536
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if allocates(data, middle) else (middle, high)
    return high


def outputs(data, size=ROOMY, inputs=1, results=1):
    """The bytes of three invocations in a row, so that state counts. None if one fails."""

    def invoke():
        model, random, found = interpreter(data, size), np.random.default_rng(0), []
        for _ in range(3):
            for index in range(inputs):
                wanted = model.get_input_details(index)
                values = random.integers(1, 100, np.atleast_1d(wanted["shape"]))
                model.set_input(np.asarray(values).astype(wanted["dtype"]), index)
            model.invoke()
            found += [np.asarray(model.get_output(i)).tobytes() for i in range(results)]
        return found

    found = in_child(invoke)
    return found and found[0]
