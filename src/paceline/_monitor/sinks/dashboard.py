"""Serves the page and its event stream, on a thread of its own."""

import asyncio
import contextlib
import errno
import hmac
import ipaddress
import json
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from aiohttp import web

from paceline._monitor.sinks.document import document
from paceline._monitor.sinks.updates import PageUpdater
from paceline._protocol.errors import UsageError

TOKEN_VARIABLE = "PACELINE_DASHBOARD_TOKEN"

_INTERVAL_S = 1.0
_STALLED_S = 60.0
_SHUTDOWN_S = 1.0
_MAX_BROWSERS = 32
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

# An unknown client's malformed request is no news for the person who reads the run's output.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class Dashboard:
    """The HTTP server of the live page. Beyond loopback it asks for a token."""

    def __init__(
        self, address: int | str, secret: bytes, update: Callable[[PageUpdater], dict[str, Any]]
    ) -> None:
        """`address` is PORT or HOST:PORT. Raises `UsageError` if it cannot be had."""
        self._socket = _listen(address)
        host, port = self._socket.getsockname()[:2]
        ip = ipaddress.ip_address(host)
        self._token = os.environ.get(TOKEN_VARIABLE) or None
        if self._token is None and not ip.is_loopback:
            self._token = hmac.new(secret, b"dashboard", "sha256").hexdigest()[:32]
        self.address = f"[{host}]:{port}" if ip.version == 6 else f"{host}:{port}"
        shown = f"{socket.gethostname()}:{port}" if ip.is_unspecified else self.address
        self.url = f"http://{shown}/" + (f"?token={quote(self._token, '')}" if self._token else "")
        self._update = update
        self._browsers = 0
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="paceline-dashboard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving. Browsers that keep up get the last state first."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(3 * _SHUTDOWN_S)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        app = web.Application()
        app.add_routes(
            [web.get("/", self._page), web.get("/events", self._events, allow_head=False)]
        )
        runner = web.AppRunner(app, access_log=None, logger=_SILENT, shutdown_timeout=_SHUTDOWN_S)
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        await self._closing.wait()
        # A forked loader process has the socket too, and would keep the port.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        await runner.cleanup()

    async def _page(self, request: web.Request) -> web.Response:
        self._authorize(request)
        return web.Response(text=document(None), content_type="text/html", headers=_HEADERS)

    async def _events(self, request: web.Request) -> web.StreamResponse:
        self._authorize(request)
        if self._browsers >= _MAX_BROWSERS:
            raise web.HTTPServiceUnavailable(text=f"{_MAX_BROWSERS} browsers are watching already")
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": "text/event-stream"})
        self._browsers += 1
        try:
            await response.prepare(request)
            await self._follow(response)
        except (ConnectionError, TimeoutError):
            if request.transport:
                request.transport.abort()
        finally:
            self._browsers -= 1
        return response

    async def _follow(self, response: web.StreamResponse) -> None:
        """Send updates, each made only when the last has gone out, so that nothing queues up."""
        updater = PageUpdater()
        await response.write(b"retry: 1000\n\n")
        while True:
            last = self._closing.is_set()
            update = json.dumps(self._update(updater), separators=(",", ":"))
            await asyncio.wait_for(response.write(f"data: {update}\n\n".encode()), _STALLED_S)
            if last:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _INTERVAL_S)

    def _authorize(self, request: web.Request) -> None:
        if self._token:
            given = request.query.get("token", "")
            if not hmac.compare_digest(_raw(given), _raw(self._token)):
                raise web.HTTPForbidden(text="Open the whole address that the run printed.")
        # Any web site can point its own name at loopback, but cannot forge this header.
        elif not _is_loopback(request.headers.get("Host", "")):
            raise web.HTTPForbidden(
                text=f"Open this as localhost. To use another name, set {TOKEN_VARIABLE}."
            )


def _listen(address: int | str) -> socket.socket:
    host, _, port = str(address).rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        why = str(error)
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            why = "the port is in use (choose another, or 0 for any free one)"
        raise UsageError(f"cannot serve the dashboard on {host}:{port}: {why}") from None


def _is_loopback(header: str) -> bool:
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def _raw(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
