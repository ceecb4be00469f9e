"""Divides a test's cases between `make test` and `make slow-test`."""

import pytest


def slow_cases(*cases):
    """For `parametrize`. A tuple is a case of several arguments."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


def slow_except(cases, *quick):
    """For `parametrize`: all the cases, of which only `quick` run by default."""
    assert all(case in cases for case in quick)
    return [*quick, *slow_cases(*(case for case in cases if case not in quick))]
