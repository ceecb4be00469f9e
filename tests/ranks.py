"""Tests whose body runs on every rank."""

import functools
import inspect

import pytest


def on(*counts):
    """Runs the test on pools of these sizes. It may take parameters and fixtures that can be pickled."""

    def decorate(body):
        @functools.wraps(body)
        def test(on_ranks, count, **kwargs):
            on_ranks(count, functools.partial(body, **kwargs))

        extra = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("on_ranks", "count")
        ]
        test.__signature__ = inspect.Signature([*extra, *inspect.signature(body).parameters.values()])
        return pytest.mark.parametrize("count", counts)(test)

    return decorate
