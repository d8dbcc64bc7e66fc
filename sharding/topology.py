"""How devices are connected, and what a collective costs there."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Sizes = Mapping[str, int]  # of a mesh's axes, in order
LINK_KINDS = ("ring", "torus", "line", "grid", "switch")


class Collective(enum.StrEnum):
    ALL_GATHER = "all-gather"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    PERMUTE = "collective-permute"


class Transfer(NamedTuple):
    """A collective among the devices along `axes`, in which each receives `received` bytes."""

    kind: Collective
    axes: tuple[str, ...]
    received: float
    repeats: float = 1  # how often it is expected to run; traffic is counted for one run


def ways(axes: Iterable[str], sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def transfer(kind: Collective, axes: Iterable[str], held: float, sizes: Sizes) -> Transfer:
    """A collective to which each device brings `held` bytes."""
    axes = tuple(axes)
    count = ways(axes, sizes)
    others = (count - 1) / count
    factors = {Collective.ALL_GATHER: count - 1, Collective.ALL_REDUCE: 2 * others}
    return Transfer(
        kind, axes, held * (1 if kind is Collective.PERMUTE else factors.get(kind, others))
    )


def transfer_among(kind: str, devices: int, received: float, sizes: Sizes) -> Transfer:
    """A collective in compiled code, which counts the devices but does not name the axes."""
    choices = (
        each for count in range(len(sizes)) for each in itertools.combinations(sizes, count + 1)
    )
    axes = next((each for each in choices if ways(each, sizes) == devices), tuple(sizes))
    known = kind in list(Collective)
    return Transfer(Collective(kind) if known else Collective.PERMUTE, axes, received)


@dataclass(frozen=True)
class Link:
    """The network along one mesh axis. The defaults are of the order of a commodity one."""

    kind: str = "switch"
    bandwidth: float = 10e9  # bytes per second that one device can receive
    latency: float = 5e-6  # seconds per step

    def steps(self, devices: int) -> float:
        """How many steps it takes for every device to hear from every other."""
        if self.kind == "switch":
            return math.log2(devices)
        if self.kind in ("line", "grid"):  # a ring and a torus without their wraparound links
            return devices - 1 if self.kind == "line" else 2 * (math.sqrt(devices) - 1)
        return devices / 2 if self.kind == "ring" else math.sqrt(devices)

    def hops(self, devices: int) -> float:
        """How many links a message between two devices crosses on average."""
        share = 1 / 3 if self.kind in ("line", "grid") else 1 / 2  # of the longest way
        return 1 if self.kind == "switch" else max(1, share * self.steps(devices))


@dataclass(frozen=True)
class Topology:
    links: tuple[tuple[str, Link], ...] = ()
    default: Link = Link()
    memory_budget: float = 2**30  # temporary bytes per device for one gather or scatter

    def seconds(self, transfers: Iterable[Transfer], sizes: Sizes) -> float:
        return sum(each.repeats * self._seconds(each, sizes) for each in transfers if each.axes)

    def _seconds(self, transfer: Transfer, sizes: Sizes) -> float:
        links = [(dict(self.links).get(axis, self.default), sizes[axis]) for axis in transfer.axes]
        streaming = transfer.received / min(link.bandwidth for link, _ in links)
        if transfer.kind is Collective.PERMUTE:
            return streaming + max(link.latency for link, _ in links)
        if transfer.kind is Collective.ALL_TO_ALL:  # its messages share the links that they cross
            waiting = sum(link.latency * link.hops(size) for link, size in links)
            return streaming * max(link.hops(size) for link, size in links) + waiting
        waiting = sum(link.latency * link.steps(size) for link, size in links)
        return streaming + waiting * (2 if transfer.kind is Collective.ALL_REDUCE else 1)
