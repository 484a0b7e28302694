"""The protocol's endpoints, as an ASGI application."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import firesteel as fs
from firesteel.arguments import of_type
from firesteel.runtime.engine import Outputs
from firesteel.serve import protocol, tensors
from firesteel.serve.bodies import RETRY, Bodies
from firesteel.serve.metrics import Metrics
from firesteel.serve.settings import Settings

_T = TypeVar("_T")
_GONE = 499  # nginx's status for a client that has left. Only the metrics see it.
_STATUSES = {
    fs.InputError: 400,
    fs.ShapeError: 400,
    fs.DataError: 400,
    fs.LimitError: 413,
    fs.OutOfMemoryError: 413,
}
# More bytes than this are converted on another thread, so that health checks get their turn.
_LARGE = 1 << 20
_log = logging.getLogger("firesteel.serve")


class _Model:
    def __init__(self, name: str, engine: fs.Engine, settings: Settings, metrics: Metrics) -> None:
        if not name.isprintable() or "/" in name or name in ("", ".", ".."):
            raise fs.OptionError(f"{name!r} cannot name a model, as it cannot be part of a URL")
        self.name, self.engine, self.pending = name, engine, 0
        try:
            self.inputs = list(map(tensors.described, engine.inputs))
            self.outputs = list(map(tensors.described, engine.outputs))
        except fs.UnsupportedError as error:
            raise fs.UnsupportedError(f"cannot serve {name!r}: {error}") from None
        batcher = functools.partial(
            fs.Batcher,
            [engine] * settings.instances,
            max_batch=settings.max_batch,
            timeout=settings.batch_delay,
            on_batch=functools.partial(metrics.add_batch, name),
        )
        try:
            self.batcher = batcher()
        except fs.OptionError:  # Its inputs have no common axis of rows.
            self.batcher = batcher(independent=False)
        metrics.watch(name, lambda: self.pending)

    def answer_bytes(self, inputs: list[np.ndarray]) -> int:
        """As far as shapes decide them. It raises if the shapes break a rule of the model."""
        pairs = zip(self.engine.infer_shapes(inputs).values(), self.engine.outputs, strict=True)
        return sum(math.prod(shape) * spec.dtype.itemsize for shape, spec in pairs if shape)


class _Endpoints:
    def __init__(self, engines: Mapping[str, fs.Engine], settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.bodies = Bodies(settings.max_body, settings.max_pending_bytes, settings.client_timeout)
        self.models = {name: _Model(name, x, settings, self.metrics) for name, x in engines.items()}

    def _model(self, request: Request) -> _Model:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name not in self.models:
            raise HTTPException(404, f"there is no model {name!r}. They are: {list(self.models)}")
        if version not in (None, protocol.VERSION):
            raise HTTPException(404, f"model {name!r} has only version {protocol.VERSION}")
        return self.models[name]

    async def health(self, _: Request) -> Response:
        """Every model is loaded before the server takes its first connection."""
        return JSONResponse({"live": True, "ready": True})

    async def server_metadata(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        about = {"name": "firesteel", "version": fs.__version__, "extensions": extensions}
        return JSONResponse(about)

    async def index(self, _: Request) -> Response:
        state = {"version": protocol.VERSION, "state": "READY"}
        return JSONResponse([{"name": name, **state} for name in self.models])

    async def scrape(self, _: Request) -> Response:
        return Response(self.metrics.text(), media_type="text/plain; version=0.0.4")

    async def model_ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._model(request).name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        about = {"name": model.name, "versions": [protocol.VERSION], "platform": "firesteel"}
        return JSONResponse({**about, "inputs": model.inputs, "outputs": model.outputs})

    async def model_config(self, request: Request) -> Response:
        """Triton's form of the metadata. A `max_batch_size` of 0 says that shapes are whole."""

        def entry(tensor: dict[str, Any]) -> dict[str, Any]:
            kind = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
            return {"name": tensor["name"], "data_type": kind, "dims": tensor["shape"]}

        model = self._model(request)
        inputs, outputs = (list(map(entry, side)) for side in (model.inputs, model.outputs))
        about = {"name": model.name, "platform": "firesteel", "max_batch_size": 0}
        return JSONResponse({**about, "input": inputs, "output": outputs})

    async def infer(self, request: Request) -> Response:
        model, start = self._model(request), time.perf_counter()
        try:
            response = await self._admit(model, request)
        except HTTPException as refusal:
            response = _error(refusal.status_code, refusal.detail, refusal.headers)
        except ClientDisconnect:
            response = Response(status_code=_GONE)
        except asyncio.CancelledError:
            response = _error(503, "the server is stopping", RETRY)
        except Exception as error:
            response = _failure(model, error)
        self.metrics.add_request(model.name, response.status_code, time.perf_counter() - start)
        return response

    async def _admit(self, model: _Model, request: Request) -> Response:
        if model.pending >= self.settings.max_queue:
            message = (
                f"model {model.name!r} has {model.pending} requests in hand. Try again shortly"
            )
            raise HTTPException(429, message, RETRY)
        model.pending += 1
        try:
            async with self.bodies.read(request) as body:
                return await self._answer(model, request, body)
        finally:
            model.pending -= 1

    async def _answer(self, model: _Model, request: Request, body: bytearray) -> Response:
        specs, split = (model.engine.inputs, model.engine.outputs), _json_length(request)
        asked = await _convert(len(body), lambda: protocol.parse(body, split, *specs))
        # A large request is split, so the limit on each run's memory never sees all of its answer.
        if (size := model.answer_bytes(asked.inputs)) > self.settings.max_answer:
            excess = f"{size} bytes, over the limit of {self.settings.max_answer}"
            raise HTTPException(413, f"the answer would have {excess}. Send fewer rows at a time")
        results = await self._await_run(model.batcher.submit(asked.inputs), request)
        size = sum(getattr(results[name], "nbytes", 0) for name in asked.outputs)
        reply, split = await _convert(size, lambda: protocol.response(model.name, asked, results))
        if split is None:
            return Response(reply, media_type="application/json")
        return Response(reply, 200, {protocol.JSON_LENGTH: str(split)}, "application/octet-stream")

    async def _await_run(self, run: fs.Future[Outputs], request: Request) -> Outputs:
        """The run's result. It is cancelled if its client leaves, or if it takes too long."""
        # Once the body is read, all that can still be received is the news that the client left.
        answer, gone = asyncio.wrap_future(run), asyncio.ensure_future(request.receive())
        try:
            seconds, either = self.settings.timeout, (answer, gone)
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            if gone.done():
                raise ClientDisconnect
            raise HTTPException(503, f"there was no answer within {seconds:g} s", RETRY)
        finally:
            for unwanted in (run, answer, gone):
                unwanted.cancel()


async def _convert(size: int, work: Callable[[], _T]) -> _T:
    return await asyncio.to_thread(work) if size > _LARGE else work()


def _json_length(request: Request) -> int | None:
    text = request.headers.get(protocol.JSON_LENGTH)
    if text is not None and not re.fullmatch("[0-9]{1,18}", text):
        raise fs.InputError(f"{protocol.JSON_LENGTH} must be a number of bytes, not {text[:40]!r}")
    return None if text is None else int(text)


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


def _failure(model: _Model, error: Exception) -> Response:
    if not isinstance(error, fs.Error):
        _log.error("model %r failed", model.name, exc_info=error)
        return _error(500, "the server failed. Its log has the cause")
    if (status := _STATUSES.get(type(error), 500)) == 500:
        _log.error("model %r failed: %r", model.name, error)
    return _error(status, f"{type(error).__name__}: {error}")


async def _refusal(request: Request, refusal: Any) -> Response:
    message = f"{request.method} {request.scope['path']}: {refusal.detail}"
    return _error(refusal.status_code, message, refusal.headers)


def application(engines: Mapping[str, fs.Engine], settings: Settings | None = None) -> Starlette:
    """An ASGI application that serves these engines by name. No request can load another."""
    for name, engine in of_type("engines", engines, Mapping, "a dict of engines by name").items():
        of_type(f"model {name!r}", engine, fs.Engine, "an engine, as from fs.load")
    of_type("settings", settings, Settings | None, "a Settings")
    serve = _Endpoints(engines, settings or Settings())
    routes = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{model}/infer", serve.infer, methods=["POST"]),
            Route(f"{model}/ready", serve.model_ready),
            Route(f"{model}/config", serve.model_config),
            Route(model, serve.model_metadata),
        ]
    routes += [
        Route("/v2/health/live", serve.health),
        Route("/v2/health/ready", serve.health),
        Route("/v2/repository/index", serve.index, methods=["POST"]),
        Route("/v2", serve.server_metadata),
        Route("/metrics", serve.scrape),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
