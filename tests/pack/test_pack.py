import json

import onnx
import pytest

import liverange as lr
from liverange.cli.main import main

from support.onnx_text import model_of
from support.packings import jigsaw

CHAIN = """
g (float[n, 4] x) => (float[n, 8] y) <float[8] w = {1, 2, 3, 4, 5, 6, 7, 8}> {
    a = Relu(x)
    b = Concat<axis = 1>(a, a)
    y = Mul(b, w)
}"""
UNSIZED = "g (float[4] x) => (float[] y) { a = com.example.Mystery(x) y = Relu(a) }"


@pytest.fixture
def chain(tmp_path):
    onnx.save(model_of(CHAIN), tmp_path / "chain.onnx")
    return str(tmp_path / "chain.onnx")


@pytest.fixture
def puzzle(tmp_path):
    rows = [f"{index},{b.lower},{b.upper},{b.size}" for index, b in enumerate(jigsaw(0, 80))]
    (tmp_path / "puzzle.csv").write_text("\n".join(["id,lower,upper,size", *rows]))
    return str(tmp_path / "puzzle.csv")


def run(capsys, *words):
    status = main(["pack", *map(str, words)])
    out, err = capsys.readouterr()
    return status, " ".join((out + err).split())


def test_plain_buffers_are_the_tensors(chain, capsys):
    status, out = run(capsys, chain, "--dim", "n=10", "--target", "plain", "--json")
    result = json.loads(out)
    rows = [(b["id"], b["lower"], b["upper"], b["size"]) for b in result["buffers"]]
    assert rows == [("x", 0, 1, 160), ("a", 0, 2, 160), ("b", 1, 3, 320), ("y", 2, 3, 320)]
    assert (result["arena_bytes"], result["lower_bound_bytes"]) == (640, 640)
    assert (status, result["optimal"], result["resident_bytes"]) == (0, True, 32)
    assert [step["op"] for step in result["steps"]] == ["Relu", "Concat", "Mul"]


def test_static_buffers_are_shared_and_aligned(chain):
    arena = lr.pack(lr.plan(chain, {"n": 10}))
    assert [(b.tensors, b.size) for b in arena.buffers] == [(["x", "a"], 192), (["b", "y"], 320)]
    assert arena.arena_bytes == 512


def test_what_a_body_holds_has_a_buffer():
    model = model_of("""
    g (bool c, float[64] x) => (float[64] y) {
        y = If(c) <
            then_branch = t () => (float[64] b) { a = Neg(x) b = Relu(a) },
            else_branch = e () => (float[64] d) { d = Neg(x) }
        >
    }""")
    model.graph.node[0].name = "pick"
    arena = lr.pack(model, target="plain")
    sizes = {buffer.id: buffer.size for buffer in arena.buffers}
    assert sizes == {"c": 1, "x": 256, "y": 256, "pick/then_branch/a": 256}
    assert arena.arena_bytes == sum(sizes.values()) == arena.plan.activation_peak_bytes


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--capacity", "512"], 0, "Fits in the capacity of 512 B, with 0 B to spare"),
        (["--capacity", "511"], 1, "no packing can, and the best is 1 B over"),
        (["--budget", "576"], 0, "Fits in the budget"),
        (["--budget", "575", "--capacity", "1GB"], 1, "Does not fit in the budget"),
        (["--budget", "63"], 1, "the weights alone are larger"),
    ],
)
def test_limits_set_the_status(chain, capsys, words, status, said):
    found, out = run(capsys, chain, "--dim", "n=10", *words)
    assert found == status and said in out


def test_a_miss_is_not_called_a_proof(puzzle, capsys):
    status, out = run(capsys, puzzle, "--capacity", "1KiB", "--time-limit", 0)
    assert status == 1 and "Found no packing that fits" in out and "not proven optimal" in out
    status, out = run(capsys, puzzle, "--capacity", "1KiB", "--time-limit", 600)
    assert status == 0 and "is proven optimal" in out


def test_an_open_dimension_gives_the_formula_and_no_file(chain, capsys, tmp_path):
    status, out = run(capsys, chain)
    assert status == 0 and "--dim n=N" in out
    result = lr.pack(chain, target="plain", capacity=1).to_dict()
    assert (result["arena_bytes"], result["fits"], result["buffers"]) == (None, None, [])
    assert eval(result["activation_peak_formula"], {"n": 10}) == 640
    for flag in ("--save", "--csv"):
        status, out = run(capsys, chain, flag, tmp_path / "out.csv")
        assert status == 2 and "--dim n=N" in out and not (tmp_path / "out.csv").exists()


def test_unknown_sizes_are_neither_optimal_nor_saved(tmp_path):
    arena = lr.pack(model_of(UNSIZED), capacity="1GB")
    assert (arena.accuracy, arena.optimal, arena.fits) == ("lower_bound", False, None)
    assert "not safe to use" in " ".join(str(arena).split())
    with pytest.raises(lr.UsageError, match="not safe to save"):
        arena.save(tmp_path / "arena.h")


def test_saved_json_and_csv_hold_the_offsets(tmp_path):
    arena = lr.pack([("a", 0, 1, 5)], align=4, save=tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["arena_bytes"] == 8
    arena.save(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "id,lower,upper,size,offset\na,0,1,5,0\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--save", "{}"], "is an input"),
        (["--csv", "{}"], "is an input"),
        (["--save", "{}.txt"], "End it in .csv, .json or .h"),
        (["--save", "{}.absent/out.h"], "folder does not exist"),
        (["--dim", "n=1"], "--dim does not apply"),
        (["--target", "plain"], "--target does not apply"),
        (["--align", "0"], "--align must be"),
        (["--capacity", "lots"], "is not a size"),
        (["--time-limit", "nan"], "--time-limit must be"),
    ],
)
def test_bad_usage_is_explained(puzzle, capsys, words, said):
    status, out = run(capsys, puzzle, *(word.format(puzzle) for word in words))
    assert status == 2 and said in out


def test_names_cannot_steer_the_terminal():
    assert "\x1b" not in str(lr.pack([("\x1b[2J", 0, 1, 8)]))
