"""Whether a change of algorithm pays on a platform."""

import math
from dataclasses import dataclass

from tracer.ir.graph import Node
from tracer.rewrites.rule import Decline, Doubt
from tracer.rewrites.site import Site

_PRODUCTS_PER_ELEMENT = 16  # that a CPU multiplies and adds while it moves one element
_LEAST_SAVING = 2**15  # elements; less is lost in the cost of a call
_LEAST_GAIN = 1.5  # the model is no more accurate than this

# Scatters and matrix-vector products add in sequence, which loses digits in a long sum.
MOST_SUMMED = 16_384
# In 16 bits, another order rounds and overflows too differently.
WIDE_FLOATS = ("float32", "float64")
WIDE_NUMBERS = (*WIDE_FLOATS, "complex64", "complex128")


@dataclass(frozen=True)
class Work:
    products: float = 0
    elements: float = 0  # read from memory or written to it

    def __add__(self, other: "Work") -> "Work":
        return Work(self.products + other.products, self.elements + other.elements)

    @property
    def time(self) -> float:
        return self.products / _PRODUCTS_PER_ELEMENT + self.elements


def work_of_dot(node: Node) -> Work:
    (contracted, _), _ = node.params["dimension_numbers"]
    depth = math.prod(node.inputs[0].shape[axis] for axis in contracted)
    return Work(
        depth * node.outputs[0].size, sum(value.size for value in (*node.inputs, *node.outputs))
    )


def require_gain(before: Work, after: Work, site: Site) -> None:
    if before.time - after.time < _LEAST_SAVING:
        raise Decline("it would save too little to measure")
    if before.time < _LEAST_GAIN * after.time:
        doubt(site, f"it would gain only about {before.time / after.time:.2f}x")
    lowers_both = after.products < before.products and after.elements < before.elements
    if not lowers_both:
        require_cpu(site)


def require_cpu(site: Site) -> None:
    """For a change that does not lower both arithmetic and memory traffic."""
    if site.target.platform != "cpu":
        doubt(site, "only on CPU is it measured to pay without lowering both work and traffic")


def doubt(site: Site, reason: str) -> None:
    """Decline for want of a sure gain, unless the autotuner wants to try."""
    if not site.bold:
        raise Doubt(reason)
