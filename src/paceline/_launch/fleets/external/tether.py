"""A worker's line to the head. Its closing is how the head learns that the worker has died."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from paceline._launch.fleets.external import calls as c
from paceline._protocol.configs import Address
from paceline._protocol.errors import FAILED_STATUS
from paceline._transport import tls
from paceline._transport.frames import Refused
from paceline._transport.streams import BROKEN, Background, Stream, tune

_CONNECT_S = 5.0
_ANSWER_S = 60.0


class NoAnswer(Exception):
    pass


class Tether:
    def __init__(self, on_begun: Callable[[str], None], on_lost: Callable[[], None]) -> None:
        self.address: Address | None = None
        self.begun = False
        self.over: c.Over | None = None
        self._on_begun, self._on_lost = on_begun, on_lost
        self._context = tls.client_context()
        self._background = Background("paceline-tether")
        self._link: Stream | None = None
        self._fd: int | None = None
        self._leaving = False
        self._heard_at = 0.0
        self._released, self._closed = threading.Event(), threading.Event()
        os.register_at_fork(after_in_child=self._drop_in_child)

    def knock(
        self, addresses: Sequence[Address], secret: bytes, knock: c.Knock
    ) -> c.Admit | c.Wait:
        """Raises `NoAnswer`, or `Refused` if a head is there but has another token or version."""
        failures = []
        for address in addresses:
            try:
                return self._background.call(self._knock(address, secret, knock))
            except Refused:
                raise
            except BROKEN as error:
                refused = isinstance(error, ConnectionRefusedError)
                why = "connection refused" if refused else getattr(error, "strerror", None)
                failures.append(f"{address} ({why or 'no answer'})")
        raise NoAnswer(" or ".join(failures))

    def follow(self) -> None:
        """After an `Admit`."""
        self._background.start(self._follow())

    def leave(self, bye: c.Bye) -> None:
        """Returns when the run goes on without this worker, or else when the head has ended."""
        if not self._leaving and self._link:
            self._leaving, self._heard_at = True, time.monotonic()
            self._background.start(self._say(self._link, bye))
            self._wait_for(self._released)

    def linger(self) -> None:
        """After `leave`, for as long as the head needs this process to exist."""
        if self._link:
            self._wait_for(self._closed)

    def _wait_for(self, event: threading.Event) -> None:
        while not event.wait(0.5) and time.monotonic() < self._heard_at + _ANSWER_S:
            pass

    async def _knock(self, address: Address, secret: bytes, knock: c.Knock) -> c.Admit | c.Wait:
        async with asyncio.timeout(_CONNECT_S):
            opening = asyncio.open_connection(address.host, address.port, happy_eyeballs_delay=0.25)
            link = Stream(*await opening)
        with contextlib.ExitStack() as unless_admitted:
            unless_admitted.callback(link.writer.transport.abort)
            tune(sock := link.writer.get_extra_info("socket"))
            async with asyncio.timeout(_ANSWER_S):
                await link.writer.start_tls(self._context)
                certificate = link.writer.get_extra_info("ssl_object").getpeercert(True)
                await link.prove(secret, tls.binding(certificate))
                await link.say(knock)
                answer: c.Admit | c.Wait = await link.hear(c.Admit | c.Wait)
            if isinstance(answer, c.Admit):
                unless_admitted.pop_all()
                self._link, self._fd, self.address = link, sock.fileno(), address
        return answer

    @staticmethod
    async def _say(link: Stream, bye: c.Bye) -> None:
        with contextlib.suppress(*BROKEN):
            await link.say(bye)

    async def _follow(self) -> None:
        assert self._link is not None
        with contextlib.suppress(*BROKEN):
            while True:
                call = await self._link.hear(c.FromHead)
                self._heard_at = time.monotonic()
                match call:
                    case c.Begun(folder):
                        self.begun = True
                        self._on_begun(folder)
                    case c.Go():
                        self._released.set()
                    case c.Over():
                        self.over = call
        self._fd = None
        self._link.close()
        if not self._leaving and self.over and self.over.evicted:
            os._exit(self.over.status or FAILED_STATUS)  # The script may be stuck.
        if not self._leaving and not self.over:
            self._on_lost()
        self._released.set()
        self._closed.set()

    def _drop_in_child(self) -> None:
        """A forked loader process that kept the line open would hide this worker's death."""
        fd, self._fd, self._link = self._fd, None, None
        if fd is not None:
            null = os.open(os.devnull, os.O_RDONLY)
            os.dup2(null, fd, inheritable=False)  # Its socket object still owns the number.
            os.close(null)
