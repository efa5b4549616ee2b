"""Options as the fields of a dataclass.

    @dataclass(frozen=True, kw_only=True)
    class Setup(Options):
        tp: int = option(1, Count(), "Tensor-parallel ranks.")

That one line gives the keyword `tp` with its type and default, the flag `--tp` with its help, the
key of a phase file, and the check on all three.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, ParamSpec, Self, TypeVar, cast

from liverange.support.errors import UsageError, unknown_name
from liverange.support.option_kinds import Kind
from liverange.support.protection import keeping_inputs

Value = TypeVar("Value")
Answer = TypeVar("Answer")
Keywords = ParamSpec("Keywords")
Some = TypeVar("Some", bound="Options")


class Option(NamedTuple):
    default: Any
    kind: Kind
    help: str
    topic: str = ""
    """The heading that it stands under in `--help`."""


class Call(NamedTuple):
    """How a result was asked for, so that a report can spell the same question as a command."""

    options: "type[Options]"
    given: Mapping[str, Any]


def option(default: Value, kind: Kind, help: str) -> Value:
    declared = Option(default, kind, help)
    return dataclasses.field(default=default, metadata={"option": declared})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name) if value else f"no {flag(name)}"
    return f"{flag(name)} {(','.join(value) or 'none') if isinstance(value, tuple) else value}"


@dataclass(frozen=True, kw_only=True)
class Options:
    topic: ClassVar[str] = ""
    """The heading of the options that this class itself declares."""
    given: Mapping[str, Any] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    """The keywords that a public function was called with, without defaults or files' options."""

    @classmethod
    @functools.cache
    def declared(cls) -> Mapping[str, Option]:
        topics = {
            name: getattr(base, "topic", "")
            for base in reversed(cls.__mro__)
            for name in inspect.get_annotations(base)
        }
        fields = (field for field in dataclasses.fields(cls) if "option" in field.metadata)
        return {f.name: f.metadata["option"]._replace(topic=topics[f.name]) for f in fields}

    @classmethod
    def read(cls, *args: Any, **given: Any) -> Self:
        """From what a user gave, in any spelling. None stands for the default."""
        return cls(*args, **cls.with_defaults(cls.spelt(given)))

    @classmethod
    def expanded(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Where one option stands for others, those. It is what a result records of a call."""
        return given

    @classmethod
    def spelt(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Each in its one spelling, with what that implies of others."""
        declared, values = cls.declared(), {}
        for name, value in given.items():
            if name in declared and value is not None:
                values[name] = _read(name, declared[name].kind, value)
                values = {**declared[name].kind.implied(value), **values}
            elif name not in cls.__dataclass_fields__:
                raise unknown_name("option", name, declared, name)
            elif name not in declared:
                values[name] = value
        return values

    @classmethod
    def with_defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """For defaults that depend on what is given, and for checks that need to know what is."""
        return given

    def part(self, kind: type[Some]) -> Some:
        """The options that one of its base classes declares."""
        return kind(**{name: getattr(self, name) for name in kind.declared()})

    def values(self) -> dict[str, Any]:
        """As JSON has them."""
        found = {name: getattr(self, name) for name in self.declared()}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in found.items()}


def _read(name: str, kind: Kind, value: Any) -> Any:
    try:
        return kind.read(flag(name), value)
    except UsageError as error:
        error.option = name
        raise


def taking(
    options: Callable[Keywords, Some],
) -> Callable[[Callable[[Some], Answer]], Callable[Keywords, Answer]]:
    """Give a function of one record the record's own signature, for people and type checkers."""

    def decorate(run: Callable[[Some], Answer]) -> Callable[Keywords, Answer]:
        @keeping_inputs
        @functools.wraps(run)
        def call(*args: Keywords.args, **given: Keywords.kwargs) -> Answer:
            own = cast(type[Some], options).expanded(given)
            record = cast(type[Some], options).read(*args, **own)
            object.__setattr__(record, "given", record.spelt(own))
            answer = run(record)
            if hasattr(answer, "call"):
                vars(answer)["call"] = Call(type(record), signature.bind(*args, **own).arguments)
            return answer

        returned = run.__annotations__["return"]
        signature = inspect.signature(options).replace(return_annotation=returned)
        types = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        call.__dict__["__signature__"], call.__annotations__ = (
            signature,
            types | {"return": returned},
        )
        return call

    return decorate
