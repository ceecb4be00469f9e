"""Settings from the environment."""

import os

_DEFAULT_TIMEOUT = 1800.0


def allows_shared_memory() -> bool:
    value = os.environ.get("ANYSHARD_SHARED_MEMORY") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"ANYSHARD_SHARED_MEMORY must be 0 or 1, not {value!r}")
    return value == "1"


def timeout_seconds() -> float:
    """Returns how long a rank waits for the others."""
    text = os.environ.get("ANYSHARD_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"ANYSHARD_TIMEOUT must be a positive number of seconds, not {text!r}")
    return float(text)
