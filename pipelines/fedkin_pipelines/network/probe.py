"""Finds out why a party cannot reach the server, and what is going to stop it soon.

FLARE retries in silence. So the probe dials as FLARE does, with the party's own keys and proxy, and
asks for nothing but the server's certificate and its clock.
"""

import http.client
import re
import ssl
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from cryptography import x509

from fedkin.core.errors import InputError
from fedkin_pipelines.network import certificates, proxy
from fedkin_pipelines.network.certificates import MOMENT
from fedkin_pipelines.network.kits import Kit
from fedkin_pipelines.network.proxy import Proxy

PATH = "/f3"
"""The path at which FLARE's server accepts connections."""
TIMEOUT_SECONDS = 15
CLOCK_TOLERANCE = timedelta(minutes=5)
IGNORE_DATES = 0x200000
"""OpenSSL's X509_V_FLAG_NO_CHECK_TIME. With it, the probe can read the clock of a server whose
certificate seems out of date. It still checks who signed that, and FLARE itself checks the dates.
"""
TUNNEL_REFUSAL = re.compile(r"Tunnel connection failed: (\d+)")
"""How `http.client` reports a proxy's answer to CONNECT."""


@dataclass(frozen=True)
class Diagnosis:
    """What the probe has found.

    Attributes:
        obstacle: Why the party cannot connect now, or None if it can.
        notices: What does not stop it yet, such as a certificate that expires soon.
    """

    obstacle: str | None
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Greeting:
    """The server's reply to the probe."""

    status: int
    clock: datetime
    certificate: x509.Certificate


def examine(kit: Kit) -> Diagnosis:
    """Check a party's own certificate and, unless it is the server, its way to the server.

    Raises:
        InputError: If its keys are damaged, or `HTTPS_PROXY` cannot be used.
    """
    own = certificates.read(kit.certificate_file)
    own_fault = certificates.fault(kit, own, kit.title)
    notices = _present(certificates.notice(kit, own, kit.title))
    if kit.role == "server":
        return Diagnosis(own_fault, notices)
    through = proxy.for_server(kit.server)
    try:
        greeting = _greet(kit, through)
    except (OSError, http.client.HTTPException) as error:
        return Diagnosis(own_fault or _cause(error, kit, through), notices)
    if greeting.status == HTTPStatus.FORBIDDEN:
        return Diagnosis(
            f"The server refuses the certificate of {kit.title}: the coordinator has removed it"
            " from the consortium, or has replaced its keys."
        )
    if greeting.status == HTTPStatus.SERVICE_UNAVAILABLE:
        return Diagnosis("The server admits nobody, because a file in its folder is damaged.")
    wrong_clock = _wrong_clock(greeting.clock)
    fault = own_fault or certificates.fault(kit, greeting.certificate, "the server")
    if fault:
        return Diagnosis(wrong_clock or fault)
    servers_notice = certificates.notice(kit, greeting.certificate, "the server")
    return Diagnosis(None, notices + _present(servers_notice, wrong_clock))


def _present(*texts: str | None) -> list[str]:
    return [text for text in texts if text]


def _tls_context(kit: Kit) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kit.root_file)
        context.load_cert_chain(kit.certificate_file, kit.key_file)
    except OSError as error:
        raise InputError(
            f"The keys in {kit.key_file.parent} are damaged, or do not belong together."
        ) from error
    context.verify_flags |= IGNORE_DATES
    return context


def _greet(kit: Kit, through: Proxy | None) -> _Greeting:
    address = through.address if through else kit.server
    context = _tls_context(kit)
    connection = http.client.HTTPSConnection(address, timeout=TIMEOUT_SECONDS, context=context)
    if through:
        connection.set_tunnel(kit.server, headers=through.headers)
    with closing(connection):
        connection.request("GET", PATH)
        tls: Any = connection.sock
        certificate = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
        reply = connection.getresponse()
        date = reply.getheader("Date")
        clock = parsedate_to_datetime(date) if date else certificates.now()
        return _Greeting(reply.status, clock, certificate)


def _wrong_clock(servers_clock: datetime) -> str | None:
    own_clock = certificates.now()
    if abs(own_clock - servers_clock) <= CLOCK_TOLERANCE:
        return None
    return (
        f"A clock is wrong: this machine's says {own_clock:{MOMENT}},"
        f" and the server's says {servers_clock:{MOMENT}}."
    )


def _cause(error: Exception, kit: Kit, through: Proxy | None) -> str:
    """Put a failure to greet the server into words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"The certificate that {kit.server} shows is not this consortium's server's. Either it"
            " is from another `fedkin sites init`, or a proxy or firewall inspects TLS and must"
            " exempt this address."
        )
    refusal = TUNNEL_REFUSAL.match(str(error))
    if refusal and through:
        return _proxys_refusal(int(refusal[1]), kit, through)
    if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        return (
            f"The connection to {kit.server} was closed as soon as it was made. A firewall may do"
            " that, and so does a server whose clock is wrong."
        )
    reason = getattr(error, "strerror", None) or type(error).__name__
    if through:
        return f"The proxy {through.address}, which HTTPS_PROXY names, does not answer: {reason}."
    return (
        f"Cannot reach the server at {kit.server}: {reason}. `fedkin sites serve` must be running"
        " there. If this network allows only a proxy, set HTTPS_PROXY."
    )


def _proxys_refusal(status: int, kit: Kit, through: Proxy) -> str:
    the_proxy = f"The proxy {through.address}"
    if status in (HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, HTTPStatus.UNAUTHORIZED):
        if through.headers:
            return f"{the_proxy} does not accept the user and password in HTTPS_PROXY ({status})."
        return (
            f"{the_proxy} wants a user and password ({status})."
            f" Set HTTPS_PROXY to http://USER:PASSWORD@{through.address}."
        )
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return (
            f"{the_proxy} cannot reach the server at {kit.server} ({status})."
            " `fedkin sites serve` must be running there."
            " To dial it directly, put it into NO_PROXY."
        )
    return (
        f"{the_proxy} refuses CONNECT to {kit.server} ({status}). Ask its administrator to allow"
        " that host and port. Many proxies allow only port 443."
    )
