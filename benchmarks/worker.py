"""A process that measures programs: `python -m benchmarks.worker JOB_AS_JSON NAME...`.

It prints a line of JSON for each, and ends at the first that raises an error.
"""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict

import tracer
from benchmarks.caches import use_cache
from benchmarks.job import Job
from benchmarks.measure import warm_up_compilers


def work(job: Job, names: Sequence[str]) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no answer
    warnings.simplefilter("error", tracer.PassSkippedWarning)
    suite = importlib.import_module(job.suite)
    if job.cold_starts:
        use_cache(None)
        warm_up_compilers()
    use_cache(job.cache)  # for what is compiled while a program's arguments are made
    for name in names:
        result = suite.measure_program(name, job)
        print(json.dumps(asdict(result)), file=answers, flush=True)


if __name__ == "__main__":
    work(Job(**json.loads(sys.argv[1])), sys.argv[2:])
