"""Reading request bodies, within limits on each one's size and on the memory of them all."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request

RETRY = {"Retry-After": "1"}
_INFLATED_AT_ONCE = 1 << 20


class Bodies:
    def __init__(self, most_each: int, most_in_all: int, seconds: float) -> None:
        self._most_each, self._room, self._seconds = most_each, most_in_all, seconds

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body, decompressed. It counts against the total until the block ends."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            try:
                async with asyncio.timeout(self._seconds):
                    async with contextlib.aclosing(_pieces(request)) as pieces:
                        async for piece in pieces:
                            self._append(body, piece)
            except TimeoutError:
                message = f"the body did not arrive within {self._seconds:g} s"
                raise HTTPException(408, message, {"Connection": "close"}) from None
            yield body
        finally:
            self._room += len(body)

    def _append(self, body: bytearray, piece: bytes) -> None:
        self._check_size(len(body) + len(piece))
        if len(piece) > self._room:
            raise HTTPException(503, "the server holds too much data. Try again shortly", RETRY)
        body += piece
        self._room -= len(piece)

    def _check_size(self, size: int) -> None:
        if size > self._most_each:
            raise HTTPException(413, f"the body is over the limit of {self._most_each} bytes")


async def _pieces(request: Request) -> AsyncGenerator[bytes, None]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, if there is one")
    # With 32 added to the window's bits, zlib tells the two formats apart.
    inflater = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        async for chunk in request.stream():
            if inflater is None:
                yield chunk
                continue
            while piece := inflater.decompress(chunk, _INFLATED_AT_ONCE):
                yield piece
                chunk = inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error("more data follows its end")
        if inflater and not inflater.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
