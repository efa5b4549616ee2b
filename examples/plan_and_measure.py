"""Plans a BERT service under ONNX Runtime, and then runs one to see what it really takes.

encoder.onnx comes without its weights, so this gives a copy of it random ones, 420 MiB in a
temporary folder. It needs the package onnxruntime, on Linux or macOS.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

BATCH, SEQ = 4, 256
MIB = 2**20


def serve(model: str) -> None:
    """The service: requests of several sizes, the largest last. Prints its peak resident bytes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for shape in [(1, 40), (2, 100), (2, 100), (3, 180), *[(BATCH, SEQ)] * 3]:
        feeds = {given.name: np.ones(shape, np.int64) for given in session.get_inputs()}
        session.run(None, feeds | {"input_ids": np.random.randint(30_000, size=shape)})
    unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)


def with_weights(folder: str) -> str:
    import onnx

    model = shutil.copy(Path(__file__).with_name("encoder.onnx"), folder)
    rng = np.random.default_rng(0)
    for weight in onnx.load(model, load_external_data=False).graph.initializer:
        if place := {entry.key: entry.value for entry in weight.external_data}:
            values = rng.random(int(place["length"]) // 4, np.float32) * 0.02
            (path := Path(folder, place["location"])).touch()
            with path.open("r+b") as file:
                file.seek(int(place.get("offset", 0)))
                is_float = weight.data_type == onnx.TensorProto.FLOAT
                file.write(values.tobytes() if is_float else bytes(int(place["length"])))
    return model


def main() -> None:
    import liverange

    with tempfile.TemporaryDirectory() as folder:
        model = with_weights(folder)
        print(f"$ liverange analyze encoder.onnx --dim batch={BATCH} --dim seq={SEQ} --budget 1GiB")
        plan = liverange.plan(model, {"batch": BATCH, "seq": SEQ}, budget="1GiB")
        print(plan, "\n\nNow a real process serves such requests...", flush=True)
        took = int(subprocess.check_output([sys.executable, __file__, model]))
    required = plan.required_bytes
    print(f"It took {took / MIB:,.0f} MiB. The plan required {required / MIB:,.0f} MiB.")
    sys.exit(took > required)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
