"""The coordinator's side of every connection but a local control link."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from paceline._protocol.configs import Endpoint
from paceline._protocol.requests import JoinHub, RelayedControl, Request
from paceline._transport.checkpoint_server import CheckpointServer
from paceline._transport.hub import Hub
from paceline._transport.wire import tls
from paceline._transport.wire.streams import EventLoopThread, Stream, serve, splice


class Gateway:
    """Routes each connection by its request: to the control port, the hub or the checkpoints.

    Other hosts come to the `public` port, under TLS, and local workers to the `local` one. It has
    a thread of its own, so that neither handshakes nor tensors delay the coordinator's decisions.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        checkpoints: CheckpointServer,
        *,
        local: socket.socket,
        public: socket.socket | None,
        refused: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._checkpoints = checkpoints
        self._hub = Hub()
        self._loop = EventLoopThread("paceline-gateway")
        self._loop.start(serve(local, endpoint.secret, self._route))
        if public:
            self._loop.start(
                serve(public, endpoint.secret, self._route, tls.server_context(), refused)
            )

    def close(self) -> None:
        self._loop.close()

    async def _route(self, link: Stream) -> None:
        match request := await link.read_value(Request):
            case RelayedControl():
                opening = asyncio.open_connection(self._endpoint.host, self._endpoint.port)
                with contextlib.closing(Stream(*await opening)) as control:
                    await splice(link, control)
            case JoinHub():
                await self._hub.attach(link, request)
            case _:
                await self._checkpoints.serve(link, request)
