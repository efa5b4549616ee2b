"""Shows that a rewritten ONNX file is well formed, and computes what the original does.

Both are run at the smallest sizes that still take several trips through every loop, since the
original may not fit this machine at the sizes asked, and again at the smallest that they allow.
"""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import onnx

from liverange.analysis.binding import Binding
from liverange.analysis.usage import Usage
from liverange.frontends.onnx.data_files import absent_files
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.writer import outputs
from liverange.ir.graph import Graph
from liverange.ir.regions import Region, Solution, count_pieces
from liverange.ir.symbolic.dims import Expr
from liverange.ir.tensors import Tensor
from liverange.results.shrink import Proof
from liverange.support.errors import GraphError
from liverange.support.notes import Note
from liverange.support.progress import report_progress

_TRIPS = 3
"""A first, a middle and a last."""
_STEPS = (1, 8, 32, 64)
"""Networks with skip connections take only multiples of their stride."""
_REFUSED = "so nothing was saved. Keep the original. Another --budget gives other regions."


def prove(origin: OnnxOrigin, saved: Path, usage: Usage, solution: Solution) -> Proof | Note:
    """Raises a `GraphError` if the saved file is broken or computes something else."""
    if absent_files(origin.model, origin.path):
        return _not_run("the weights are absent")
    report_progress("Checking the saved model")
    if (fault := _fault(saved)) and not _fault(origin.path or origin.model):
        raise GraphError(f"the rewritten model fails ONNX's checker ({fault}), {_REFUSED}")
    if find_spec("onnxruntime") is None:
        return _not_run("onnxruntime is not installed")
    bindings = [each for each in _bindings(usage.binding, solution) if _fits_here(usage, each)]
    if not bindings:
        return _not_run("the original needs more memory than this machine has")
    return _compare(origin, saved, bindings)


def _compare(origin: OnnxOrigin, saved: Path, bindings: list[Binding]) -> Proof | Note:
    all_shapes = [_input_shapes(binding) for binding in bindings]
    seeds = any(node.op.random and not node.bodies for node in bindings[0].graph.nodes)
    report_progress("Running the original model")
    before = outputs.run(origin.path or origin.model, all_shapes, seeds)
    if isinstance(before[0], outputs.CannotRun):
        return _not_run(f"ONNX Runtime does not run the original on random inputs ({before[0]})")
    runs = [run for run in zip(all_shapes, before) if not isinstance(run[1], outputs.CannotRun)]
    report_progress("Running the saved model")
    after = outputs.run(saved, [shapes for shapes, _ in runs], seeds)
    shares = []
    for (shapes, old), new in zip(runs, after):
        if isinstance(new, outputs.CannotRun):
            raise GraphError(f"the rewritten model does not run at {shapes} ({new}), {_REFUSED}")
        difference = outputs.largest_difference(old, new)
        if not difference.is_rounding:
            raise GraphError(
                f"output {difference.output!r} of the rewritten model differs by "
                f"{difference.share:.1e} of its scale at {shapes}, {_REFUSED}"
            )
        shares.append(difference.share)
    return Proof(max(shares), [shapes for shapes, _ in runs])


def _not_run(why: str) -> Note:
    return Note("not-compared", f"the outputs were not compared: {why}.")


def _fault(model: Path | onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError) as error:
        return " ".join(str(error).split())[:200]
    return None


def _input_shapes(binding: Binding) -> dict[str, list[int]]:
    return {
        tensor.name: [binding.assumed(size) or 0 for size in tensor.type.known_shape or ()]
        for tensor in binding.graph.inputs
    }


def _fits_here(usage: Usage, binding: Binding) -> bool:
    """A session takes up to twice its live tensors."""
    if not hasattr(os, "sysconf"):
        return True
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 2 * (Usage(usage.lifetimes, binding).peak or 0) < memory


def _bindings(asked: Binding, solution: Solution) -> list[Binding]:
    regions = [each for region in solution.regions for each in region.walk()]

    def loops_enough(binding: Binding) -> bool:
        return all(_trips(r, binding) >= min(r.pieces, _TRIPS) for r in regions)

    # What data decides cannot be foreseen, so only the sizes asked are sure to be long enough.
    ragged = asked if any(s.unknown for s in asked.graph.symbols.values()) else None
    ragged = ragged or _reduced(asked, loops_enough, least=5)
    tiny = _reduced(ragged, lambda _: True, least=1)
    return [ragged] if tiny.values == ragged.values else [ragged, tiny]


def _reduced(binding: Binding, is_enough: Callable[[Binding], bool], least: int) -> Binding:
    """Each dimension in turn is made smaller for as long as the model allows it."""
    for name in binding.graph.dimensions:
        while isinstance(value := binding.values.get(name), int):
            wanted = max(value * 2 // 3, least)
            values = dict.fromkeys(wanted // step * step for step in _STEPS)
            trials = (_with(binding, name, each) for each in values if least <= each < value)
            smaller = next((each for each in trials if _runs(each) and is_enough(each)), None)
            if smaller is None:
                break
            binding = smaller
    return binding


def _with(binding: Binding, name: str, value: int) -> Binding:
    return Binding(binding.graph, {**binding.values, name: value})


def _runs(binding: Binding) -> bool:
    """Some kernels crash the process on an empty tensor, so no size may become 0."""
    if binding.violation() is not None or not binding.assumptions_hold:
        return False
    sizes = {size for kind in binding.graph.types for size in kind.known_shape or ()}
    varied = {name for name, value in binding.values.items() if value}
    return all(
        binding.assumed(size) != 0
        for size in sizes
        if isinstance(size, Expr) and any(each.name in varied for each in size.symbols)
    )


def _trips(region: Region, binding: Binding) -> int:
    tensors = _tensors(binding.graph)
    cut = region.results[region.outputs[0]]
    length = binding.assumed(tensors[region.outputs[0]].shape[cut.axis]) or 0
    return count_pieces(length // cut.rate, region.chunk, sum(region.halo))


@lru_cache(maxsize=1)
def _tensors(graph: Graph) -> Mapping[str, Tensor]:
    return {tensor.name: tensor for tensor in graph.tensors()}
