"""The analysis beside a replay on real arrays, and on graphs small enough to work out here."""

import random

import pytest

import liverange as lr
from liverange.analysis.analyzer import Analyzer
from liverange.analysis.orders import ordering_problem, reordered
from liverange.analysis.usage import Usage
from liverange.runtimes.registry import TARGETS

from support.onnx_text import model_of
from support.replay import arrays_of, random_program, replay

SETTINGS = [("plain", 1), ("plain", 16), ("static", 1), ("static", 64)]


def programs(count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        # Sizes that are equal by chance allow reuse that no plan for all sizes can count on.
        dims = {"n": rng.choice([11, 23, 37]), "m": rng.choice([5, 17, 29])}
        yield *random_program(rng), dims


def live_bytes(plan):
    return {step.node: step.live_bytes for step in plan.steps}


@pytest.mark.parametrize(("target", "align"), SETTINGS)
def test_every_step_agrees_with_the_replay(target, align):
    for graph, calls, outputs, dims in programs(100):
        plan = lr.plan(graph, dims, target=target, align=align)
        weights, timeline = replay(calls, outputs, dims, target == "static", align)
        assert (plan.weight_bytes, live_bytes(plan)) == (weights, timeline), str(graph)
        if timeline:
            assert plan.activation_peak_bytes == max(timeline.values())
            assert plan.peak_bytes == weights + timeline[plan.peak_step.node]
            assert plan.peak_bytes == weights + plan.activation_peak_bytes


def test_the_tensor_table_agrees_with_the_arrays():
    for graph, calls, outputs, dims in programs(40, seed=1):
        plan, arrays = lr.plan(graph, dims, target="plain"), arrays_of(calls, dims)
        assert plan.total_bytes == sum(array.nbytes for array in arrays.values())
        for row in plan.tensors:
            array = arrays[row.name]
            assert (row.shape, row.bytes) == (list(array.shape), array.nbytes)
            assert row.dtype == array.dtype.name
            steps = [i for i, call in enumerate(calls) if row.name in call.reads + call.writes]
            last = len(calls) - 1 if row.name in outputs or row.role == "weight" else None
            assert row.last_step == (max(steps, default=0) if last is None else last)


@pytest.mark.parametrize("order", ["dfs", "bfs", "greedy", "onnxruntime", "best"])
def test_reuse_follows_the_order(order):
    for graph, calls, outputs, dims in programs(30, seed=2):
        plan = lr.plan(graph, dims, order=order)
        names = [step.node for step in plan.steps]
        assert live_bytes(plan) == replay(calls, outputs, dims, True, 64, names)[1], str(graph)


@pytest.mark.parametrize(("target", "align"), SETTINGS)
def test_the_formula_is_right_at_every_binding(target, align):
    rng = random.Random(3)
    for graph, *_ in programs(30, seed=3):
        unbound = lr.plan(graph, target=target, align=align)
        values = {name: [1, 2, rng.randint(3, 20), 10 ** rng.randint(2, 12)] for name in "nm"}
        for row in lr.plan(graph, target=target, align=align, sweep=values).sweep:
            assert eval(unbound.activation_peak_formula, row.dims) == row.activation_peak_bytes
            assert eval(unbound.peak_formula, row.dims) == row.peak_bytes


def problem_timeline(problem, order):
    """What the docstrings of `Problem` and `Task` say."""
    tasks = [problem.tasks[index] for index in order]
    alive = set(range(len(problem.sizes))) - {made for task in tasks for made in task.writes}
    for step, task in enumerate(tasks):
        later = {read for other in tasks[step + 1 :] for read in other.reads} | problem.kept
        alive |= set(task.writes)
        saved = problem.sizes[task.writes[0]] if set(task.reuses) - later else 0
        yield sum(problem.sizes[buffer] for buffer in alive) - saved + task.scratch
        alive &= later


def random_order(rng, problem):
    order = []
    while len(order) < len(problem.tasks):
        waiting = (i for i in range(len(problem.tasks)) if i not in order)
        order.append(rng.choice([i for i in waiting if set(problem.tasks[i].after) <= set(order)]))
    return order


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "tflite-micro"])
def test_the_ordering_problem_costs_what_the_analysis_does(target):
    rng = random.Random(4)
    for graph, _, _, dims in programs(60, seed=4):
        usage = Analyzer(graph, TARGETS[target], "file").usage(dims)
        problem, nodes = ordering_problem(usage), usage.lifetimes.storage.nodes
        order = random_order(rng, problem)
        other = Usage(reordered(usage, [nodes[i].name for i in order], 0), usage.binding)
        assert list(problem_timeline(problem, order)) == other.activation_timeline[: len(order)]


def fork():
    b = lr.GraphBuilder()
    x = b.input("x", [256])
    return b.build(
        b.apply("Add", b.apply("Relu", x, name="a"), b.apply("Neg", x, name="b"), name="c")
    )


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (["a", "c", "b"], "runs 'c' before 'b'"),
        (["a", "b"], "leaves out 1 nodes, first 'c'"),
        (["a", "a", "b", "c"], "'a' twice"),
        (["a", "b", "cc"], "unknown node 'cc'"),
        ("gredy", "Did you mean 'greedy'"),
    ],
)
def test_an_order_that_cannot_run_is_refused(order, message):
    with pytest.raises(lr.UsageError, match=message):
        lr.plan(fork(), order=order)


def test_only_the_last_reader_takes_the_place_of_its_input():
    for order in ("abc", "bac"):
        buffers = {row.name: row.buffer for row in lr.plan(fork(), order=list(order)).tensors}
        assert (buffers[order[0]], buffers[order[1]]) == (order[0], "x")


def test_random_numbers_are_not_folded():
    plan = lr.plan(model_of("g () => (float[16] y) { y = RandomNormal <shape = [16]> () }"))
    assert (plan.weight_bytes, plan.activation_peak_bytes) == (0, 64)


def test_a_branch_does_not_overwrite_what_it_captures():
    branch = "{0} () => (float[1] {0}) {{ r{0} = Relu(x) {0} = ReduceSum(r{0}) }}".format
    text = f"""g (bool c, float[1024] x) => (float[1024] y) {{
        s = If(c) <then_branch = {branch("a")}, else_branch = {branch("b")}>
        y = Add(x, s) }}"""
    assert lr.plan(model_of(text), align=1).activation_peak_bytes == 1 + 4096 + 4096 + 4


def test_pytorch_shares_a_transpose_but_copies_to_flatten_it():
    b = lr.GraphBuilder()
    turned = b.apply("Transpose", b.input("x", [4, 8]))
    graph = b.build(b.apply(lr.make_op("Flatten", axis=0), turned))
    assert [step.live_bytes for step in lr.plan(graph, target="pytorch").steps] == [128, 256]


def test_a_graph_without_nodes():
    b = lr.GraphBuilder()
    plan = lr.plan(b.build(b.input("x", [16])))
    assert (plan.peak_bytes, plan.steps, plan.peak_step) == (64, [], None)
    assert "64 B" in str(plan)
