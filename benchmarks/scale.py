"""Time and memory by size of graph, beside onnxruntime's symbolic shape inference.

    python benchmarks/scale.py [--nodes 1000 10000 100000] [--gigabytes 1]

Each figure is a whole process, imports included. liverange infers the shapes, finds the lifetimes
and the peak, and prints its summary; the peer infers the shapes only. The graphs are the layers of
examples/encoder.onnx over and over. The last one holds its weights. In the others they are absent
external data, which the peer cannot take, so its copy declares them as inputs.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ENCODER = Path(__file__).parents[1] / "examples" / "encoder.onnx"
PEER = """
import sys, onnx
sys.modules["torch"] = None  # Where torch is installed the peer would import it, for nothing.
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
model = onnx.load(sys.argv[1])
SymbolicShapeInference.infer_shapes(model, auto_merge=True)
"""


def write_model(path: Path, nodes: int = 0, weight_bytes: float = 0) -> int:
    """Repeat one encoder layer up to so many nodes, or so many bytes of inline weights."""
    import onnx

    model = onnx.load(ENCODER, load_external_data=False)
    graph = model.graph
    # Two normalisations end each layer, after the one that ends the embeddings.
    norms = [i for i, node in enumerate(graph.node) if node.op_type == "LayerNormalization"]
    start, end = norms[2] + 1, norms[4] + 1
    del graph.node[end:]
    layer = graph.node[start:]
    read = {name for node in layer for name in node.input}
    weights = [t for t in graph.initializer if t.name in read and t.external_data]
    own = {name for node in layer for name in node.output} | {t.name for t in weights}
    layers = weight_bytes / sum(4 * math.prod(weight.dims) for weight in weights)
    for index in range(math.ceil(max((nodes - end) / len(layer), layers))):
        names = {name: f"{name}.{index}" for name in own}
        names[graph.node[start - 1].output[0]] = graph.node[-1].output[0]
        for weight in weights:
            graph.initializer.append(weight)
            graph.initializer[-1].name = names[weight.name]
        for node in layer:
            graph.node.append(node)
            graph.node[-1].name = f"{node.name}.{index}"
            graph.node[-1].input[:] = [names.get(name, name) for name in node.input]
            graph.node[-1].output[:] = [names[name] for name in node.output]
    del graph.output[1:]
    graph.output[0].name = graph.node[-1].output[0]
    if weight_bytes:
        fill_weights(graph)
    path.write_bytes(model.SerializeToString())
    if not weight_bytes:
        weights_to_inputs(graph)
        path.with_suffix(".peer.onnx").write_bytes(model.SerializeToString())
    return len(graph.node)


def fill_weights(graph) -> None:
    from onnx import helper

    for weight in graph.initializer:
        if weight.external_data:
            width = helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
            weight.ClearField("external_data")
            weight.ClearField("data_location")
            weight.raw_data = bytes(width * math.prod(weight.dims))


def weights_to_inputs(graph) -> None:
    from onnx import helper

    absent = [weight for weight in graph.initializer if weight.external_data]
    present = [weight for weight in graph.initializer if not weight.external_data]
    graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in absent)
    graph.ClearField("initializer")
    graph.initializer.extend(present)


def measure(*command: object) -> tuple[float, float]:
    """CPU seconds and peak resident MiB."""
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return usage.ru_utime + usage.ru_stime, peak_bytes / 2**20


def row(path: Path, **size: float) -> str:
    # A child's peak starts at its parent's size, so another process writes the model.
    with ProcessPoolExecutor(1) as pool:
        nodes = pool.submit(write_model, path, **size).result()
    command = Path(sys.executable).with_name("liverange")
    seconds, memory = measure(command, "analyze", path, "--dim", "batch=8", "--dim", "seq=512")
    peer_path = path.with_suffix(".peer.onnx") if "nodes" in size else path
    peer_seconds, peer_memory = measure(sys.executable, "-c", PEER, peer_path)
    return (
        f"| {nodes:,} | {path.stat().st_size / 1e6:,.1f} MB | {seconds:.1f} s, {memory:,.0f} MiB "
        f"| {peer_seconds:.1f} s, {peer_memory:,.0f} MiB | {seconds / peer_seconds:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--gigabytes", type=float, default=1, help="inline weights; 0 for none")
    options = parser.parse_args()
    print("| Nodes | File | liverange | onnxruntime, shapes only | Ratio of times |")
    print("|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        for nodes in options.nodes:
            print(row(path, nodes=nodes), flush=True)
        if options.gigabytes:
            print(row(path, weight_bytes=options.gigabytes * 1e9))


if __name__ == "__main__":
    main()
