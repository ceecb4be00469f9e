"""Who may use the server."""

import ipaddress
import secrets
from dataclasses import dataclass

from fastapi import Request

from anyshard.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class Access:
    api_key: str | None
    is_on_loopback: bool

    async def refuse_other_sites(self, request: Request) -> None:
        """A browser lets any page send requests to loopback, but says where they come from."""
        origin, host = request.headers.get("origin"), request.headers.get("host", "")
        is_own = origin in (None, f"http://{host}", f"https://{host}")
        # A proxy may have changed the host.
        if not is_own and request.headers.get("sec-fetch-site") != "same-origin":
            raise ApiError(403, "a page from another site may not use this server")
        # A site can also point its own name at loopback. It would not know a key.
        if self.is_on_loopback and self.api_key is None and not is_loopback(_without_port(host)):
            raise ApiError(403, "with no API key, this server answers only as localhost or at a loopback address")

    async def require_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.strip().encode(), self.api_key.encode()):
            raise ApiError(401, "this server needs its API key, as a bearer token", code="invalid_api_key")


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
