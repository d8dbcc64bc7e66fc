"""What a worker process is asked to measure, and the figures that it answers with."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    suite: str  # a module with `measure_program(name, job) -> Result`
    seconds: float
    cold_starts: int  # 0: an earlier process has timed them, and left its executables in `cache`
    settings: dict[str, Any] = field(default_factory=dict)  # the suite's own
    cache: str | None = None


@dataclass(frozen=True)
class Result:
    """One program under one allocator. Each list holds the baseline's figure, then ours."""

    call_seconds: list[float]
    cold_start_seconds: list[float]  # empty if they were not timed
    temporary_bytes: list[int]
    error: float  # our result's relative distance from the baseline's
    disagreement: str | None = None  # why that is too far
    unchecked_outputs: int = 0  # those that rounding alone decides
    rules: dict[str, int] = field(default_factory=dict)  # how often each fired

    @property
    def speed(self) -> float:
        return self.call_seconds[0] / self.call_seconds[1]

    @property
    def cold_start(self) -> float:
        return self.cold_start_seconds[0] / self.cold_start_seconds[1]

    @property
    def memory(self) -> float:
        return max(self.temporary_bytes[0], 1) / max(self.temporary_bytes[1], 1)
