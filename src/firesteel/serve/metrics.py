"""What a server counts, in Prometheus's form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import prometheus_client as prometheus

_SECONDS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100)
_COUNTS = tuple(2**n for n in range(9))


class Metrics:
    """Labels hold only the names of served models, so no client can make the registry grow."""

    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "firesteel", "registry": registry}

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            rounded = [round(bucket, 6) for bucket in buckets]
            return prometheus.Histogram(name, meaning, ["model"], buckets=rounded, **common)

        self._requests = prometheus.Counter(
            "requests", "Inference requests, by their HTTP status.", ["model", "status"], **common
        )
        self._pending = prometheus.Gauge(
            "pending_requests", "Requests that are admitted and unanswered.", ["model"], **common
        )
        self._latency = histogram("request_seconds", "From arrival to a good answer.", _SECONDS)
        self._run = histogram("batch_seconds", "The time of each run of an engine.", _SECONDS)
        self._sizes = histogram("batch_requests", "The requests that share each run.", _COUNTS)

    def watch(self, model: str, pending: Callable[[], int]) -> None:
        self._pending.labels(model).set_function(pending)
        self._requests.labels(model, 200)  # A rate needs to have seen the series at zero.

    def add_request(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, status).inc()
        if status == 200:
            self._latency.labels(model).observe(seconds)

    def add_batch(self, model: str, requests: int, seconds: float) -> None:
        self._sizes.labels(model).observe(requests)
        self._run.labels(model).observe(seconds)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
