"""Measures a fresh process that makes an ONNX Runtime session and runs it three times.

As a script it is that process, so it imports no more than a user's would. It needs Linux.
"""

import ctypes
import json
import mmap
import os
import re
import sys
from threading import Thread

RUNS = 3
_DTYPES = {"float": "float32", "double": "float64"}


def measure(path, dims, settings=None, variables=None, **service):
    """Bytes: `imported`, `loading` and `peak`, and the arena's `reserved` and `touched`.

    `service` may have `earlier`, the dimensions of requests that come first; `concurrency`;
    `fed_back`, an output's name for an input's; and `beside`, the path of a second model.
    """
    import subprocess

    command = [sys.executable, __file__, str(path), json.dumps([dims, settings or {}, service])]
    env = os.environ | (variables or {})
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def _highest():
    with open("/proc/self/status") as status:
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])


def _resident(start, end):
    start -= start % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(end - start) // mmap.PAGESIZE))
    ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), pages)
    return mmap.PAGESIZE * sum(byte & 1 for byte in pages.raw)


def _serve(session, requests, concurrency=1, fed_back=None):
    import numpy as np

    kept, names = {}, [output.name for output in session.get_outputs()]
    for dims in requests:
        feeds = dict(kept)
        for given in (given for given in session.get_inputs() if given.name not in kept):
            dtype = given.type[len("tensor(") : -1]
            shape = [dims.get(size, size) for size in given.shape]
            feeds[given.name] = np.ones(shape, _DTYPES.get(dtype, dtype))
        others = [Thread(target=session.run, args=(None, feeds)) for _ in range(concurrency - 1)]
        for thread in others:
            thread.start()
        results = dict(zip(names, session.run(None, feeds)))
        kept = {name: results[output] for name, output in (fed_back or {}).items()}
        del results
        for thread in others:
            thread.join()


def _run(path, dims, settings, service):
    import onnxruntime

    found = {"imported": _highest()}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It only costs time.
    for name, value in settings.items():
        setattr(options, name, value)
    log, errors = os.memfd_create("log"), os.dup(2)
    os.dup2(log, 2)
    onnxruntime.set_default_logger_severity(1)  # The arena tells the addresses of its regions.
    try:
        paths = [path, *filter(None, [service.pop("beside", None)])]
        providers = ["CPUExecutionProvider"]
        sessions = [onnxruntime.InferenceSession(p, options, providers=providers) for p in paths]
        found["loading"], requests = _highest(), [*service.pop("earlier", ()), *[dims] * RUNS]
        for session in sessions:
            _serve(session, requests, **service)
    finally:
        os.dup2(errors, 2)
    found["peak"] = _highest()
    said = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")
    regions = [(int(a, 16), int(b, 16)) for a, b in re.findall(r"memory at (\w+) to (\w+)", said)]
    found["reserved"] = sum(end - start for start, end in regions)
    return found | {"touched": sum(_resident(*region) for region in regions)}


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1], *json.loads(sys.argv[2]))))
