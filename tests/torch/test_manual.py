"""The manual's commands and programs that need torch."""

import pytest
import test_docs

checkout = test_docs.checkout
PROGRAMS = [pytest.param(t, id=page.stem) for page, t in test_docs.blocks("python", torch=True)]


@pytest.mark.parametrize(("line", "shown", "saves"), list(test_docs.commands(torch=True)))
def test_a_command(checkout, capsys, line, shown, saves):
    test_docs.test_a_command_runs_and_prints_what_is_shown(checkout, capsys, line, shown, saves)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program(checkout, capsys, program):
    test_docs.test_a_program_runs_and_prints_if_it_says_so(checkout, capsys, program)
