"""What a pipeline says about its own run."""

from __future__ import annotations

from dataclasses import dataclass

_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Failure:
    name: str
    stage: str
    reason: str

    def __str__(self) -> str:
        return f"{self.stage} skipped {self.name!r}: {self.reason}"


@dataclass(frozen=True)
class StageLoad:
    """The last three are shares of its workers' time: at work, with no item, and with no room."""

    name: str
    workers: int
    items: int
    seconds: float
    busy: float
    starved: float
    blocked: float


@dataclass(frozen=True)
class Report:
    seconds: float
    items: int  # Those that came out.
    stages: tuple[StageLoad, ...]
    failures: tuple[Failure, ...]

    @property
    def bottleneck(self) -> str:
        """The stage whose workers were busy for the largest share of the time."""
        return max(self.stages, key=lambda stage: stage.busy).name

    def __str__(self) -> str:
        width = max(len(stage.name) for stage in self.stages)
        lines = [f"{'Stage':<{width}}  Workers    Items  ms each  Busy  Starved  Blocked"]
        for x in self.stages:
            each = 1e3 * x.seconds / max(x.items, 1)
            shares = f"{x.busy:4.0%}  {x.starved:7.0%}  {x.blocked:7.0%}"
            lines.append(f"{x.name:<{width}}  {x.workers:7}  {x.items:7}  {each:7.2f}  {shares}")
        rate = (
            f"{self.items} items in {self.seconds:.2f} s, {self.items / self.seconds:.1f} a second"
        )
        lines.append(f"{rate}. The bottleneck is {self.bottleneck!r}.")
        lines += map(str, self.failures[:_FAILURES_SHOWN])
        if (more := len(self.failures) - _FAILURES_SHOWN) > 0:
            lines.append(f"{more} more were skipped.")
        return "\n".join(lines)
