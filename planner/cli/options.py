"""Flags from the options' declarations. Each gives the keyword of the same name in Python."""

import re
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import click

from liverange.commands.options.shared import (
    BudgetOptions,
    ModelOptions,
    RuntimeOptions,
)
from liverange.support.option_kinds import Choice, Kind, Names, Pairs, Switch
from liverange.support.options import Option, flag

Command = Callable[..., Any]
_RANKS = {ModelOptions.topic: -1, BudgetOptions.topic: 0, RuntimeOptions.topic: 2, "Output": 3}
"""Where topics stand in the help. Any other has the rank 1."""


def flags(declared: Mapping[str, Option], hidden: bool = False) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name, option in reversed(list(declared.items())):
            command = _flag(name, option, hidden)(command)
        return command

    return decorate


class _Flag(click.Option):
    def __init__(self, *args: Any, topic: str, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.topic = topic


class GroupedCommand(click.Command):
    """Its help lists the options by topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                topics.setdefault(getattr(parameter, "topic", "Output"), []).append(row)
        for topic in sorted(topics, key=lambda topic: _RANKS.get(topic, 1)):
            with formatter.section(topic or "Options"):
                formatter.write_dl(topics[topic])


class ServingCommand(GroupedCommand):
    """It also takes the flags of `vllm serve`, and hands them on as --vllm-args."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from liverange.frameworks.vllm.flags import is_flag

        ours, theirs = list[str](), list[str]()
        own, words = {name for each in self.get_params(ctx) for name in each.opts}, ours
        for before, word in pairwise(["", *args]):
            if re.match("--?[a-zA-Z]", word) and before != "--vllm-args":
                name = word.partition("=")[0]
                words = theirs if name not in own and is_flag(word) else ours
            words.append(word)
        return super().parse_args(
            ctx, [*ours, "--vllm-args", shlex.join(theirs)] if theirs else args
        )


def either(training: Mapping[str, Option], serving: Mapping[str, Option]) -> dict[str, Option]:
    """For a command with --serve. An option that the two declare differently is checked later."""
    merged = {**training, **serving}
    for name in (name for name in training if training[name][:3] != merged[name][:3]):
        words = f"{described(training[name])} With --serve: {described(serving[name])}"
        merged[name] = Option(
            None, Kind(metavar=serving[name].kind.metavar), words, serving[name].topic
        )
    return merged


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were set, so that each default stands once: in its declaration."""
    return {name: value for name, value in options.items() if value is not None and value != {}}


def described(option: Option) -> str:
    kind, default, words = option.kind, option.default, option.help
    if isinstance(kind, Choice):
        names = [f"{name} (default)" if name == default else name for name in kind.choices]
        return f"{words} One of: {', '.join(names)}."
    if isinstance(kind, Names):
        usual = ",".join(default) or "none"
        return (
            f"{words} Of {','.join(kind.choices)}; or {', '.join(kind.groups)}. Default: {usual}."
        )
    if isinstance(kind, Pairs) or kind.repeats:
        return f"{words} Repeatable."
    return f"{words} Default: {default:g}." if default and type(default) in (int, float) else words


def _listed(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> object:
    return texts or None


def _flag(name: str, option: Option, hidden: bool) -> Callable[[Command], Command]:
    kind, words = option.kind, described(option)
    declare = partial(click.option, cls=_Flag, topic=option.topic, help=words, hidden=hidden)
    if isinstance(kind, Switch):
        return declare(flag(name), is_flag=True, default=None)
    if kind.repeats:
        return declare(flag(name), multiple=True, metavar=kind.metavar, callback=_listed)
    if isinstance(kind, Pairs):
        read = partial(_pairs, kind)
        return declare(kind.flag, name, multiple=True, metavar=kind.metavar, callback=read)

    def check(_: click.Context, __: click.Parameter, text: str | None) -> object:
        return text if text is None or kind.implied(text) else kind.read(flag(name), text)

    return declare(flag(name), metavar=kind.metavar, callback=check)


def _pairs(kind: Pairs, _: click.Context, __: click.Parameter, words: tuple[str, ...]) -> object:
    pairs: dict[str, object] = {}
    for word in words:
        name, _sign, text = word.rpartition("=")
        value = kind.parse(text.strip()) if name else None
        if value is None:
            raise click.BadParameter(f"{word!r} is not written like {kind.example}")
        if pairs.setdefault(name.strip(), value) != value:
            raise click.BadParameter(f"{name!r} is given twice, with different values")
        if doubt := kind.doubt(text.strip()):
            click.echo(f"Note: {doubt}", err=True)
    return pairs
