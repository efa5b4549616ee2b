"""What a rank of a training run does with its allocator: loading, steps and an evaluation."""

from collections.abc import Sequence
from dataclasses import replace

from liverange.analysis.binding import Binding
from liverange.analysis.usage import Usage
from liverange.frameworks.training_setup import TrainingSetup
from liverange.jobs.job import REPEATS, Allowance, Job, Loading, Pass, Run, steps_by_pass
from liverange.transforms.training.pipeline import turns

_SHORTER = 0.9
"""A step at this share of the length leaves blocks just too small for the longest one's tensors.
That fragments memory about as much as the worst of 120 steps at random lengths."""


def training_jobs(
    setup: TrainingSetup,
    stage: int,
    usage: Usage,
    kept_by_loss: frozenset[str],
    evaluations: Sequence[Usage],
    allowances: tuple[Allowance, ...],
) -> list[Job]:
    """Where lengths vary, the longest batch comes first or after a shorter one. Both must fit."""
    step = _step(setup, stage, usage, kept_by_loss)
    evaluating = [Run(each) for each in evaluations]
    # A second evaluation pins the large blocks in which the first one gathered its logits.
    gathers = bool(evaluations and setup.eval_rows and setup.task != "classification")
    starts = [[step] * (REPEATS - 1)]
    if setup.sizes == "varying" and (shorter := _shorter(usage)):
        starts.insert(0, [replace(step, usage=shorter), step])
    return [
        Job(
            (*start, *evaluating, step, *evaluating),
            lazy_gradients=not (setup.keeps_gradient_buffer or setup.fp32_gradients),
            loading_shards=setup.replicas if setup.has_fsdp else 1,
            loading=_loading(setup),
            allowances=allowances,
            stray_blocks=0 if gathers else 2 if start[0] is step else 1,
        )
        for start in starts
    ]


def _step(setup: TrainingSetup, stage: int, usage: Usage, kept_by_loss: frozenset[str]) -> Run:
    if steps_by_pass(usage.trace, setup.interleave) is None:
        return Run(usage)  # The order mixes the passes, so it runs as one sequence.
    schedule = setup.schedule if setup.pp > 1 else "1f1b"
    # Where the graph is of the last micro-batch, it has what the earlier ones left.
    count = 1 if setup.keeps_whole_gradients else setup.microbatches
    passes = tuple(map(Pass._make, turns(setup.interleave, stage, setup.pp, count, schedule)))
    keeps_loss = setup.pp == 1 and not setup.code.detaches_loss
    return Run(usage, passes, kept_by_loss if keeps_loss else frozenset())


def _shorter(usage: Usage) -> Usage | None:
    binding, graph = usage.binding, usage.lifetimes.graph
    seq = binding.values.get("seq")
    if not (isinstance(seq, int) and graph.has_formulas and "seq" in graph.dimensions):
        return None
    values = {**binding.values, "seq": max(int(seq * _SHORTER), 1)}
    return Usage(usage.lifetimes, Binding(binding.graph, values))


def _loading(setup: TrainingSetup) -> Loading:
    if setup.engine and setup.zero == 3:
        return "reserved"
    if setup.engine and not setup.lora and (setup.zero or setup.held_as == "mixed"):
        return "flattened" if setup.zero else "cloned"
    is_placed = setup.weights in ("nf4", "int8") or (
        setup.code.has_device_map and setup.devices == 1
    )
    return "reserved" if setup.code.is_real_code and is_placed else "tensors"
