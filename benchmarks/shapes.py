"""Shapes resolved, beside onnx, onnxruntime, onnx-shape-inference and onnxsim.

    python benchmarks/shapes.py [FOLDER --dim NAME=N ...]

Without a folder of ONNX files it exports those of shape_models.py, which needs torch, transformers
and onnxscript. Declared shapes are removed, but for the inputs'. The truth is the shape of every
node's output in the main graph when onnxruntime runs it on inputs of ones. Constant nodes are not
counted. Each tool is tried twice: on the symbolic inputs, with its formulas evaluated at the
binding afterwards, and with the binding written into the inputs. A tool that has several settings
gets its best for each model. Times are CPU seconds in this process, imports not included.

onnxsim rewrites the graph. The tensors that it removes are counted apart, and are no misses. A new
tensor to which a fusion gives an old name can be counted as wrong.
"""

import argparse
import contextlib
import functools
import io
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import onnxsim
import sympy
from onnx_shape_inference import infer_symbolic_shapes
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import liverange as lr

Binding = dict[str, int]
Shape = list[int | str | None]
Shapes = dict[str, Shape | None]
"""For each tensor that is left in a tool's result. None is an unknown rank."""
Tool = Callable[[onnx.ModelProto], Shapes]


def declared_shapes(model: onnx.ModelProto) -> Shapes:
    graph = model.graph
    shapes: Shapes = {name: None for node in graph.node for name in node.output}
    for value in (*graph.output, *graph.value_info):
        if value.type.tensor_type.HasField("shape"):
            axes = value.type.tensor_type.shape.dim
            shapes[value.name] = [
                a.dim_value if a.HasField("dim_value") else a.dim_param or None for a in axes
            ]
    return shapes | {weight.name: list(weight.dims) for weight in graph.initializer}


def with_liverange(model: onnx.ModelProto) -> Shapes:
    """A whole plan, lifetimes included."""
    return {tensor.name: tensor.symbolic_shape for tensor in lr.plan(model, target="plain").tensors}


def with_onnx(model: onnx.ModelProto) -> Shapes:
    return declared_shapes(onnx.shape_inference.infer_shapes(model, data_prop=True))


def with_onnxruntime(model: onnx.ModelProto, merge: bool) -> Shapes:
    """The steps of its `infer_shapes`, which would discard a result that is incomplete."""
    inference = SymbolicShapeInference(2**31 - 1, merge, guess_output_rank=merge, verbose=0)
    inference._preprocess(model)
    with contextlib.suppress(Exception):
        while inference.run_:
            inference._infer_impl()
    inference._update_output_from_vi()
    return declared_shapes(inference.out_mp_)


def with_onnx_shape_inference(model: onnx.ModelProto) -> Shapes:
    graph = infer_symbolic_shapes(onnx_ir.from_proto(model), warn_on_missing=False).graph
    return {
        value.name: None if value.shape is None else [getattr(a, "value", a) for a in value.shape]
        for node in graph
        for value in node.outputs
    }


def with_onnxsim(model: onnx.ModelProto, optimise: bool) -> Shapes:
    return declared_shapes(onnxsim.simplify(model, perform_optimization=optimise)[0])


TOOLS: dict[str, list[Tool]] = {
    "liverange": [with_liverange],
    "onnx": [with_onnx],
    "onnxruntime": [functools.partial(with_onnxruntime, merge=on) for on in (True, False)],
    "onnx-shape-inference": [with_onnx_shape_inference],
    "onnxsim": [functools.partial(with_onnxsim, optimise=on) for on in (False, True)],
}


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(model.SerializeToString())


def remove_declared_shapes(graph: onnx.GraphProto) -> None:
    """Outputs keep their rank, without which onnx's checker refuses a model."""
    graph.ClearField("value_info")
    for output in graph.output:
        for axis in output.type.tensor_type.shape.dim:
            axis.Clear()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                remove_declared_shapes(attribute.g)


def input_axes(model: onnx.ModelProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    return (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim)


def with_concrete_inputs(model: onnx.ModelProto, binding: Binding) -> onnx.ModelProto:
    model = copy_of(model)
    for axis in input_axes(model):
        if not axis.HasField("dim_value"):
            if axis.dim_param not in binding:
                raise ValueError(f"no --dim gives the dimension {axis.dim_param!r}")
            axis.dim_value = binding[axis.dim_param]
    return model


def true_shapes(concrete: onnx.ModelProto) -> dict[str, list[int]]:
    model = copy_of(concrete)
    graph = model.graph
    names = [name for n in graph.node if n.op_type != "Constant" for name in n.output if name]
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    elements = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    feeds = {
        value.name: np.ones(value.shape, onnx.helper.tensor_dtype_to_np_dtype(elements[value.name]))
        for value in session.get_inputs()
    }
    results = zip(names, session.run(None, feeds))
    return {name: list(result.shape) for name, result in results if isinstance(result, np.ndarray)}


@functools.cache
def evaluate(size: int | str | None, binding: tuple[tuple[str, int], ...]) -> int | None:
    """A size at the binding, or None if it rests on a symbol that the tool made up."""
    values = {name: sympy.Integer(value) for name, value in binding}
    if not isinstance(size, str):
        return size
    try:
        result = values[size] if size in values else sympy.sympify(size, locals=values)
    except (sympy.SympifyError, TypeError):
        return None
    return int(result) if getattr(result, "is_Integer", False) else None


def verdict(shape: Shape | None, truth: list[int], binding: Binding) -> str:
    if shape is None:
        return "unknown"
    sizes = [evaluate(size, tuple(binding.items())) for size in shape]
    if len(sizes) != len(truth) or any(s not in (None, true) for s, true in zip(sizes, truth)):
        return "wrong"
    return "unknown" if None in sizes else "right"


@dataclass(frozen=True)
class Score:
    counts: Counter[str]
    seconds: float

    @property
    def misses(self) -> int:
        return self.counts["wrong"] + self.counts["unknown"]


def score(
    tool: Tool, model: onnx.ModelProto, truth: dict[str, list[int]], binding: Binding
) -> Score:
    model = copy_of(model)
    start = time.process_time()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            shapes = tool(model)
    except Exception:  # A tool that gives up knows nothing.
        shapes = dict.fromkeys(truth)
    seconds = time.process_time() - start
    verdicts = (
        verdict(shapes[name], true, binding) if name in shapes else "removed"
        for name, true in truth.items()
    )
    return Score(Counter(verdicts), seconds)


def warm_up() -> None:
    """Most tools import part of themselves on first use."""
    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    for settings in TOOLS.values():
        settings[0](onnx.parser.parse_model(text))


def compare(path: Path, binding: Binding) -> dict[tuple[str, str], Score]:
    """A score for each kind of inputs and each tool."""
    symbolic = onnx.load(path)
    remove_declared_shapes(symbolic.graph)
    concrete = with_concrete_inputs(symbolic, binding)
    truth = true_shapes(concrete)
    return {
        (inputs, name): min(
            (score(tool, model, truth, binding) for tool in settings),
            key=lambda result: (result.misses, result.counts["wrong"], result.seconds),
        )
        for inputs, model in (("symbolic", symbolic), ("concrete", concrete))
        for name, settings in TOOLS.items()
    }


def print_totals(rows: list[dict[tuple[str, str], Score]]) -> None:
    kinds = ("right", "wrong", "unknown", "removed")
    print(f"| Inputs | Tool | {' | '.join(map(str.title, kinds))} | Models complete | CPU time |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for inputs, name in rows[0]:
        scores = [row[inputs, name] for row in rows]
        cells = [inputs, name, *(f"{sum(s.counts[kind] for s in scores):,}" for kind in kinds)]
        cells.append(f"{sum(not s.misses for s in scores)} of {len(scores)}")
        print(f"| {' | '.join(cells)} | {sum(s.seconds for s in scores):.2f} s |")


def report(paths: list[Path], binding: Binding) -> int:
    print(", ".join(f"{name} {version(name)}" for name in TOOLS))
    print("\nTensors wrong or unknown, with symbolic and with concrete inputs:\n")
    print(f"| Model | Tensors | {' | '.join(TOOLS)} |\n|---|--:|{'--:|' * len(TOOLS)}")
    warm_up()
    rows = []
    for path in paths:
        try:
            row = compare(path, binding)
        except Exception as error:  # onnx and onnxruntime have no common class of errors.
            print(f"| {path.stem} | not run: {' '.join(str(error).split())} |")
            continue
        cells = [f"{row['symbolic', t].misses}, {row['concrete', t].misses}" for t in TOOLS]
        tensors = row["symbolic", "onnx"].counts.total()
        print(f"| {path.stem} | {tensors:,} | {' | '.join(cells)} |", flush=True)
        rows.append(row)
    if rows:
        print()
        print_totals(rows)
    return int(len(rows) < len(paths))


def dimension(text: str) -> tuple[str, int]:
    name, value = text.rsplit("=", 1)
    return name, int(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="ONNX files, with their weights")
    parser.add_argument("--dim", type=dimension, action="append", default=[], metavar="NAME=N")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.folder:
        paths = sorted(options.folder.glob("*.onnx"))
        if not paths:
            parser.error(f"{options.folder} holds no ONNX file")
        return report(paths, dict(options.dim))
    from shape_models import BINDING, export_all

    with tempfile.TemporaryDirectory() as folder:
        export_all(Path(folder))
        return report(sorted(Path(folder).glob("*.onnx")), BINDING | dict(options.dim))


if __name__ == "__main__":
    raise SystemExit(main())
