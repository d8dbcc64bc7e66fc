"""The `--spmd_*` flags."""

from typing import Any

from absl import flags

_STRATEGY_HELP = (
    "Preferred strategies for {}s, in order, such as routed,ring. "
    "For one site: model.py:41=ring. May be repeated."
)
_SETTINGS = {
    "config": flags.DEFINE_string("spmd_config", None, "A TOML file, or a preset such as cpu_8."),
    "mesh": flags.DEFINE_string("spmd_mesh", None, "The mesh, such as data=2,model=4."),
    "partition": flags.DEFINE_multi_string(
        "spmd_partition",
        None,
        "A layout for the arguments whose path or shape matches, such as embed/table=model,None "
        "or 4096x64=data. May be repeated.",
    ),
    "gather": flags.DEFINE_multi_string("spmd_gather", None, _STRATEGY_HELP.format("gather")),
    "scatter": flags.DEFINE_multi_string("spmd_scatter", None, _STRATEGY_HELP.format("scatter")),
    "cpu_devices": flags.DEFINE_integer(
        "spmd_cpu_devices", None, "Split this process's CPU into so many devices."
    ),
}
_HOSTS = {
    "coordinator": flags.DEFINE_string("spmd_coordinator", None, "Process 0's host:port."),
    "num_processes": flags.DEFINE_integer(
        "spmd_num_processes", None, "How many processes there are."
    ),
    "process_id": flags.DEFINE_integer("spmd_process_id", None, "Which this is, counted from 0."),
    "local_devices": flags.DEFINE_string(
        "spmd_local_devices", None, "The GPUs of its host that this process takes, such as 0,1,2,3."
    ),
    "detect_cluster": flags.DEFINE_boolean(
        "spmd_detect_cluster",
        None,
        "Let JAX find the other processes (Cloud TPU, Slurm, Open MPI).",
    ),
}


def given() -> dict[str, Any]:
    """The settings that flags give, as text."""
    values = _read(_SETTINGS)
    repeated = {key: ";".join(each) for key, each in values.items() if isinstance(each, list)}
    return values | repeated


def hosts() -> dict[str, Any]:
    return _read(_HOSTS)


def every(with_hosts: bool) -> list[flags.Flag[Any]]:
    holders = [*_SETTINGS.values(), *(_HOSTS.values() if with_hosts else ())]
    return [flags.FLAGS[each.name] for each in holders]


def _read(holders: dict[str, Any]) -> dict[str, Any]:
    # Looked up this way, a flag that has not been parsed gives its default and no error.
    values = {
        key: flags.FLAGS[each.name].value
        for key, each in holders.items()
        if each.name in flags.FLAGS
    }
    return {key: each for key, each in values.items() if each not in (None, "", [""])}
