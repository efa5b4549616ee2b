"""Which reads of a value from the GPU can decide a size or a branch."""

import sys
from itertools import islice
from textwrap import dedent

import pytest

from liverange.frontends.dry_run.data_flow import use_at


class Probe:
    """Stands for a tensor. Reading it asks what becomes of the value at the caller's position."""

    def __init__(self, value, answers):
        self.value, self.answers = value, answers

    def _read(self, value):
        frame = sys._getframe(2)
        self.answers.append(self._decides(frame, not isinstance(value, float), False))
        return value

    def _decides(self, frame, is_discrete, is_returned):
        position = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        use = use_at(frame.f_code.co_filename, position, is_discrete, is_returned)
        return use.decides or any(self._decides(frame.f_back, kind, True) for kind in use.returns)

    def item(self):
        return self._read(self.value)

    def __float__(self):
        return self._read(self.value)

    def __index__(self):
        return self._read(self.value)

    def __bool__(self):
        return self._read(bool(self.value))


def decides(source, tmp_path):
    path, answers = tmp_path / "script.py", []
    path.write_text(source := dedent(source))
    names = {"count": Probe(2, answers), "loss": Probe(1.0, answers), "x": [1, 2, 3]}
    names |= dict.fromkeys(("make", "save", "isnan", "print"), lambda *_, **__: 0)
    exec(compile(source, str(path), "exec"), names)
    assert len(answers) == 1
    return answers[0]


@pytest.mark.parametrize(
    "source",
    [
        "x[: count.item()]",
        "x[count]",
        "x[:count]",
        "make(count.item())",
        "n = count.item()\nsize = (n + 1, 4)\nmake(shape=size)",
        "for _ in range(count): pass",
        "if count: make()",
        "while not count: pass",
        "y = make() if count else None",
        "if loss.item() > 0.5: make()",
        "n = 8\nif float(loss) < 2: n = 4096\nmake(n)",
        "make(int(loss.item() * 100))",
        "def score():\n return loss.item()\nif score() > 0: make()",
        "def grow(value):\n if value > 0: make()\ngrow(loss.item())",
        "def compute(n):\n make(n)\ncompute(count.item())",
        "seen = []\nseen.append(loss.item())\nif sum(seen) > 0: make()",
        "for _ in x[:1]:\n if loss.item() < 0.1: break",
        "y = [make() for _ in x[:1] if count]",
        "n = (count\n .item())\nmake(n)",
    ],
)
def test_a_value_that_sizes_or_branches_decides(source, tmp_path):
    assert decides(source, tmp_path)


@pytest.mark.parametrize(
    "source",
    [
        "print(f'{loss.item():.3f}')",
        "print('right: %d' % count.item())",
        "right = 0\nright += count.item()\nprint(right / 10)",
        "def accuracy():\n return count.item() / 10\nmake(accuracy())",
        "def right():\n return count.item(), 10\na, b = right()\nprint(a, b)",
        "best = 9\nnow = loss.item()\nif now < best:\n best = now\n save('best.pt')",
        "if isnan(loss.item()): make()",
        "assert count",
        "if not count: raise ValueError",
        "make(loss.item())",
        "seen = [loss.item()]\nprint(sum(seen) / len(seen) if seen else None)",
        "seen = []\nseen.append(count.item())\nprint(sum(seen))",
    ],
)
def test_a_value_that_is_only_reported_does_not(source, tmp_path):
    assert not decides(source, tmp_path)
