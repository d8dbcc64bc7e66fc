"""What must be settled before JAX first computes: the other processes, and the CPU's devices."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
from absl import app

from sharding.config import flags
from sharding.config.settings import MAX_DEVICES
from sharding.config.spmd import SpmdConfig, View, configured_by_flags

_TOO_LATE = (
    "JAX has started already. Start the script with absl's app.run, and compute nothing at import."
)


def start(config: SpmdConfig | None) -> None:
    """Does nothing the second time."""
    view = View(config or SpmdConfig())
    chosen_outside = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    unset = jax.config.jax_num_cpu_devices < 0 and not chosen_outside  # type: ignore[attr-defined]
    if view.cpu_devices and (unset or "cpu_devices" in flags.given()):
        try:
            jax.config.update("jax_num_cpu_devices", view.cpu_devices)
        except RuntimeError:
            raise ValueError(f"{view.origin('cpu_devices')}: {_TOO_LATE}") from None
    given = {key: each for key, each in flags.hosts().items() if each is not False}
    if given and not jax.distributed.is_initialized():
        arguments = _joining_arguments(given)
        try:
            jax.distributed.initialize(**arguments)
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            raise ValueError(f"--spmd_{next(iter(given))}: {_TOO_LATE}") from None


def _joining_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    detects = given.get("detect_cluster")
    needed = ("coordinator", "num_processes", "process_id")
    address, count, number = map(given.get, needed)
    missing = [f"--spmd_{each}" for each in needed if each not in given]
    if missing and not detects:
        raise ValueError(
            f"Several hosts also need {' and '.join(missing)}, or --spmd_detect_cluster."
        )
    port = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", address or "")
    if address and not (port and 0 < int(port[1]) < 2**16):
        raise ValueError(f"--spmd_coordinator: expected host:port, not {address!r}.")
    if count is not None and not 0 < count <= MAX_DEVICES:
        raise ValueError(f"--spmd_num_processes: expected 1 to {MAX_DEVICES}, not {count}.")
    if number is not None and not 0 <= number < MAX_DEVICES:
        raise ValueError(f"--spmd_process_id: expected 0 to {MAX_DEVICES - 1}, not {number}.")
    if count is not None and number is not None and not 0 <= number < count:
        raise ValueError(
            f"--spmd_process_id: {number} is not among --spmd_num_processes={count}, "
            "counted from 0."
        )
    local = given.get("local_devices")
    if local and not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", local):
        raise ValueError(f"--spmd_local_devices: expected numbers such as 0,1,2,3, not {local!r}.")
    is_loopback = address and address.startswith(("127.", "localhost:", "[::1]:"))
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": number,
        # Without them, JAX gives a process that Slurm or Open MPI started just one GPU.
        "local_device_ids": sorted({*map(int, local.split(","))}) if local else None,
        # Detection asks a cloud's metadata service, so it happens only when it is asked for.
        "cluster_detection_method": None if detects else "deactivate",
        "coordinator_bind_address": address if is_loopback else None,
    }


def _start_from_flags() -> None:
    try:
        start(configured_by_flags())
    except ValueError as error:
        sys.exit(str(error))


def start_when_flags_are_parsed() -> None:
    """A script makes arrays before its first compiled call, and by then it is too late."""
    app.call_after_init(_start_from_flags)
