"""The coordinator's side of every connection but a local control link.

From other hosts all of them come to one port, under TLS. Local workers run their errands on a
loopback port. This has a thread of its own, so that neither strangers nor tensors delay decisions.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from paceline._protocol.configs import Endpoint
from paceline._protocol.errors import PeerError
from paceline._protocol.requests import JoinHub, RelayedControl, Request
from paceline._transport import tls
from paceline._transport.checkpoint_server import CheckpointServer
from paceline._transport.hub import Hub
from paceline._transport.streams import Background, Porter, Stream, splice, stream_on, tune


class Gateway:
    def __init__(
        self,
        endpoint: Endpoint,
        depot: CheckpointServer,
        *,
        local: socket.socket,
        public: socket.socket | None,
        refused: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._depot = depot
        self._refused = refused
        self._hub = Hub()
        self._porter = Porter()
        self._background = Background("paceline-gate")
        self._background.start(self._porter.accept(local, self._from_this_host))
        if public:
            self._context, self._binding = tls.server_context()
            self._background.start(self._porter.accept(public, self._from_another_host))

    def close(self) -> None:
        self._background.close()

    async def _from_this_host(self, sock: socket.socket) -> None:
        with contextlib.closing(await stream_on(sock)) as link:
            tune(sock)
            with self._porter.stranger():
                await link.challenge(self._endpoint.secret)
            await self._serve(link)

    async def _from_another_host(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(sock)
            host = sock.getpeername()[0].removeprefix("::ffff:")
            tune(sock)
            try:
                with self._porter.stranger():
                    await _readable(sock)  # An idle stranger gets no TLS buffers.
                    stack.pop_all()  # From here on the transport owns the socket.
                    link = await stream_on(sock, ssl=self._context)
                    stack.callback(link.close)
                    await link.challenge(self._endpoint.secret, self._binding)
            except (PeerError, ssl.SSLError) as error:
                why = "it does not speak TLS 1.3" if isinstance(error, ssl.SSLError) else error
                self._refused(f"dropped a connection from {host}: {why}")
                return
            await self._serve(link)

    async def _serve(self, link: Stream) -> None:
        match errand := await link.hear(Request):
            case RelayedControl():
                inner = Stream(
                    *await asyncio.open_connection(self._endpoint.host, self._endpoint.port)
                )
                with contextlib.closing(inner):
                    await splice(link, inner)
            case JoinHub():
                await self._hub.attach(link, errand)
            case _:
                await self._depot.serve(link, errand)


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)
