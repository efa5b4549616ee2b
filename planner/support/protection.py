"""No output replaces an input: graphs and results list their input files, and writes check them.

    plan("model.onnx").write_csv("model.onnx.data")    # UsageError

`read_text` lists the file that it reads. A reader calls `note_input` for a file that it opens
itself, or that a model only refers to. Files are compared by identity, so links do not hide them.
"""

import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from liverange.support.errors import UsageError

PathLike = str | os.PathLike[str]
Lister = Callable[[], Iterable[PathLike]]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


@dataclass(eq=False)
class InputFiles:
    paths: set[str] = field(default_factory=set)
    listers: set[Lister] = field(default_factory=set)
    """For files that take time to find. They are called only when something is written."""
    outputs: list[PathLike] = field(default_factory=list)
    """What the command that reads them has yet to write."""

    def update(self, other: "InputFiles") -> None:
        self.paths |= other.paths
        self.listers |= other.listers

    def expect_none_of(self, *outputs: PathLike) -> None:
        while outputs and self.listers:
            self.paths.update(map(os.path.abspath, self.listers.pop()()))
        for output in outputs:
            if any(is_same_file(output, path) for path in self.paths):
                raise UsageError(
                    f"{output} is an input, or a file that one refers to, and would be lost. "
                    "Write to another file.",
                    code="output-is-input",
                )


_calls: ContextVar[tuple[InputFiles, ...]] = ContextVar("calls", default=())
"""The list of each public call that is under way."""


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Never true of a pipe or a device, which stores nothing that could be lost."""
    try:
        return os.path.samefile(first, second) and stat.S_ISREG(os.stat(first).st_mode)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)
    except ValueError:  # A name with a null character is no file's.
        return False


def note_input(path: PathLike) -> None:
    note_inputs(InputFiles({os.path.abspath(path)}))


def note_inputs(files: InputFiles | Lister) -> None:
    """A command that was going to write over one of them stops here, before its searches."""
    files = files if isinstance(files, InputFiles) else InputFiles(listers={files})
    for call in _calls.get():
        files.expect_none_of(*call.outputs)
        call.update(files)


def expect_no_input(output: PathLike) -> None:
    for call in _calls.get():
        call.expect_none_of(output)


def note_written(path: PathLike) -> None:
    """A command's later outputs must not replace this one, such as a saved model's weights."""
    for call in _calls.get():
        if call.outputs:
            call.outputs = [output for output in call.outputs if not is_same_file(output, path)]
            call.paths.add(os.path.abspath(path))


@contextmanager
def protecting(*sources: object, outputs: Sequence[PathLike] = ()) -> Iterator[InputFiles]:
    """Within it, no write replaces a file that is read there, or an input of these sources."""
    for index, output in enumerate(outputs):
        if any(is_same_file(output, other) for other in outputs[:index]):
            raise UsageError(f"two outputs would be written to {output}. Give each its own file.")
    files = InputFiles(outputs=list(outputs))
    token = _calls.set((*_calls.get(), files))
    try:
        for source in sources:
            if isinstance(earlier := getattr(source, "input_files", None), InputFiles):
                note_inputs(earlier)
            elif isinstance(source, str | os.PathLike) and os.path.isfile(source):
                note_input(source)
        yield files
    finally:
        _calls.reset(token)


def keeping_inputs(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a public function: what it reads goes into the `input_files` of what it returns.

    The plans in the result's `plan` and `plans` get them too, since users can write from those.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **given: Arguments.kwargs) -> Returned:
        sources = (value for name, value in given.items() if name != "save")
        with protecting(*args, *sources) as files:
            made = function(*args, **given)
        rows = plans.values() if isinstance(plans := getattr(made, "plans", None), dict) else ()
        for part in (made, getattr(made, "plan", None), *rows):
            if isinstance(own := getattr(part, "input_files", None), InputFiles):
                own.update(files)
        return made

    return call
