"""The builder, the verifier, the text form, dtypes, and operators that users register."""

from dataclasses import replace

import networkx
import pytest

import liverange as lr
from liverange.ir.ops import base
from liverange.ir.tensors import Role

from support.onnx_text import model_of


def perceptron():
    b = lr.GraphBuilder("mlp")
    x, w = b.input("x", ["batch", 64]), b.weight("w", [64, 10], "float32")
    with b.inside("layers"), b.inside("0"):
        h = b.apply("MatMul", x, w, name="product")
    y = b.apply(lr.make_op("Softmax", axis=1), b.apply("Add", h, h, name="twice"), name="y")
    return b.build(y)


def test_the_builder_infers_shapes_roles_and_scopes():
    graph = perceptron()
    graph.verify()
    tensors = {tensor.name: tensor for tensor in graph.tensors()}
    assert tensors["y"].shape == (lr.symbol("batch"), 10)
    assert [t.role for t in tensors.values()] == [
        *(Role.INPUT, Role.WEIGHT, Role.INTERMEDIATE, Role.INTERMEDIATE, Role.OUTPUT)
    ]
    assert (tensors["product"].scope, tensors["twice"].scope) == ("layers.0", "")
    assert graph.dimensions == ["batch"]


def test_the_text_form():
    assert str(perceptron()).splitlines() == [
        "graph mlp",
        "  input x: float32[batch, 64]",
        "  weight w: float32[64, 10]",
        "  product: float32[batch, 10] = MatMul(x, w)",
        "  twice: float32[batch, 10] = Add(product, product)",
        "  y: float32[batch, 10] = Softmax(twice, axis=1)",
        "  return y",
    ]


def test_to_networkx():
    exported = perceptron().to_networkx()
    assert list(networkx.topological_sort(exported)) == ["product", "twice", "y"]
    assert exported.nodes["product"] == {"op": "MatMul", "scope": "layers.0"}
    assert list(exported.edges(keys=True)) == [
        ("product", "twice", "product"),
        ("twice", "y", "twice"),
    ]
    assert exported.edges["twice", "y", "twice"]["shape"] == (lr.symbol("batch"), 10)


def test_the_builder_names_what_is_wrong():
    b = lr.GraphBuilder()
    x, w = b.input("x", [2, 3]), b.weight("w", [4, 5])
    with pytest.raises(lr.ShapeError, match=r"'mm'.*x: float32\[2, 3\].*w: float32\[4, 5\]"):
        b.apply("MatMul", x, w, name="mm")
    with pytest.raises(lr.ShapeError, match="not what MatMul takes"):
        b.apply("MatMul", x)
    with pytest.raises(lr.GraphError, match="'x' is defined twice"):
        b.input("x", [1])
    with pytest.raises(lr.ShapeError, match="negative"):
        b.input("y", [-1, 3])
    with pytest.raises(lr.UsageError, match="Did you mean 'Relu'"):
        b.apply("relu", x)
    with pytest.raises(lr.UsageError, match="Did you mean 'float32'"):
        b.input("z", [1], "flaot32")
    with pytest.raises(lr.ShapeError, match="the sizes differ"):
        b.apply(lr.make_op("Cast", to="float16"), x, overwrites=0)


def with_node(graph, index, **changes):
    nodes = list(graph.nodes)
    nodes[index] = replace(nodes[index], **changes)
    return replace(graph, nodes=tuple(nodes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: replace(g, nodes=g.nodes[::-1]), "'y' reads 'twice', which nothing before"),
        (lambda g: replace(g, nodes=g.nodes[:2]), "output list reads 'y'"),
        (lambda g: replace(g, resident=g.resident * 2), "'w' is defined twice"),
        (lambda g: with_node(g, 1, name="product"), "two nodes are named 'product'"),
        (lambda g: with_node(g, 0, after=("y",)), "'product' stands before"),
        (lambda g: with_node(g, 2, op=lr.make_op("Shape")), "'y' gives int64"),
        (
            lambda g: replace(with_node(g, 1, overwrites=0), outputs=g.nodes[0].outputs),
            "'product' after it was overwritten",
        ),
    ],
)
def test_the_verifier_names_the_offender(damage, message):
    with pytest.raises(lr.LiverangeError, match=message):
        damage(perceptron()).verify()


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [("bf16", 3, 6), ("bool", 9, 9), ("int4", 5, 3), ("uint2", 5, 2), ("fp32", 2**70, 2**72)],
)
def test_bytes_of_a_dtype(name, count, size):
    assert lr.dtype(name).nbytes(count) == size


def test_each_started_block_has_a_scale():
    assert lr.dtype("int4").in_blocks(32, 16).nbytes(66) == 33 + 3 * 2


CUSTOM = "g (float[n, 8] x) => (float[] y) { h = com.example.Repeat <times = 3> (x) y = Neg(h) }"


@pytest.fixture
def own_registry(monkeypatch):
    base.find_op("Relu")
    base._load_families()
    monkeypatch.setattr(base, "_registry", dict(base._registry))


def test_an_unknown_operator_makes_a_lower_bound():
    plan = lr.plan(model_of(CUSTOM), {"n": 2}, target="plain")
    assert plan.accuracy == "lower_bound"
    assert "Repeat" in " ".join(plan.warnings)


def test_a_registered_rule_gives_shapes_and_scratch(own_registry):
    @lr.register(domain="com.example")
    class Repeat(lr.Op):
        def infer(self, ctx, x):
            return x.like((x.shape[0], x.shape[1] * self.attrs["times"]))

        def scratch(self, node, runtime):
            return 1000 * node.reads[0].shape[0] if runtime == "mine" else 0

    plan = lr.plan(model_of(CUSTOM), {"n": 2}, target="plain")
    assert (plan.accuracy, plan.activation_peak_formula) == ("exact", "192*n")
    mine = lr.plan(model_of(CUSTOM), {"n": 2}, target=lr.Target("mine"))
    assert mine.activation_peak_bytes == 2 * (32 + 96 + 1000)


def test_a_registered_rule_replaces_a_built_in_one(own_registry):
    @lr.register("Neg")
    class Halving(lr.Op):
        def infer(self, ctx, x):
            return x.like(dtype=lr.dtype("float16"))

    b = lr.GraphBuilder()
    assert b.apply("Neg", b.input("x", [4])).type.nbytes == 8
