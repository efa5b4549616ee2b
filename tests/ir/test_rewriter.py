"""The rewriter, and what a failing pass says."""

import pytest

import liverange as lr
from liverange.ir.passes import Invariant, graph_pass, on, run_passes, sweep
from liverange.ir.rewriter import Rewriter

NO_NEG = Invariant("no Neg is left", lambda graph: not graph.kinds["Neg"])


def chain(*ops):
    builder = lr.GraphBuilder()
    x = builder.input("x", [4])
    for op in ops:
        x = builder.apply(op, x)
    return builder.build(x)


@on("Neg")
def cancel_negations(graph, node):
    if inner := graph.producer(node.x, "Neg"):
        graph.bypass(node, inner.x)
        graph.prune(inner.y)


def test_an_edited_graph_is_sound_and_its_source_is_untouched():
    source = chain("Exp", "Neg", "Neg", "Relu")
    graph = Rewriter(source)
    assert run_passes(graph, [sweep(cancel_negations)])
    result = graph.finish()
    result.verify()
    assert [node.op.name for node in result.nodes] == ["Exp", "Relu"]
    assert len(source.nodes) == 4


def test_a_graph_that_no_pass_changes_is_returned_as_it_is():
    graph = Rewriter(source := chain("Neg", "Relu"))
    assert not run_passes(graph, [sweep(cancel_negations)])
    assert graph.finish() is source


def idle(graph):
    pass


def broken(graph):
    raise KeyError("axis")


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (graph_pass(requires=[NO_NEG])(idle), "pass idle .* requires that no Neg is left"),
        (graph_pass(ensures=[NO_NEG])(idle), "pass idle .* should ensure that no Neg is left"),
        (graph_pass()(broken), "pass broken .* KeyError: 'axis'"),
    ],
)
def test_a_failure_names_the_pass(failing, message):
    with pytest.raises(lr.GraphError, match=message) as caught:
        run_passes(Rewriter(chain("Neg")), [failing])
    assert caught.value.code == "pass-failed"
