"""Real ONNX Runtime sessions, and what their profiler says of each node."""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
import onnxruntime

import liverange as lr
from liverange.runtimes.onnxruntime.runtime import OnnxRuntime
from liverange.runtimes.registry import ONNXRUNTIME

from support.networks import Net, feeds_for


def session_of(model, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def saved(model, folder):
    """The graph that a default session runs, in its order."""
    session_of(model, optimized_model_filepath=str(folder / "saved.onnx"))
    return onnx.load(folder / "saved.onnx")


def profiled(model, dims, folder, runs=1, **settings):
    """The profiler's record of each node, in the order run."""
    prefix = str(folder / "profile")
    session = session_of(model, enable_profiling=True, profile_file_prefix=prefix, **settings)
    for _ in range(runs):
        session.run(None, feeds_for(model, dims))
    events = json.loads(Path(session.end_profiling()).read_text())
    return [
        {"node": event["name"].removesuffix("_kernel_time"), **event["args"]}
        for event in events
        if event["name"].endswith("_kernel_time")
    ]


@cache
def local_target():
    """The target with this processor's block of channels, to which a lone filter is padded."""
    net = Net()
    model = net.model(net("Conv", net.input(1, 1, 4, 4), net.weight(1, 1, 1, 1)))
    with tempfile.TemporaryDirectory() as folder:
        (filters,) = saved(model, Path(folder)).graph.initializer
    return replace(ONNXRUNTIME, runtime=OnnxRuntime(block=filters.dims[0]))


def planned(model, dims=None, **options):
    return lr.plan(model, dims, target=local_target(), **{"sizes": "fixed", **options})
