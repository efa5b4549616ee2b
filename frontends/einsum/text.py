"""The `.einsum` format: a statement a line, matched by patterns. Nothing is run as code."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from liverange.frontends.einsum import functions
from liverange.frontends.einsum.axes import Operand
from liverange.frontends.einsum.builder import EinsumBuilder
from liverange.ir.graph import Graph
from liverange.support.errors import FileError, LimitError, LiverangeError, UsageError, unknown_name
from liverange.support.files import PathLike, read_text
from liverange.support.progress import report_progress

VERSION = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_LINE_CHARS = 4_000

_NAME = r"[^\W\d][\w.]*+"
_TENSOR = re.compile(rf"({_NAME})\s*+(?:\[([^\[\]]*+)\])?\s*+:?\s*+(\w+)?")
_NUMBER = re.compile(r"[+-]?(?:inf|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?)", re.I)
_CALL = re.compile(rf"(\w++)\s*+\(([^()]*+)\)\s*+(?:into\s++({_NAME}))?", re.I)
_COMMA = re.compile(r",(?![^\[\]]*+\])")
_KEYWORDS = ("dim", "axis", "dtype", "input", "weight", "output")
_FUNCTIONS = ("einsum", "kernel", *functions.REDUCTIONS, *functions.ELEMENTWISE)


def load_einsum(path: PathLike) -> Graph:
    lines = _statements(read_text(path, MAX_FILE_BYTES))
    program = _Program(os.path.basename(path))
    place = f"{path}"
    try:
        for index, (number, line) in enumerate(lines):
            place = f"{path}, line {number}"
            if number % 1000 == 0:
                report_progress(f"Reading {place}")
            (program.run if index else _check_version)(line)
        place = f"{path}"
        return program.graph()
    except LiverangeError as error:
        raise type(error)(f"{place}: {error}") from None


def _statements(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if statement := line.partition("#")[0].strip():
            yield number, statement


def _check_version(line: str) -> None:
    found = re.fullmatch(r"einsum\s+([0-9]{1,9})", line, re.I)
    if found is None:
        raise FileError(f"the file must start with its format's version. Add: einsum {VERSION}")
    if int(found[1]) != VERSION:
        raise FileError(
            f"the file is in version {found[1]} of the format, and this release reads version "
            f"{VERSION}. Correct the line, or upgrade liverange."
        )


@dataclass(frozen=True)
class _Mention:
    """A tensor as it is written: `name[axes] dtype`, the last two optional."""

    name: str
    axes: str | None
    dtype: str | None

    @staticmethod
    def read(text: str) -> "_Mention":
        found = _TENSOR.fullmatch(text)
        if found is None or _NUMBER.fullmatch(found[1]):
            raise FileError(f"{text!r:.80} is not a tensor. Write it like x[batch, d].")
        return _Mention(*found.groups())

    @property
    def stated_axes(self) -> str:
        if self.axes is None:
            name = self.name
            raise FileError(f"{name!r} needs its axes. Write {name}[i, j], or {name}[] for none.")
        return self.axes


def _items(text: str) -> list[str]:
    return [item.strip() for item in _COMMA.split(text)] if text.strip() else []


class _Program:
    def __init__(self, name: str) -> None:
        self._builder = EinsumBuilder(name)
        self._tensors: dict[str, Operand] = {}
        self._outputs: list[Operand] = []
        self._dtype = "float32"

    def run(self, line: str) -> None:
        if len(line) > MAX_LINE_CHARS:
            raise LimitError(f"a line may have up to {MAX_LINE_CHARS:,} characters. Split it.")
        word, *rest = line.split(None, 1)
        if word.lower() in _KEYWORDS and rest and rest[0][0] not in "=[,:":
            self._declaration(word.lower(), rest[0])
        elif "=" in line:
            self._assignment(*(side.strip() for side in line.split("=", 1)))
        elif word.lower() in _KEYWORDS:
            raise FileError(f"{word} is followed by nothing. Name what it declares.")
        else:
            raise unknown_name("statement", word[:40], _KEYWORDS)

    def graph(self) -> Graph:
        if not self._outputs:
            raise FileError("the file has no output. Name what it computes: output NAME")
        return self._builder.build(*self._outputs)

    def _declaration(self, keyword: str, text: str) -> None:
        if keyword in ("dim", "axis"):
            self._axes(keyword, text)
        elif keyword == "dtype":
            self._dtype = functions.sized_dtype(text).name
        elif keyword == "output":
            self._outputs += [self._operand(item) for item in _items(text)]
        else:
            declare = self._builder.input if keyword == "input" else self._builder.weight
            for new in map(_Mention.read, _items(text)):
                dtype = new.dtype or self._dtype
                self._tensors[new.name] = declare(new.name, new.stated_axes, dtype)

    def _axes(self, keyword: str, text: str) -> None:
        names, equals, size = (part.strip() for part in text.partition("="))
        if "=" in size or not names.replace(",", "").strip():
            raise FileError(f"a line gives one size. Write it like: {keyword} i, j = 64")
        if keyword == "axis" and not equals:
            raise FileError("an axis needs a size, as in: axis d = 64. Leave one open with dim.")
        for name in names.replace(",", " ").split():
            if keyword == "dim":
                self._builder.dims(**{name: size if equals else None})
            else:
                self._builder.axes(**{name: size})

    def _assignment(self, left: str, right: str) -> None:
        call = _CALL.fullmatch(right)
        if call is None or not left:
            if (misspelt := re.match(r"(\w++)\s++\w", left)) and "(" not in right:
                raise unknown_name("statement", misspelt[1][:40], _KEYWORDS)
            raise FileError(
                "a statement applies one function. Write it like: c[i, k] = einsum(a, b), "
                "or in place: b = exp(a) into a"
            )
        function, into = call[1].lower(), call[3]
        if function not in _FUNCTIONS:
            raise unknown_name("function", call[1], _FUNCTIONS)
        if into and function not in functions.ELEMENTWISE:
            raise UsageError(f"{function} cannot work in place. Only elementwise functions can.")
        results = [_Mention.read(item) for item in _items(left)]
        if function == "kernel":
            made = self._kernel(results, _items(call[2]))
        elif len(results) == 1:
            made = (self._apply(function, results[0], _items(call[2]), into),)
        else:
            raise UsageError(f"{function} has one result. Only a kernel has several.")
        self._tensors.update((operand.tensor.name, operand) for operand in made)

    def _kernel(self, results: list[_Mention], items: list[str]) -> tuple[Operand, ...]:
        axes = {new.name: new.stated_axes for new in results}
        if len(axes) < len(results):
            raise UsageError("two results have the same name. Give one of them another.")
        dtypes = {new.name: new.dtype or self._dtype for new in results}
        return self._builder.kernel(*map(self._operand, items), to=axes, dtypes=dtypes)

    def _apply(self, function: str, new: _Mention, items: list[str], into: str | None) -> Operand:
        builder, name, dtype = self._builder, new.name, new.dtype
        if function in functions.ELEMENTWISE:
            arguments = [_number(i) if _NUMBER.fullmatch(i) else self._operand(i) for i in items]
            place = self._operand(into) if into else None
            return builder.map(
                function, *arguments, to=new.axes, into=place, name=name, dtype=dtype
            )
        if function != "einsum" and len(items) != 1:
            hint = f" For two tensors, use {function}imum." if function in ("max", "min") else ""
            raise UsageError(f"{function} reduces one tensor, not {len(items)}.{hint}")
        operands, axes = [self._operand(item) for item in items], new.stated_axes
        if function == "einsum":
            return builder.einsum(*operands, to=axes, name=name, dtype=dtype)
        return builder.reduce(function, operands[0], to=axes, name=name, dtype=dtype)

    def _operand(self, text: str) -> Operand:
        mention = _Mention.read(text)
        if mention.dtype:
            raise FileError(f"{text!r:.80} is not one tensor. Put commas between tensors.")
        if mention.name not in self._tensors:
            raise unknown_name("tensor", mention.name, self._tensors)
        operand = self._tensors[mention.name]
        return operand if mention.axes is None else operand[mention.axes]


def _number(text: str) -> float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)
