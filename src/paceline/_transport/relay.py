"""Stands in for the coordinator on another host."""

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
from paceline._transport.hub import Hub
from paceline._transport.wire import tls
from paceline._transport.wire.streams import (
    BROKEN,
    CHUNK_BYTES,
    HANDSHAKE_S,
    Acceptor,
    EventLoopThread,
    Stream,
    accepted_stream,
    set_socket_options,
    splice,
)

_CONNECT_S = 5.0


class Relay:
    """Forwards the connections of this host's workers from loopback to the gateway, under TLS.

    It sums their tensors first, so that the host uploads one model however many workers it has.
    """

    def __init__(self, candidates: Sequence[Address | str], secret: bytes) -> None:
        """Takes the first address at which the coordinator answers, or raises `RunFailed`.

        An address that is text is the path of a socket that ssh forwards.
        """
        self._secret = secret
        self._context = tls.client_context()
        self._loop = EventLoopThread("paceline-relay")
        self._listeners: list[socket.socket] = []
        try:
            self._address, self.route = self._loop.call(self._choose(candidates))
        except BaseException:
            self.close()
            raise
        self._hub = Hub(self._dial)
        control, requests = self._listeners = [_listen(), _listen()]
        self._loop.start(Acceptor().accept(control, self._forward_control))
        self._loop.start(Acceptor().serve(requests, secret, self._route))

    def endpoint(self, flags: Mapping[str, str]) -> Endpoint:
        """Where this host's workers find the run."""
        port, request_port = (listener.getsockname()[1] for listener in self._listeners)
        return Endpoint(
            "127.0.0.1", port, self._secret, dict(flags), request_port, str(self._address)
        )

    def close(self) -> None:
        self._loop.close()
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
                relay_id = secrets.token_hex(8)
                if isinstance(address, str):
                    return address, Route(relay=relay_id, tunnel=True)
                ours, theirs = (link.writer.get_extra_info(k)[0] for k in ("sockname", "peername"))
                return address, Route(relay=relay_id, address=ours, reached=theirs)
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
                set_socket_options(link.writer.get_extra_info("socket"))
        try:
            # A new coordinator may be starting, with this connection in its backlog.
            async with asyncio.timeout(2 * HANDSHAKE_S):
                await link.writer.start_tls(self._context)
                certificate = link.writer.get_extra_info("ssl_object").getpeercert(True)
                await link.client_handshake(self._secret, tls.binding(certificate))
        except BaseException:
            link.writer.transport.abort()
            raise
        return link

    async def _dial(self, request: Request) -> Stream:
        link = await self._connect(self._address)
        await link.write_value(request)
        return link

    async def _forward_control(self, sock: socket.socket) -> None:
        """Forward a control link as it is, since it has its own handshake with the coordinator."""
        with contextlib.closing(await accepted_stream(sock)) as link:
            set_socket_options(sock)
            await self._forward(link, RelayedControl())

    async def _route(self, link: Stream) -> None:
        request = await link.read_value(Request)
        if isinstance(request, JoinHub):
            await self._hub.attach(link, request)
        else:
            await self._forward(link, request)

    async def _forward(self, link: Stream, request: Request) -> None:
        with contextlib.closing(await self._dial(request)) as upstream:
            await splice(link, upstream)


def _listen() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)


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
