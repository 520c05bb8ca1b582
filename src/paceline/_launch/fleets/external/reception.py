"""The head's port, at which workers report. It decides nothing."""

import asyncio
import contextlib
import queue
import socket
from collections.abc import Iterator

from paceline._launch.fleets.external import calls as c
from paceline._transport import pipe, tls
from paceline._transport.streams import Background, Porter, Stream, stream_on, tune


class Line:
    """To one worker. Any thread may use it, and is never held up."""

    def __init__(self, link: Stream) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()

    def send(self, call: c.FromHead) -> None:
        self._loop.call_soon_threadsafe(self._write, pipe.pack(call))

    def hang_up(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def _write(self, data: bytes) -> None:
        if not self._link.writer.is_closing():
            self._link.writer.write(data)

    def _close(self) -> None:
        if not self._link.writer.is_closing():
            self._link.close()


Heard = tuple[Line, c.Knock | c.Bye | None]  # None when the line has closed.


class Reception:
    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._secret = secret
        self._context, self._binding = tls.server_context()
        self._heard: queue.SimpleQueue[Heard] = queue.SimpleQueue()
        self._porter = Porter()
        self._background = Background("paceline-reception")
        self._background.start(self._porter.accept(listener, self._serve))

    def heard(self) -> Iterator[Heard]:
        while not self._heard.empty():
            yield self._heard.get()

    def flush(self) -> None:
        """Hand all that has been sent to the kernel."""
        self._background.call(asyncio.sleep(0))

    async def _serve(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as stack:
            tune(sock)
            with self._porter.stranger():
                link = await stream_on(sock, ssl=self._context)
                stack.callback((line := Line(link)).hang_up)
                await link.challenge(self._secret, self._binding)
            stack.callback(self._heard.put, (line, None))
            while True:
                self._heard.put((line, await link.hear(c.Knock | c.Bye)))
