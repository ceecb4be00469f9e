"""Says how to install what only some users need."""

import importlib.util


def require_extra(extra: str, what: str, *modules: str) -> None:
    """`what` starts the message, as in "an adapter"."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"{what} needs {', '.join(missing)}: run `pip install '.[{extra}]'` in anyshard's folder")
