"""How a server batches, and where its limits are."""

from __future__ import annotations

from dataclasses import dataclass

from firesteel.arguments import positive, seconds

_PENDING_BYTES = 1 << 30
_LONGEST = 1_000_000  # Linux takes a socket's timeout as 32 bits of milliseconds.


@dataclass(frozen=True)
class Settings:
    """Times are in seconds."""

    max_batch: int | None = None  # Rows in one run. None is the batcher's default.
    batch_delay: float | None = None  # For a batch to fill. None is the batcher's default.
    instances: int = 1  # Runs of one model at once.
    max_body: int = 64 << 20  # Bytes, after decompression.
    max_answer: int = 1 << 30  # Bytes in one request's outputs.
    max_queue: int = 1024  # Unanswered requests for one model.
    timeout: float = 300  # For a request's wait and its run.
    client_timeout: float = 60  # For a client to send headers, to send a body, or to read on.
    stop_timeout: float = 25  # For requests in hand at a stop. Kubernetes kills after 30.

    def __post_init__(self) -> None:
        positive("instances", self.instances, 1024)
        if self.max_batch is not None:
            positive("max_batch", self.max_batch)
        for name in ("max_body", "max_answer", "max_queue"):
            positive(name, getattr(self, name))
        if self.batch_delay is not None:
            seconds("batch_delay", self.batch_delay, 0, _LONGEST)
        for name, least in ("timeout", 0.001), ("client_timeout", 0.001), ("stop_timeout", 0):
            seconds(name, getattr(self, name), least, _LONGEST)

    @property
    def max_pending_bytes(self) -> int:
        """For the bodies of all unanswered requests."""
        return max(_PENDING_BYTES, 2 * self.max_body)
