"""The live tensors that `--target onnxruntime` predicts, beside the heap of a real run.

    python benchmarks/onnxruntime_heap.py [PART OF A NAME]

It needs Linux with glibc and a C compiler, for heap_counter.c. "Measured" is the highest live
heap during one run, less the level before it, plus the inputs: on one thread, with the default
optimisations, and with the arena, memory patterns and reuse off.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import liverange as lr

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.networks import Net, feeds_for  # noqa: E402

COUNTER_VARIABLE = "LIVERANGE_HEAP_COUNTER"
MICROSOFT = "com.microsoft"

Feeds = dict[str, np.ndarray]


def attention(dtype: str = "float32") -> onnx.ModelProto:
    """Two layers of masked attention and a feed-forward block, spelled out."""
    net = Net(dtype=dtype)
    x, mask = net.input("batch", "seq", 256), net.input("batch", 1, "seq", "seq", dtype="bool")

    def heads(source: str, *axes: int) -> str:
        projected = net("MatMul", source, net.weight(256, 256))
        return net("Transpose", net("Reshape", projected, net.constant([0, 0, 8, 32])), perm=axes)

    for _ in range(2):
        scores = net("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
        shares = net("Softmax", net("Where", mask, scores, net.constant(np.array(-1e4, dtype))))
        mixed = net("Transpose", net("MatMul", shares, heads(x, 0, 2, 1, 3)), perm=(0, 2, 1, 3))
        x = net("Add", x, net("Reshape", mixed, net.constant([0, 0, 256])))
        wide = net("Tanh", net("MatMul", x, net.weight(256, 1024)))
        x = net("Add", x, net("MatMul", wide, net.weight(1024, 256)))
    return net.model(x)


def fused_attention() -> onnx.ModelProto:
    net = Net()
    x = net.input("batch", "seq", 256)
    for _ in range(2):
        projections = net.weight(256, 768), net.weight(768)
        x = net("Add", x, net("Attention", x, *projections, domain=MICROSOFT, num_heads=8))
        wide = net("MatMul", x, net.weight(256, 1024))
        wide = net("BiasGelu", wide, net.weight(1024), domain=MICROSOFT)
        x = net("MatMul", wide, net.weight(1024, 256))
    return net.model(x)


def four_bit_layers() -> onnx.ModelProto:
    net = Net()
    x = net.input("batch", "seq", 512)
    for inner, outer in ((512, 2048), (2048, 512)):
        packed = net.constant(np.ones((outer, inner // 32, 16), np.uint8))
        attrs = {"K": inner, "N": outer, "block_size": 32, "accuracy_level": 4}
        x = net(
            "MatMulNBits", x, packed, net.weight(outer * inner // 32), domain=MICROSOFT, **attrs
        )
    return net.model(x)


def recurrent() -> onnx.ModelProto:
    net = Net()
    weights = net.weight(2, 1024, 128), net.weight(2, 1024, 256)
    x = net.input("seq", "batch", 128)
    return net.model(net("LSTM", x, *weights, hidden_size=256, direction="bidirectional"))


def vocoder() -> onnx.ModelProto:
    net = Net()
    x = net.input("batch", 128, "seq")
    for channels in (128, 64):
        weight = net.weight(channels, channels // 2, 16)
        x = net("ConvTranspose", net("LeakyRelu", x), weight, strides=[8])
    return net.model(x)


def residual_convolutions() -> onnx.ModelProto:
    net = Net()
    image = net.input("batch", 3, "side", "side")
    x = net("Relu", net("Conv", image, net.weight(128, 3, 4, 4), net.weight(128), strides=[4, 4]))
    for _ in range(2):
        narrow = net(
            "Relu", net("Conv", x, net.weight(32, 128, 3, 3), net.weight(32), pads=[1] * 4)
        )
        wide = net("Conv", narrow, net.weight(128, 32, 1, 1), net.weight(128))
        x = net("Relu", net("Add", wide, x))
    return net.model(net("GlobalAveragePool", x))


def encoder() -> onnx.ModelProto:
    model = onnx.load(HERE.parent / "examples" / "encoder.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            values = np.full(tensor.dims, 0.01, helper.tensor_dtype_to_np_dtype(tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


TOKENS = {"batch": 4, "seq": 384}
CASES: dict[str, tuple[Callable[[], onnx.ModelProto], dict[str, int]]] = {
    "attention": (attention, TOKENS),
    "attention, float16": (lambda: attention("float16"), TOKENS),
    "fused attention": (fused_attention, TOKENS),
    "4-bit layers": (four_bit_layers, TOKENS),
    "LSTM": (recurrent, TOKENS),
    "vocoder": (vocoder, TOKENS),
    "residual convolutions": (residual_convolutions, {"batch": 4, "side": 256}),
    "encoder.onnx, 4 x 128": (encoder, {"batch": 4, "seq": 128}),
    "encoder.onnx, 2 x 512": (encoder, {"batch": 2, "seq": 512}),
}


def heap_peak(model: bytes, feeds: Feeds, save: str = "") -> int:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.optimized_model_filepath = save
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    counter = ctypes.CDLL(os.environ[COUNTER_VARIABLE])
    live, peak = (ctypes.c_long.in_dll(counter, name) for name in ("heap_live", "heap_peak"))
    before = peak.value = live.value
    session.run(None, feeds)
    return peak.value - before + sum(array.nbytes for array in feeds.values())


def row(name: str, folder: str) -> str:
    build, dims = CASES[name]
    model, optimised = build(), os.path.join(folder, "optimised.onnx")
    feeds, data = feeds_for(model, dims), model.SerializeToString()
    measured = heap_peak(data, feeds, save=optimised)
    cells = [name, f"{measured:,}"]
    # The optimised graph is saved in the order that its session runs.
    for source, order in ((model, None), (optimised, "file")):
        predicted = lr.plan(source, dims, target="onnxruntime", order=order).activation_peak_bytes
        cells.append(f"{predicted:,} ({predicted / measured - 1:+.1%})")
    return f"| {' | '.join(cells)} |"


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        if COUNTER_VARIABLE not in os.environ:
            library = os.path.join(folder, "heap_counter.so")
            source = HERE / "heap_counter.c"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            counting = os.environ | {"LD_PRELOAD": library, COUNTER_VARIABLE: library}
            return subprocess.run([sys.executable, *sys.argv], env=counting).returncode
        print(f"onnxruntime {onnxruntime.__version__}, bytes\n")
        print("| Model | Measured | Predicted | Predicted from the optimised graph |")
        print("|---|--:|--:|--:|")
        for name in CASES:
            if all(word in name for word in sys.argv[1:]):
                print(row(name, folder), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
