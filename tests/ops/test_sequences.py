"""Sequences and optionals against onnxruntime."""

import numpy as np
import pytest

from liverange.frontends.onnx.importer import load_onnx

from support.operators import case, check, expect_like_runtime, ints, text_model

INPUTS = "(float[b,n] x, float[b,m] y, int64 index)"


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("SplitToSequence", "float[b,n]", axis=1),
        case("SplitToSequence", "float[b,n]", axis=-1, keepdims=0),
        case("SplitToSequence", "float[b,n]", np.int64(3), axis=1),
        case("SplitToSequence", "float[b,n]", np.int64(1), axis=1, keepdims=0),
        case("SplitToSequence", "float[b,n]", ints(2, 3), axis=1),
        case("SplitToSequence", ints(4, 5, 6), keepdims=0),
        case("SequenceConstruct", "float[b]", "float[b]", "float[n,m]"),
        case("SequenceEmpty", dtype=7),
    ],
)
def test_making_a_sequence(op, inputs, options):
    check(op, *inputs, **options)


@pytest.mark.parametrize("position", [-3, -1, 0, 1, 2])
def test_positions_in_a_sequence_of_symbolic_length(position):
    nodes = f"""
        three = Constant<value_int={3}>()
        at = Constant<value_int={position}>()
        parts = SplitToSequence<axis=1>(x, three)
        length = SequenceLength(parts)
        one = SequenceAt(parts, at)
        fewer = SequenceErase(parts, at)
        more = SequenceInsert(parts, y, at)
        longest = SequenceInsert(more, x)
        shorter = SequenceErase(longest)
        joined = ConcatFromSequence<axis=1>(shorter)
    """
    expect_like_runtime(text_model(INPUTS, nodes))


def test_stacking_sizes_keeps_their_values():
    nodes = """
        a = Size(x)
        b = Size(y)
        both = SequenceConstruct(a, b, b)
        shape = ConcatFromSequence<axis=0, new_axis=1>(both)
        z = ConstantOfShape(shape)
    """
    expect_like_runtime(text_model(INPUTS, nodes))


def test_a_position_from_data_gives_a_size_that_covers_every_member():
    nodes = "both = SequenceConstruct(x, y) z = SequenceAt(both, index)"
    graph = expect_like_runtime(text_model(INPUTS, nodes), exact=False)
    assert [str(s.unknown.bound) for s in graph.symbols.values() if s.unknown] == ["max(m, n)"]


def test_an_optional_is_as_large_as_what_it_holds():
    nodes = "some = Optional(x) none = Optional<type=float[3]>() back = OptionalGetElement(some)"
    graph = load_onnx(text_model(INPUTS, nodes))
    assert [str(node.writes[0].type.nbytes) for node in graph.nodes] == ["4*b*n", "0", "4*b*n"]
