"""FLARE's way of connecting, with two additions: it dials through a proxy, and refuses parties.

TLS is left as FLARE sets it up. FLARE has no setting for either addition, so this subclass
overrides one of its private methods and calls another.
"""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.x509.oid import NameOID
from nvflare.fuel.f3 import communicator
from nvflare.fuel.f3.drivers import aio_http_driver, net_utils

from fedkin.core.errors import InputError
from fedkin_pipelines.network import certificates, kits, proxy, refusals
from fedkin_pipelines.network.workspace import KIT_VARIABLE, NEWS_MARKER

RECHECK_SECONDS = 2
"""How often the server checks that a connected party has not been removed."""

log = logging.getLogger(__name__)


def install() -> None:
    """Put the driver in the place of FLARE's own, for this process."""
    for scheme in HospitalDriver.supported_transports():
        communicator.driver_mgr.drivers[scheme] = HospitalDriver


class HospitalDriver(aio_http_driver.AioHttpDriver):
    """Carries FLARE's messages over a WebSocket under mutual TLS."""

    def connect(self, connector: Any) -> None:
        """Dial the server, and return when the connection has ended."""
        self.connector = connector
        self.ssl_context = net_utils.get_ssl_context(connector.params, ssl_server=False)
        server = f"{connector.params['host']}:{connector.params['port']}"
        self.aio_context.run_coro(self._dial(server)).result()

    async def _dial(self, server: str) -> None:
        url = f"wss://{server}/{aio_http_driver.WS_PATH}"
        options: dict[str, Any] = {"ssl": self.ssl_context}
        through = proxy.for_server(server)
        if through:
            # The password stays out of the URL, which aiohttp's errors quote.
            options |= {"proxy": f"http://{through.address}", "proxy_headers": through.headers}
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, **options) as websocket,
        ):
            await self._connection_handler(websocket)

    async def _websocket_handler(self, request: web.Request) -> web.StreamResponse:
        """At the server, serve a party that has passed TLS, for as long as it is not refused."""
        tls: Any = request.get_extra_info("ssl_object")
        certificate = x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))
        _require_acceptance(certificate)
        _announce_expiry(certificate)
        guard = asyncio.create_task(_disconnect_when_refused(request, certificate))
        try:
            return await super()._websocket_handler(request)
        finally:
            guard.cancel()


def _servers_folder() -> Path:
    return Path(os.environ[KIT_VARIABLE])


def _name(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def _tell(news: str) -> None:
    """Have `fedkin sites serve` show a line."""
    log.warning("%s%s", NEWS_MARKER, news)


def _require_acceptance(certificate: x509.Certificate) -> None:
    """Raise an HTTP error if the certificate is refused, or the list of those cannot be read."""
    try:
        refused = refusals.read(_servers_folder())
    except InputError as error:
        _tell(f"{error} Nobody can connect until it is replaced.")
        raise web.HTTPServiceUnavailable() from error
    if refusals.refuses(refused, _name(certificate), certificate.serial_number):
        _tell(f"Refused {_name(certificate)}, whose certificate the coordinator has withdrawn.")
        raise web.HTTPForbidden()


def _announce_expiry(certificate: x509.Certificate) -> None:
    kit = kits.read(_servers_folder(), "server")
    notice = certificates.notice(kit, certificate, _name(certificate))
    if notice:
        _tell(notice)


async def _disconnect_when_refused(request: web.Request, certificate: x509.Certificate) -> None:
    """Cut a connection once its certificate is refused or has expired."""
    while certificates.now() <= certificate.not_valid_after_utc:
        await asyncio.sleep(RECHECK_SECONDS)
        try:
            _require_acceptance(certificate)
        except web.HTTPForbidden:
            break
        except web.HTTPServiceUnavailable:
            continue  # A list that is being copied into place must not end a study.
    if request.transport:
        request.transport.abort()
