"""liverange: how much memory a model needs, from the lifetimes of its tensors.

    import liverange as lr

    plan = lr.plan(lr.load("model.onnx"), dims={"batch": 8, "seq": 512})
    plan.peak_bytes

The names in `__all__` are the public interface. Each is imported on first use, so that the
command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from liverange.analysis.target import Target
    from liverange.comparison import Comparison, compare
    from liverange.frontends.einsum.axes import Operand
    from liverange.frontends.einsum.builder import EinsumBuilder
    from liverange.ir.builder import GraphBuilder
    from liverange.ir.dims import Dim, symbol
    from liverange.ir.dtypes import DType, dtype
    from liverange.ir.errors import (
        FileError,
        GraphError,
        LimitError,
        LiverangeError,
        ShapeError,
        UsageError,
    )
    from liverange.ir.graph import Graph
    from liverange.ir.ops.base import Op, make_op, register
    from liverange.ir.tensors import TensorType
    from liverange.loading import load
    from liverange.packing import Arena, pack
    from liverange.planning import plan
    from liverange.results import Plan
    from liverange.scenarios.check import check
    from liverange.scenarios.check_result import CrossCheck
    from liverange.scenarios.phase_plan import PhasePlan
    from liverange.scenarios.phase_planning import phases
    from liverange.scenarios.serving import serve
    from liverange.scenarios.serving_plan import ServingPlan
    from liverange.scenarios.training import train
    from liverange.scenarios.training_plan import TrainingPlan

_EXPORTS = {
    "scenarios.check": ["check"],
    "scenarios.check_result": ["CrossCheck"],
    "scenarios.serving_plan": ["ServingPlan"],
    "scenarios.serving": ["serve"],
    "scenarios.training_plan": ["TrainingPlan"],
    "scenarios.training": ["train"],
    "analysis.target": ["Target"],
    "comparison": ["Comparison", "compare"],
    "frontends.einsum.axes": ["Operand"],
    "frontends.einsum.builder": ["EinsumBuilder"],
    "ir.builder": ["GraphBuilder"],
    "ir.dims": ["Dim", "symbol"],
    "ir.dtypes": ["DType", "dtype"],
    "ir.errors": [
        *("FileError", "GraphError", "LimitError"),
        *("LiverangeError", "ShapeError", "UsageError"),
    ],
    "ir.graph": ["Graph"],
    "ir.ops.base": ["Op", "make_op", "register"],
    "ir.tensors": ["TensorType"],
    "loading": ["load"],
    "packing": ["Arena", "pack"],
    "planning": ["plan"],
    "results": ["Plan"],
    "scenarios.phase_plan": ["PhasePlan"],
    "scenarios.phase_planning": ["phases"],
}

__all__ = [
    "Arena",
    "Comparison",
    "CrossCheck",
    "DType",
    "Dim",
    "EinsumBuilder",
    "FileError",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "LimitError",
    "LiverangeError",
    "Op",
    "Operand",
    "PhasePlan",
    "Plan",
    "ServingPlan",
    "ShapeError",
    "Target",
    "TensorType",
    "TrainingPlan",
    "UsageError",
    "check",
    "compare",
    "dtype",
    "load",
    "make_op",
    "pack",
    "phases",
    "plan",
    "register",
    "serve",
    "symbol",
    "train",
]


if not TYPE_CHECKING:  # A type checker must not take every misspelt name for an export.

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
