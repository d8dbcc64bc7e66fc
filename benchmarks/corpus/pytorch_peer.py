"""Has PyTorch take turns with the two sides, from a process and an environment of its own."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PROGRAMS = ("flax_resnet", "flax_vit")


def has_torch(python: str) -> bool:
    check = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    try:
        return subprocess.run([python, "-c", check], capture_output=True).returncode == 0
    except OSError:
        return False


@contextmanager
def turns_of(name: str, python: str | None) -> Iterator[list[Callable[[], list[float]]]]:
    """A function that times a turn, or none if PyTorch is not asked for or lacks this program."""
    if python is None or name not in PROGRAMS:
        yield []
        return
    command = [python, "-m", "benchmarks.corpus.pytorch_models", name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def take_turn() -> list[float]:
            print(file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                raise RuntimeError(f"PyTorch ended with status {peer.wait()}.")
            return json.loads(answer)

        yield [take_turn]
