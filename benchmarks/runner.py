"""Measures programs in worker processes, once under each allocator."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from benchmarks.allocators import environment
from benchmarks.job import Job, Result

_LOG_LINES = 20


@dataclass
class Row:
    """All that was found about one program."""

    results: dict[str, Result] = field(default_factory=dict)  # by allocator
    crash: str | None = None  # the last words of a worker that gave no result

    @property
    def first(self) -> Result:
        """The result that has the cold starts."""
        return next(iter(self.results.values()))

    @property
    def error(self) -> float:
        return max(result.error for result in self.results.values())

    @property
    def failure(self) -> str | None:
        reasons = [each.disagreement for each in self.results.values() if each.disagreement]
        return self.crash or (f"The results disagree: {reasons[0]}." if reasons else None)


def run(job: Job, batches: Sequence[Sequence[str]], allocators: Sequence[str]) -> dict[str, Row]:
    """The programs of a batch share a process. The first allocator's times the cold starts."""
    rows = {name: Row() for batch in batches for name in batch}
    progress = _Progress(len(rows) * len(allocators))
    with tempfile.TemporaryDirectory(prefix="tracer-benchmark-") as cache:
        compiling = replace(job, cache=cache if len(allocators) > 1 else None)
        reusing = replace(compiling, cold_starts=0)
        for batch in batches:
            for allocator in allocators:
                names = [name for name in batch if not rows[name].crash]
                progress.total -= len(batch) - len(names)
                job = compiling if allocator == allocators[0] else reusing
                for name, outcome in _outcomes(job, names, allocator):
                    if isinstance(outcome, Result):
                        rows[name].results[allocator] = outcome
                    else:
                        rows[name].crash = outcome
                    verdict = "FAILED" if rows[name].failure else f"{outcome.speed:.2f}"
                    progress.note(f"{name}, {allocator}: {verdict}")
    return rows


def _outcomes(job: Job, names: Sequence[str], allocator: str) -> Iterator[tuple[str, Result | str]]:
    """Each program's result, or why it has none. A new worker takes over from one that dies."""
    waiting = list(names)
    while waiting:
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(asdict(job)), *waiting]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            with subprocess.Popen(
                command, env=environment(allocator), stdout=subprocess.PIPE, stderr=log
            ) as worker:
                for line in worker.stdout:
                    yield waiting.pop(0), Result(**json.loads(line))
            if waiting:
                log.seek(0)
                last_words = "".join(log.readlines()[-_LOG_LINES:]).rstrip()
                ending = f"Its process ended with status {worker.returncode}."
                yield waiting.pop(0), f"{ending}\n{last_words}"


class _Progress:
    """Plain lines, since an animated bar would compete with what is being timed."""

    def __init__(self, total: int) -> None:
        self.total, self._done, self._start = total, 0, time.perf_counter()
        if total:
            print(f"Taking {total} measurements.", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        self._done += 1
        elapsed = time.perf_counter() - self._start
        print(f"[{self._done}/{self.total}, {elapsed:.0f} s] {text}", file=sys.stderr, flush=True)
