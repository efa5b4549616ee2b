"""liverange: how much memory a model needs, from the lifetimes of its tensors.

    import liverange as lr

    plan = lr.plan(lr.load("model.onnx"), dims={"batch": 8, "seq": 512})
    plan.peak_bytes

The names in `__all__` are the public interface. Each is imported on first use, so that the
command line starts quickly.
"""

TYPE_CHECKING = False  # Until the command has started, an import is a window for a traceback.

if TYPE_CHECKING:
    from liverange.analysis.target import Target
    from liverange.commands.check.check import check
    from liverange.commands.compare.compare import compare
    from liverange.commands.diff.diff import diff
    from liverange.commands.diff.saved_plans import load_plan
    from liverange.commands.dry_run import dry_run
    from liverange.commands.fit.fit import fit
    from liverange.commands.pack.pack import pack
    from liverange.commands.phases.phases import phases
    from liverange.commands.plan import plan
    from liverange.commands.serve.serve import serve
    from liverange.commands.shrink.shrink import shrink
    from liverange.commands.train.train import train
    from liverange.frontends.einsum.axes import Operand
    from liverange.frontends.einsum.builder import EinsumBuilder
    from liverange.frontends.loading import load
    from liverange.ir.builder import GraphBuilder
    from liverange.ir.dtypes import DType, dtype
    from liverange.ir.graph import Graph
    from liverange.ir.ops.base import Op, make_op, register
    from liverange.ir.symbolic.dims import Dim, symbol
    from liverange.ir.tensors import TensorType
    from liverange.results.arena import Arena
    from liverange.results.check import CrossCheck
    from liverange.results.comparison import Comparison
    from liverange.results.diff import Diff
    from liverange.results.dry_run import DryRunPlan
    from liverange.results.layouts import Layouts
    from liverange.results.phases import PhasePlan
    from liverange.results.plan import Plan
    from liverange.results.saved import SavedPlan
    from liverange.results.serving import ServingPlan
    from liverange.results.shrink import Shrunk
    from liverange.results.training import TrainingPlan
    from liverange.support.errors import (
        FileError,
        GraphError,
        LimitError,
        LiverangeError,
        ShapeError,
        UsageError,
    )

_EXPORTS = {
    "frontends.einsum.axes": ["Operand"],
    "frontends.einsum.builder": ["EinsumBuilder"],
    "frontends.loading": ["load"],
    "ir.builder": ["GraphBuilder"],
    "ir.symbolic.dims": ["Dim", "symbol"],
    "ir.dtypes": ["DType", "dtype"],
    "support.errors": [
        "FileError",
        "GraphError",
        "LimitError",
        "LiverangeError",
        "ShapeError",
        "UsageError",
    ],
    "ir.graph": ["Graph"],
    "ir.ops.base": ["Op", "make_op", "register"],
    "ir.tensors": ["TensorType"],
    "results.arena": ["Arena"],
    "results.check": ["CrossCheck"],
    "results.comparison": ["Comparison"],
    "results.diff": ["Diff"],
    "results.dry_run": ["DryRunPlan"],
    "results.layouts": ["Layouts"],
    "results.phases": ["PhasePlan"],
    "results.plan": ["Plan"],
    "results.saved": ["SavedPlan"],
    "results.serving": ["ServingPlan"],
    "results.shrink": ["Shrunk"],
    "results.training": ["TrainingPlan"],
    "commands.check.check": ["check"],
    "commands.diff.diff": ["diff"],
    "commands.diff.saved_plans": ["load_plan"],
    "commands.dry_run": ["dry_run"],
    "commands.fit.fit": ["fit"],
    "commands.compare.compare": ["compare"],
    "commands.pack.pack": ["pack"],
    "commands.phases.phases": ["phases"],
    "commands.plan": ["plan"],
    "commands.serve.serve": ["serve"],
    "commands.shrink.shrink": ["shrink"],
    "commands.train.train": ["train"],
    "analysis.target": ["Target"],
}

__all__ = [
    "Arena",
    "Comparison",
    "CrossCheck",
    "DType",
    "Diff",
    "Dim",
    "DryRunPlan",
    "EinsumBuilder",
    "FileError",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "Layouts",
    "LimitError",
    "LiverangeError",
    "Op",
    "Operand",
    "PhasePlan",
    "Plan",
    "SavedPlan",
    "ServingPlan",
    "ShapeError",
    "Shrunk",
    "Target",
    "TensorType",
    "TrainingPlan",
    "UsageError",
    "check",
    "compare",
    "diff",
    "dry_run",
    "dtype",
    "fit",
    "load",
    "load_plan",
    "make_op",
    "pack",
    "phases",
    "plan",
    "register",
    "serve",
    "shrink",
    "symbol",
    "train",
]


if not TYPE_CHECKING:  # A type checker must not take every misspelt name for an export.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
