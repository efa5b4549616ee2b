import json
import random
import re
from pathlib import Path

import pytest

import liverange as lr
from liverange.cli.main import main

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "low_rank.einsum"
PROGRAM = """einsum 1
dim n = 16
axis i, j = n
axis d = 4  # A comment.
input x[i, d] bf16, bias[j]
mask[i, j] bool, seed[] int64 = kernel()
s[i, j] float32 = einsum(x, x[j, d])
t = where(mask, s, -inf) into s
top[i] = max(t)
y = add(t, bias)
output y, top
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "g.einsum").write_bytes(text.encode(encoding))
        return lr.load(tmp_path / "g.einsum")

    return load


def test_a_file_gives_its_tensors(load):
    plan = lr.plan(load(PROGRAM), {"n": 10}, target="pytorch")
    sizes = {"x": 80, "bias": 40, "mask": 100, "seed": 8, "s": 400, "t": 400, "top": 40, "y": 400}
    assert {tensor.name: tensor.bytes for tensor in plan.tensors} == sizes
    assert plan.peak_bytes == 80 + 40 + 400 + 40 + 400


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: "# A title\n\n" + text.replace("\n", "  \n\n\t"), "utf-16"),
        (lambda text: text.replace(", ", ",").replace(" = ", "=").rstrip(), "utf-8"),
        (lambda text: text.replace(" ", "\xa0"), "utf-8"),
        (lambda text: text.replace("[i, j]", " [ i j ]").replace(" bf16", ": BF16"), "utf-8"),
        (lambda text: re.sub("einsum|dim|into|output|max", lambda m: m[0].upper(), text), "utf-8"),
    ],
)
def test_other_spellings_read_the_same(load, change, encoding):
    assert str(load(change(PROGRAM), encoding)) == str(load(PROGRAM))


def test_a_keyword_can_name_a_tensor(load):
    text = "einsum 1\ndim n = 2\ninput input[n]\noutput = exp(input)\noutput output"
    assert [tensor.name for tensor in load(text).outputs] == ["output"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("z = exq(y)", "unknown function 'exq'. Did you mean 'exp'"),
        ("z = exp(tpo)", "unknown tensor 'tpo'. Did you mean 'top'"),
        ("z[q] = sum(y)", "unknown axis 'q'"),
        ("z = sum(y)", "'z' needs its axes"),
        ("z[i] = max(y, y)", "use maximum"),
        ("z[i] = sum(y) into y", "cannot work in place"),
        ("z = exp(s)", "'s' is read after 't' took its place"),
        ("y = exp(y)", "'y' is defined twice"),
        ("z = exp(neg(y))", "applies one function"),
        ("z = y * 2", "applies one function"),
        ("z = add(y top)", "Put commas between"),
        ("a, b = exp(y)", "has one result"),
        ("a[i], a[j] = kernel(y)", "same name"),
        ("input z[i] flaot32", "Did you mean 'float32'"),
        ("input z[3]", "3 is not an axis"),
        ("inptu z[i]", "unknown statement 'inptu'. Did you mean 'input'"),
        ("dims k = 3", "unknown statement 'dims'. Did you mean 'dim'"),
        ("dim a = 1, b = 2", "one size"),
        ("dim a = 1.024", "whole number"),
        ("dim a = 1,024", "whole number"),
        ("axis a = n / 2", "whole number"),
        ("axis a", "needs a size"),
        ("axis d = 5", "declared twice"),
        ("axis a = 2**64 + 1", "past the limit"),
        ("axis a = (n + 1)**60", "past the limit"),
        ("output", "followed by nothing"),
        ("z = exp(" + " " * 4000 + "y)", "up to 4,000 characters"),
    ],
)
def test_an_error_names_its_line(load, line, message):
    with pytest.raises(lr.LiverangeError, match=rf"g\.einsum, line 13: .*{re.escape(message)}"):
        load(f"{PROGRAM}\n{line}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no output"),
        (PROGRAM.replace("output", "# output"), "has no output"),
        (PROGRAM.removeprefix("einsum 1"), "line 2: the file must start with"),
        (PROGRAM.replace("einsum 1", "einsum 2"), "line 1: the file is in version 2"),
    ],
)
def test_a_file_needs_its_version_and_an_output(load, text, message):
    with pytest.raises(lr.FileError, match=message):
        load(text)


def test_a_size_is_not_run_as_code(load, tmp_path):
    with pytest.raises(lr.UsageError, match="line 2"):
        load(f"einsum 1\naxis a = open({str(tmp_path / 'made')!r}, 'w')")
    assert not (tmp_path / "made").exists()


def test_a_damaged_file_loads_or_is_refused_by_name(load):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        at = rng.randrange(len(PROGRAM))
        text = PROGRAM[:at] + rng.choice(["", *"[](),= 0-.²x\n"]) + PROGRAM[at + rng.randrange(3) :]
        try:
            graph = load(text)
        except lr.LiverangeError as error:
            assert "g.einsum" in str(error)
            refused += 1
        else:
            graph.verify()
    assert 200 < refused < 400


@pytest.mark.parametrize("command", ["analyze", "compare", "pack"])
def test_commands_read_the_example(command, capsys):
    assert main([command, str(EXAMPLE), "--dim", "tokens=64", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    key = "arena_bytes" if command == "pack" else "activation_peak_bytes"
    assert found[key] == 2 * (64 * 4096 * 2)


def test_the_manual_s_file_and_python_build_the_same_graph(load):
    page = (ROOT / "docs" / "einsum.md").read_text("utf-8")
    text, code = (re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("text", "python"))
    scope = {}
    exec(code, scope)
    assert str(load(text)).splitlines()[1:] == str(scope["graph"]).splitlines()[1:]
