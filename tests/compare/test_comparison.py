import csv
import json
import random
from itertools import permutations

import onnx
import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.ir.tensors import Role
from liverange.support.progress import listening

from support.onnx_text import model_of

# Two branches that widen fourfold and narrow again, written side by side. With n = 16 the input
# takes 64 bytes, a wide tensor 256 and a narrow one 4.
BRANCHES = """g (float[n] x) => (float[1] y) {
    [widen_a] a = Concat<axis = 0>(x, x, x, x)
    [widen_b] b = Concat<axis = 0>(x, x, x, x)
    [narrow_a] c = ReduceSum(a)
    [narrow_b] d = ReduceMax(b)
    [join] y = Add(c, d) }"""
SIDE_BY_SIDE, IN_TURN = 64 + 256 + 256, 64 + 4 + 256
CHAIN = """g (float[4] x) => (float[1] y) {
    [widen] a = Concat<axis = 0>(x, x)  [flip] b = Neg(a)  [narrow] y = ReduceSum(b) }"""


def branches(**options):
    return lr.compare(model_of(BRANCHES), {"n": 16}, target="plain", **options)


def peaks(comparison):
    return {row["name"]: row["activation_peak_bytes"] for row in comparison.schedules}


def flat(comparison):
    return " ".join(str(comparison).split())


@pytest.fixture
def path(tmp_path):
    onnx.save(model_of(BRANCHES), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_each_order_has_its_peak_saving_and_node():
    found = branches()
    assert peaks(found) == {
        **dict.fromkeys(["file", "bfs"], SIDE_BY_SIDE),
        **dict.fromkeys(["dfs", "greedy", "onnxruntime", "best"], IN_TURN),
    }
    assert (found.activation_peak_bytes, found.lower_bound_bytes) == (IN_TURN, IN_TURN)
    assert found.optimal
    assert found.schedules[0]["peak_step"] == {"index": 1, "node": "widen_b", "op": "Concat"}
    assert found.schedules[-1]["saving_bytes"] == SIDE_BY_SIDE - IN_TURN
    assert "saves 252 B on the file order, and is proven optimal" in flat(found)
    assert "43.8%" in flat(found)


def test_when_order_cannot_help_the_operator_at_the_floor_is_named():
    found = lr.compare(model_of(CHAIN), target="plain")
    assert (found.lower_bound_bytes, found.floor_step.node) == (32 + 32, "flip")
    assert "Order cannot help" in flat(found)
    assert "The lower bound is set by Neg flip." in flat(found)


def test_savings_count_from_what_the_target_runs_or_from_the_order_named():
    assert lr.compare(model_of(BRANCHES), {"n": 16}, target="onnxruntime").baseline == "onnxruntime"
    assert branches(order="dfs").schedules[0]["saving_bytes"] == IN_TURN - SIDE_BY_SIDE


def test_an_own_order_is_scored_and_the_best_one_replays():
    mine = ["widen_b", "widen_a", "narrow_b", "narrow_a", "join"]
    found = branches(orders={"mine": mine})
    assert peaks(found)["mine"] == SIDE_BY_SIDE
    assert [step.node for step in found.plans["mine"].steps] == mine
    order = found.to_dict()["best_order"]
    assert lr.plan(model_of(BRANCHES), {"n": 16}, target="plain", order=order).peak_bytes == IN_TURN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"orders": {"mine": ["join", "widen_a", "widen_b", "narrow_a", "narrow_b"]}}, "before"),
        ({"orders": {"mine": ["widen_a"]}}, "leaves out"),
        ({"orders": {"mine": ["widen_c"]}}, "unknown node"),
        ({"orders": {"mine": "dfs"}}, "not a list"),
        ({"orders": {"best": []}}, "built-in"),
        ({"orders": ["widen_a"]}, "needs a name"),
        ({"order": ["widen_a"]}, "names a row"),
        ({"order": "dsf"}, "Did you mean 'dfs'"),
        ({"time_limit": float("nan")}, "time-limit"),
    ],
)
def test_bad_orders_are_refused(options, message):
    with pytest.raises(lr.UsageError, match=message):
        branches(**options)


def random_graph(seed):
    """Views, in-place candidates, dead ends and a cache, small enough to try every order."""
    rng, builder = random.Random(seed), lr.GraphBuilder()
    tensors = [builder.input("x", [16]), builder.input("z", [16])]
    for _ in range(6):
        first = rng.choice(tensors)
        peer = rng.choice([tensor for tensor in tensors if tensor.shape == first.shape])
        op, operands = rng.choice(
            [
                (lr.make_op("Identity"), [first]),
                (lr.make_op("Relu"), [first]),
                (lr.make_op("Add"), [first, peer]),
                (lr.make_op("Concat", axis=0), [first, rng.choice(tensors)]),
                (lr.make_op("ReduceSum"), [first]),
            ]
        )
        role = Role.KV_CACHE if rng.random() < 0.1 else Role.INTERMEDIATE
        tensors += builder.add(op, operands, role=role).writes
    return builder.build(*dict.fromkeys([tensors[-1], *rng.sample(tensors, 2)]))


def valid_orders(graph):
    for nodes in permutations(graph.nodes):
        made = set(graph.inputs)
        if all(made.issuperset(node.reads) and not made.update(node.writes) for node in nodes):
            yield [node.name for node in nodes]


@pytest.mark.parametrize("target", ["plain", "static", "onnxruntime", "pytorch"])
def test_no_order_plans_lower_than_the_best(target):
    helped = 0
    for seed in range(25):
        graph = random_graph(seed)
        plans = [lr.plan(graph, target=target, order=order) for order in valid_orders(graph)]
        found = lr.compare(graph, target=target)
        assert found.optimal
        assert found.peak_bytes == min(plan.peak_bytes for plan in plans)
        assert found.lower_bound_bytes <= min(plan.activation_peak_bytes for plan in plans)
        helped += found.peak_bytes < found.plans["file"].peak_bytes
    assert helped


def test_without_dimensions_there_are_formulas_and_no_search(tmp_path):
    found = lr.compare(model_of(BRANCHES), target="plain")
    formulas = {row["name"]: row["activation_peak_formula"] for row in found.schedules}
    assert {name: eval(formula, {"n": 16}) for name, formula in formulas.items()} == {
        **dict.fromkeys(["file", "bfs"], SIDE_BY_SIDE),
        **dict.fromkeys(["dfs", "onnxruntime"], IN_TURN),
    }
    assert (found.best, found.lower_bound_bytes, found.optimal) == (None, None, False)
    assert "--dim n=N" in flat(found)
    with pytest.raises(lr.UsageError, match="--dim n=N"):
        found.save(tmp_path / "out.onnx")


def test_nothing_is_called_optimal_while_a_size_is_unknown():
    text = "g (float[4] x) => (float[4] y) { a = com.example.Mystery(x)  y = Neg(x) }"
    found = lr.compare(model_of(text), target="plain")
    assert (found.accuracy, found.optimal) == ("lower_bound", False)
    assert "proven optimal" not in flat(found)


def test_ctrl_c_in_the_search_still_gives_the_table():
    def interrupt(text):
        if text.startswith("Searching"):
            raise KeyboardInterrupt

    with listening(interrupt):
        found = branches()
    assert (found.activation_peak_bytes, found.optimal) == (IN_TURN, False)
    assert found.lower_bound_bytes < IN_TURN
    assert "not proven optimal" in flat(found)


def test_a_graph_without_nodes():
    found = lr.compare(model_of("g (float[4] x) => (float[4] x) {}"), target="plain")
    assert (found.activation_peak_bytes, found.lower_bound_bytes, found.optimal) == (16, 16, True)
    assert "Order cannot help" in flat(found)


def test_the_command_prints_json_writes_csv_and_judges_the_best_order(path, tmp_path, capsys):
    command = ["compare", path, "--dim", "n=16", "--target", "plain", "--json"]
    assert main([*command, "--budget", str(IN_TURN), "--csv", str(tmp_path / "t.csv")]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["activation_peak_bytes"], answer["optimal"]) == (IN_TURN, True)
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert (rows[0]["peak_bytes"], rows[0]["peak_node"]) == (str(SIDE_BY_SIDE), "widen_b")
    assert main([*command, "--budget", str(IN_TURN - 1)]) == 1


def test_the_command_refuses_to_save_over_its_input(path, capsys):
    assert main(["compare", path, "--dim", "n=16", "--save", path]) == 2
    assert "is an input" in capsys.readouterr().err
    assert onnx.load(path) == model_of(BRANCHES)


def test_only_onnx_models_can_be_saved(tmp_path):
    with pytest.raises(lr.UsageError, match="only an ONNX or"):
        lr.compare(random_graph(0), save=tmp_path / "out.onnx")
