"""A released name or argument never changes. New ones are added to the file by hand."""

import inspect

import anyshard as ash
from tests.paths import DATA


def plain(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def own_members(kind):
    """Those of the class, and of its bases within anyshard."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("anyshard")]
    return {name: member for base in bases for name, member in vars(base).items()}


def interface():
    for name in sorted(ash.__all__):
        value = getattr(ash, name)
        yield name if name in ("CheckpointError", "ShardedTensor") else name + plain(value)
        for member, each in sorted(own_members(value).items()) if isinstance(value, type) else ():
            if not member.startswith("_"):
                function = getattr(value, member) if not isinstance(each, property) else None
                yield f"{name}.{member}{plain(function) if callable(function) else ''}"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(interface()) == (DATA / "public-interface.txt").read_text().splitlines()
