"""Stands in for the coordinator on another host.

Its workers dial loopback, as local workers do, and it carries each connection on under TLS. Their
tensors it sums first, so that the host uploads one model however many workers it has.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import ssl
from collections.abc import Mapping, Sequence

from paceline._protocol.configs import Address, Endpoint
from paceline._protocol.errors import RunFailed
from paceline._protocol.messages import Route
from paceline._protocol.requests import JoinHub, RelayedControl, Request
from paceline._transport import tls
from paceline._transport.hub import Hub
from paceline._transport.streams import (
    BROKEN,
    CHUNK_BYTES,
    HANDSHAKE_S,
    Background,
    Porter,
    Stream,
    splice,
    stream_on,
    tune,
)

_CONNECT_S = 5.0


class Relay:
    def __init__(self, candidates: Sequence[Address | str], secret: bytes) -> None:
        """Takes the first address at which the coordinator answers, or raises `RunFailed`.

        An address that is text is the path of a socket that ssh forwards.
        """
        self._secret = secret
        self._context = tls.client_context()
        self._background = Background("paceline-relay")
        self._listeners: list[socket.socket] = []
        try:
            self._address, self.route = self._background.call(self._choose(candidates))
        except BaseException:
            self.close()
            raise
        self._hub = Hub(self._dial)
        self._porter = Porter()
        for serve in (self._carry_control, self._run_errand):
            self._listeners.append(socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN))
            self._background.start(self._porter.accept(self._listeners[-1], serve))

    def endpoint(self, flags: Mapping[str, str]) -> Endpoint:
        """For this host's workers."""
        port, request_port = (listener.getsockname()[1] for listener in self._listeners)
        return Endpoint(
            "127.0.0.1", port, self._secret, dict(flags), request_port, str(self._address)
        )

    def close(self) -> None:
        self._background.close()
        for listener in self._listeners:
            listener.close()

    async def _choose(self, candidates: Sequence[Address | str]) -> tuple[Address | str, Route]:
        failures = []
        for address in candidates:
            try:
                link = await self._connect(address)
            except BROKEN as error:
                failures.append(f"{address} ({_why(error)})")
                continue
            with contextlib.closing(link):
                site = secrets.token_hex(8)
                if isinstance(address, str):
                    return address, Route(relay=site, tunnel=True)
                ours, theirs = (link.writer.get_extra_info(k)[0] for k in ("sockname", "peername"))
                return address, Route(relay=site, address=ours, reached=theirs)
        raise RunFailed(f"cannot reach the coordinator at {' or '.join(failures)}")

    async def _connect(self, address: Address | str) -> Stream:
        async with asyncio.timeout(_CONNECT_S):
            if isinstance(address, str):
                link = Stream(*await asyncio.open_unix_connection(address, limit=CHUNK_BYTES))
            else:
                opening = asyncio.open_connection(
                    address.host, address.port, limit=CHUNK_BYTES, happy_eyeballs_delay=0.25
                )
                link = Stream(*await opening)
                tune(link.writer.get_extra_info("socket"))
        try:
            # A new coordinator may be starting, with this connection in its backlog.
            async with asyncio.timeout(2 * HANDSHAKE_S):
                await link.writer.start_tls(self._context)
                certificate = link.writer.get_extra_info("ssl_object").getpeercert(True)
                await link.prove(self._secret, tls.binding(certificate))
        except BaseException:
            link.writer.transport.abort()
            raise
        return link

    async def _dial(self, errand: Request) -> Stream:
        link = await self._connect(self._address)
        await link.say(errand)
        return link

    async def _carry_control(self, sock: socket.socket) -> None:
        """The link has its own handshake with the coordinator, so it needs none here."""
        with contextlib.closing(await stream_on(sock)) as link:
            tune(sock)
            await self._carry(link, RelayedControl())

    async def _run_errand(self, sock: socket.socket) -> None:
        with contextlib.closing(await stream_on(sock)) as link:
            tune(sock)
            with self._porter.stranger():
                await link.challenge(self._secret)
            errand = await link.hear(Request)
            if isinstance(errand, JoinHub):
                await self._hub.attach(link, errand)
            else:
                await self._carry(link, errand)

    async def _carry(self, link: Stream, errand: Request) -> None:
        with contextlib.closing(await self._dial(errand)) as upstream:
            await splice(link, upstream)


def _why(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, ssl.SSLError | EOFError | ConnectionResetError):
        return "what answers there is not a Paceline run"
    if isinstance(error, OSError) and error.errno and not isinstance(error, socket.gaierror):
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)
