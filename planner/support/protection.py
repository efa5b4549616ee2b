"""The one check that no output takes the place of an input.

    @keeping_inputs
    def plan(model): ...    # Whatever is read in here is noted, and the result carries the notes.

    plan("model.onnx").write_csv("model.onnx.data")    # UsageError

`read_text` notes a file by itself, and a reader calls `note_input` for one that a model only refers
to. A command also notes every file that Python opens, so there a new reader needs to do nothing.
Every write asks `expect_no_input` first. Files are compared as files, and not by their names.
"""

import functools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Self, TypeVar

from liverange.support.errors import UsageError

PathLike = str | os.PathLike[str]
Identity = tuple[int, int] | str

_CHECKPOINT = re.compile(
    r".*(\.(safetensors|bin|pt|pth|pt2|ckpt|gguf|h5|msgpack|npz|onnx|model|tiktoken|jinja|py)"
    r"|[._]data|(config|index|params|tokens_map|_tokens|template)\.json)"
    r"|(tokenizer|vocab|merges)\.(json|txt)",
    re.IGNORECASE | re.DOTALL,
)
"""The files that a loader may want from beside a model's config.json."""

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")


@dataclass(eq=False)
class Inputs:
    paths: set[str] = field(default_factory=set)
    listers: list[Callable[[], Iterable[PathLike]]] = field(default_factory=list)
    """For files that take time to find. They are asked only when something is written."""
    outputs: Sequence[PathLike] = ()
    """What a command is going to write."""
    written: set[Identity] = field(default_factory=set)

    def identities(self) -> set[Identity | None]:
        while self.listers:
            self.paths.update(map(os.path.abspath, self.listers.pop()()))
        return set(map(identity, list(self.paths)))


_open: ContextVar[tuple[Inputs, ...]] = ContextVar("inputs", default=())
"""One for each call under way, the outermost first."""


class FromFiles:
    """An object that keeps the inputs of the call that made it."""

    _inputs: Inputs | None

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_inputs"] = next(reversed(_open.get()), None)
        return made


def identity(path: PathLike) -> Identity | None:
    """The same for all names of one file. None for a pipe or a device, which keeps nothing."""
    try:
        found = os.stat(path)
    except OSError:
        return os.path.normcase(os.path.realpath(path))
    except ValueError:  # A name with a null character is no file's.
        return None
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def is_same_file(first: PathLike, second: PathLike) -> bool:
    return (found := identity(first)) is not None and found == identity(second)


def note_input(path: PathLike) -> None:
    """A command that was going to write there stops at once, before its searches."""
    _note(path)
    for output in _declared():
        if is_same_file(path, output):
            raise _lost(output)
    if os.path.basename(path) == "config.json":
        note_inputs(functools.partial(_checkpoint, os.path.dirname(os.path.abspath(path))))


def note_inputs(lister: Callable[[], Iterable[PathLike]]) -> None:
    """The lister is pickled with the result."""
    for inputs in _open.get():
        inputs.listers.append(lister)
    expect_no_input(*_declared())


def expect_no_input(*outputs: PathLike) -> None:
    for inputs in _open.get() if outputs else ():
        known = inputs.identities() - {None}
        for output in outputs:
            if identity(output) in known:
                raise _lost(output)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Before a command writes its first file, all of them are checked."""
    expect_no_input(path, *_declared())
    commands = [inputs for inputs in _open.get() if inputs.outputs]
    if any(identity(path) in inputs.written for inputs in commands):
        raise _twice(path)
    yield
    for inputs in commands:
        inputs.written.update(filter(None, [identity(path)]))


@contextmanager
def protecting(*sources: object, outputs: Sequence[PathLike] = ()) -> Iterator[None]:
    """Within it, no write replaces what is read there, or what these sources were made from."""
    for index, output in enumerate(outputs):
        if any(is_same_file(output, other) for other in outputs[:index]):
            raise _twice(output)
    if any(map(os.path.isfile, outputs)):
        _watch_python()
    token = _open.set((*_open.get(), Inputs(outputs=outputs)))
    try:
        for source in sources:
            if isinstance(source, FromFiles) and source._inputs:
                _take_over(source._inputs)
            elif isinstance(source, str | os.PathLike):  # It may be FILE.py:FUNCTION.
                for path in filter(os.path.isfile, (source, str(source).rpartition(":")[0])):
                    note_input(path)
        yield
    finally:
        _open.reset(token)


def keeping_inputs(function: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """For a public function whose arguments, but for `save`, may be inputs."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **given: Arguments.kwargs) -> Made:
        with protecting(*args, *(value for name, value in given.items() if name != "save")):
            return function(*args, **given)

    return call


def _checkpoint(folder: str) -> Iterator[str]:
    """With the folders directly in it, such as `onnx` and `original`."""
    for place, inner, names in os.walk(folder):
        if place != folder:
            inner.clear()
        yield from (os.path.join(place, name) for name in names if _CHECKPOINT.fullmatch(name))


def _declared() -> list[PathLike]:
    return [output for inputs in _open.get() for output in inputs.outputs]


def _note(path: PathLike) -> None:
    for inputs in _open.get():
        inputs.paths.add(os.path.abspath(path))


def _take_over(earlier: Inputs) -> None:
    for inputs in (inputs for inputs in _open.get() if inputs is not earlier):
        inputs.paths |= earlier.paths
        inputs.listers += earlier.listers


@functools.cache
def _watch_python() -> None:
    """An audit hook cannot be removed, so only a command adds one, and only with a file at risk."""

    def hook(event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = details
            if not isinstance(path, int) and not flags & os.O_WRONLY:
                _note(os.fsdecode(path))
        elif event == "exec":  # A module whose bytecode is cached is never opened.
            _note(getattr(details[0], "co_filename", ""))

    sys.addaudithook(hook)


def _lost(output: PathLike) -> UsageError:
    return UsageError(
        f"{output} is an input, or a file that one refers to, and would be lost. "
        "Write to another file."
    )


def _twice(output: PathLike) -> UsageError:
    return UsageError(f"two outputs would be written to {output}. Give each its own file.")
