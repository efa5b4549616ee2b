import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

import liverange as lr
from liverange.frontends.einsum.pairwise import Product

from support.einsums import run
from support.onnx_text import model_of


def network(terms, result, sizes):
    g = lr.EinsumBuilder()
    g.axes(**sizes)
    operands = [g.input(f"x{n}", " ".join(term)) for n, term in enumerate(terms)]
    return g.build(g.einsum(*operands, to=" ".join(result), name="y"))


def orders(graph, target="plain", **options):
    (einsum,) = lr.compare(graph, target=target, **options).to_dict()["contractions"]
    return {order["name"]: order for order in einsum["orders"]}


def random_network(seed, lone_axes=True):
    rng = random.Random(seed)
    sizes = {axis: rng.randint(2, 5) for axis in "abcdef"}
    terms = [rng.sample("abcdef", rng.randint(0, 3)) for _ in range(rng.randint(3, 5))]
    counts = {axis: sum(axis in term for term in terms) for axis in sizes}
    kept = [a for a, n in counts.items() if n and (rng.random() < 0.3 or (n == 1 > lone_axes))]
    return terms, kept, sizes


MATRICES = network(["ij", "jk", "kl"], "il", {"i": 100, "j": 2, "k": 50, "l": 3})
A, B, C, Y = (4 * n for n in (200, 100, 150, 300))


def test_a_chain_of_matrices_worked_by_hand():
    found = orders(MATRICES, budget=10_000)
    figures = ("grouping", "flops", "largest_intermediate_bytes", "peak_bytes", "fits")
    table = {name: tuple(map(order.get, figures)) for name, order in found.items()}
    wide, narrow = 4 * 100 * 50, 4 * 2 * 3
    assert table["one kernel"] == ("(x0 x1 x2)", 3 * 30_000, 0, A + B + C + Y, True)
    assert table["left to right"] == (
        *("((x0 x1) x2)", 2 * (10_000 + 15_000), wide),
        *(wide + C + max(A + B, Y), False),
    )
    assert table["fewest FLOPs"][1:] == (2 * (300 + 600), narrow, A + narrow + Y, True)


def test_the_report_has_a_row_for_each_order():
    rows = [
        " ".join(line.split()) for line in str(lr.compare(MATRICES, target="plain")).split("\n")
    ]
    assert "left to right 21.29 KiB 19.53 KiB 5.00e+4 ((x0 x1) x2)" in rows
    assert any("einsum 'y' is planned as one kernel" in row for row in rows)


def every_order(pending, result, sizes, unfinished=0):
    """FLOPs and peak of each pairwise order that finishes one bracket before it starts the next.

    `pending` has the axes and the bytes of each tensor. Its last `unfinished` are intermediates.
    """
    if len(pending) == 1:
        yield 0, 0
    inputs, top = len(pending) - unfinished, len(pending) - 1
    for a, b in itertools.combinations(range(len(pending)), 2):
        if b >= inputs and not (b == top and (a < inputs or a == top - 1)):
            continue
        rest = [entry for n, entry in enumerate(pending) if n not in (a, b)]
        both = {*pending[a][0], *pending[b][0]}
        made = both & set(result).union(*(axes for axes, _ in rest))
        cost, count = (math.prod(sizes[axis] for axis in axes) for axes in (both, made))
        now = sum(size for _, size in pending) + 4 * count
        still = unfinished + 1 - (a >= inputs) - (b >= inputs)
        for flops, peak in every_order([*rest, (made, 4 * count)], result, sizes, still):
            yield flops + 2 * cost, max(peak, now)


@pytest.mark.parametrize("seed", range(30))
def test_the_searches_match_brute_force(seed):
    terms, result, sizes = random_network(seed, lone_axes=False)
    graph = network(terms, result, sizes)
    inputs = [(term, 4 * math.prod(map(sizes.get, term))) for term in terms]
    flops, peak = map(min, zip(*every_order(inputs, result, sizes)))
    found = orders(graph)
    assert (found["fewest FLOPs"]["flops"], found["least memory"]["peak_bytes"]) == (flops, peak)

    held = sum(size for _, size in inputs)
    added = min(peak for _, peak in every_order([(term, 0) for term in terms], result, sizes))
    assert orders(graph, "pytorch")["least memory"]["peak_bytes"] == held + added


@pytest.mark.parametrize("seed", range(40))
def test_every_chain_computes_the_einsum(seed):
    terms, result, sizes = random_network(seed)
    graph, rng = network(terms, result, sizes), np.random.default_rng(seed)
    given = {tensor.name: rng.normal(size=tensor.shape) for tensor in graph.inputs}
    expected = np.einsum(f"{','.join(map(''.join, terms))}->{''.join(result)}", *given.values())
    product = Product.of(graph.nodes[0])
    for _, path in product.paths(sizes, [0] * len(terms)):
        chained = replace(graph, nodes=tuple(product.chain(path)))
        chained.verify()
        np.testing.assert_allclose(run(chained, given)[0], expected)


def test_an_onnx_einsum_has_orders_too():
    model = model_of("""g (float[1, 100, 2] a, float[n, 2, 50] b, float[50, 3] c)
        => (float[n, 100, 3] y) { y = Einsum<equation = "...ij,...jk,kl->...il">(a, b, c) }""")
    assert lr.compare(model).contractions == []
    assert orders(model, dims={"n": 7})["fewest FLOPs"]["flops"] == 7 * 2 * (300 + 600)


def test_a_product_of_weights_is_folded_where_the_target_folds():
    g = lr.EinsumBuilder()
    g.axes(i=16, j=2, k=16)
    graph = g.build(g.einsum(g.weight("a", "i j"), g.weight("b", "j k"), g.input("x", "k"), to="i"))
    order = lr.compare(graph).contractions[0]["orders"][1]
    assert (order["peak_bytes"], order["activation_peak_bytes"]) == (1024 + 128, 128)


def test_a_large_network_gets_the_quick_orders_only():
    axes = [f"a{n}" for n in range(61)]
    found = orders(network(list(itertools.pairwise(axes)), ["a0"], dict.fromkeys(axes, 4)))
    assert list(found) == ["one kernel", "left to right", "greedy"]
    assert found["left to right"]["flops"] == 59 * 2 * 4**3


def test_two_operands_have_no_order_to_choose():
    found = lr.compare(network(["ij", "j"], "i", {"i": 2, "j": 3}))
    assert (found.contractions, found.warnings) == ([], [])
