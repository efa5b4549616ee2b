import pytest

import liverange as lr


def positional_graph(offset):
    builder = lr.GraphBuilder()

    def number(value):
        return builder.apply(lr.make_op("Constant", value_int=value))

    x, table = builder.input("x", ["seq"]), builder.weight("table", [100, 8])
    count = builder.apply("Range", number(0), builder.apply("Size", x), number(1))
    rows = builder.apply(lr.make_op("Unsqueeze", axes=(0,)), count)
    return builder.build(builder.apply("Gather", table, builder.apply("Add", rows, number(offset))))


@pytest.mark.parametrize("offset", [0, 2])
def test_a_sequence_longer_than_its_table_of_positions_is_warned_of(offset):
    graph = positional_graph(offset)
    assert lr.plan(graph, {"seq": 100 - offset}).warnings == []
    (warning,) = lr.plan(graph, {"seq": 101 - offset}).warnings
    assert "101 positions in a table of 100" in warning


def test_the_largest_sequence_ends_with_the_table():
    plan = lr.plan(positional_graph(2), max="seq", budget="1GiB")
    assert plan.max.value == 98
    assert "its table has 100 positions" in plan.warnings[0]
