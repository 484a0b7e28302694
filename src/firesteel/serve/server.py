"""The listening socket, its connections, and the way a server stops."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Mapping
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import firesteel as fs
from firesteel.serve.endpoints import application
from firesteel.serve.settings import Settings

MOST_HEADER_BYTES = 64 << 10
MOST_PIPELINED = 1024
# Longer than the minute that load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


class Server:
    """Serves engines by name. It listens from the start, and answers while `run` runs."""

    def __init__(
        self,
        engines: Mapping[str, fs.Engine],
        host: str = "127.0.0.1",
        port: int = 8000,
        settings: Settings | None = None,
    ) -> None:
        settings = settings or Settings()
        connection: Any = functools.partial(_Connection, settings.client_timeout)
        stop_timeout: Any = settings.stop_timeout  # Uvicorn declares whole seconds, and takes any.
        config = uvicorn.Config(
            application(engines, settings),
            http=connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=stop_timeout,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listen(host, port, settings.client_timeout)
        self.host, self.port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def run(self) -> None:
        """Answer until `stop`, or on the main thread until SIGTERM or Ctrl-C."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Take no more connections, and let `run` return once those in hand are answered."""
        self._server.should_exit = True


def _listen(host: str, port: int, client_timeout: float) -> socket.socket:
    if not 0 <= port < 2**16:
        raise fs.OptionError(f"a port is a number from 0 to 65535, not {port}")
    if not host:  # To the socket library, that means every address.
        raise fs.OptionError("the host is empty. Use 127.0.0.1, or 0.0.0.0 for every address")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", error)
        raise fs.OptionError(f"cannot listen on port {port} of {host!r}: {reason}") from None
    # Connections inherit both. Without the first, an answer's body waits 40 ms behind its headers.
    # The second frees the answer of a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * client_timeout))
    return listener


class _Connection(HttpToolsProtocol):
    """Uvicorn's fast parser, which by itself takes headers of any size, for any length of time."""

    def __init__(self, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds, self._unparsed = seconds, 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        self._unwatch()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MOST_HEADER_BYTES} bytes.")
        elif len(self.pipeline) > MOST_PIPELINED:
            self.transport.abort()
        elif self.cycle is None or self.cycle.response_complete:
            self._watch()  # Either headers are arriving, or the rest of a body that was refused.

    def on_headers_complete(self) -> None:
        self._unwatch()
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def _watch(self) -> None:
        self._timer = self._timer or self.loop.call_later(self._seconds, self.transport.close)

    def _unwatch(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
