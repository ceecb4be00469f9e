"""Settings from the environment."""

import os
import sys

_DEFAULT_TIMEOUT = 1800.0
# torch counts whole milliseconds, and may take none for no limit. Past some centuries, its deadlines overflow.
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 1e-3, 1e9


def allows_shared_memory() -> bool:
    return _is_on("ANYSHARD_SHARED_MEMORY")


def allows_sockets() -> bool:
    return _is_on("ANYSHARD_SOCKETS")


def draws_exactly() -> bool:
    return _is_on("ANYSHARD_EXACT_RANDOM")


def _is_on(name: str) -> bool:
    value = os.environ.get(name) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1"


def timeout_seconds() -> float:
    """Returns how long a rank waits for the others."""
    text = os.environ.get("ANYSHARD_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"ANYSHARD_TIMEOUT must be a positive number of seconds, not {text!r}")
    return min(max(float(text), _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)


def loopback_environment() -> dict[str, str]:
    """Returns the environment variables that keep the back ends on the loopback interface."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
