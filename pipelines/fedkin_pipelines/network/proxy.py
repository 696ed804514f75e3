"""The proxy that `HTTPS_PROXY` names, through which a site or the analyst dials the server."""

import ipaddress
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from urllib import parse, request

from fedkin.core.errors import InputError

DEFAULT_PORT = 80


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy. It is asked for a tunnel with CONNECT, and TLS runs unopened through that.

    Attributes:
        address: Where it listens, as host:port. It has no password, and so may be shown.
        headers: What is sent with CONNECT, which is the user's name and password if there are any.
    """

    address: str
    headers: dict[str, str] = field(repr=False)


def for_server(server: str) -> Proxy | None:
    """Return the proxy through which to dial host:port, or None to dial it directly.

    Raises:
        InputError: If `HTTPS_PROXY` cannot be used. The message never quotes it.
    """
    settings = request.getproxies_environment()
    if "https" not in settings or _is_exempt(server, settings.get("no", "")):
        return None
    return _parse(settings["https"])


def _is_exempt(server: str, no_proxy: str) -> bool:
    """Return whether `NO_PROXY` covers the server, by its name, its domain or its network."""
    host = server.rpartition(":")[0]
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return request.proxy_bypass_environment(server, {"no": no_proxy})  # type: ignore[attr-defined]


def _parse(text: str) -> Proxy:
    unusable = InputError(
        "HTTPS_PROXY must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with special"
        " characters in the password percent-encoded. SOCKS and https:// proxies do not work."
        " To dial the server directly, put it into NO_PROXY."
    )
    try:
        url = parse.urlsplit(text if "://" in text else f"http://{text}")
        port = url.port or DEFAULT_PORT
    except ValueError:
        raise unusable from None  # The error's own text may quote the password.
    has_more = url.path.strip("/") or url.query or url.fragment
    if url.scheme != "http" or not url.hostname or has_more:
        raise unusable
    headers = {}
    if url.username:
        credentials = parse.unquote_to_bytes(f"{url.username}:{url.password or ''}")
        headers["Proxy-Authorization"] = f"Basic {b64encode(credentials).decode()}"
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    return Proxy(f"{host}:{port}", headers)
