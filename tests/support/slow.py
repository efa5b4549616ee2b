"""Splits a test's cases between `make test` and `make test-slow`."""

import pytest


def mostly_slow(cases, every=4):
    """The cases for `parametrize`, with all but each `every`-th marked slow."""
    return [
        pytest.param(case, marks=pytest.mark.slow) if index % every else case
        for index, case in enumerate(cases)
    ]
