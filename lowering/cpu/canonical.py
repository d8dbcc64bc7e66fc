"""One form for every convolution: channels last, with its groups on an axis of their own."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from lowering.registry import Params


def channels_last(spatial_rank: int) -> lax.ConvDimensionNumbers:
    """NHWC by HWIO, the only order that XLA:CPU hands to its fast kernels."""
    image = (0, spatial_rank + 1, *range(1, spatial_rank + 1))
    kernel = (spatial_rank + 1, spatial_rank, *range(spatial_rank))
    return lax.ConvDimensionNumbers(image, kernel, image)


@dataclass(frozen=True)
class Convolution:
    """Independent convolutions, one per group. Feature groups and batch groups look alike here.

    The result has the shape `[batch, *positions, group, outputs]`.
    """

    image: jax.Array  # [batch, *space, group, inputs]
    kernel: jax.Array  # [*window, inputs, group, outputs]
    positions: tuple[int, ...]
    dtype: np.dtype[Any]
    params: Params

    @staticmethod
    def of(lhs: jax.Array, rhs: jax.Array, params: Params) -> "Convolution":
        lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
        result = jax.eval_shape(lambda: lax.conv_general_dilated_p.bind(lhs, rhs, **params))
        groups = params["feature_group_count"] * params["batch_group_count"]
        # Splitting before transposing lets XLA merge these transposes with any that follow.
        grouped_axis = lhs_spec[0] if params["batch_group_count"] > 1 else lhs_spec[1]
        image = _grouped(lhs, grouped_axis, groups, [lhs_spec[0], *lhs_spec[2:], lhs_spec[1]])
        kernel = _grouped(rhs, rhs_spec[0], groups, [*rhs_spec[2:], rhs_spec[1], rhs_spec[0]])
        positions = tuple(result.shape[axis] for axis in out_spec[2:])
        return Convolution(image, kernel, positions, result.dtype, params)

    @staticmethod
    def of_types(lhs: Any, rhs: Any, result: Any, params: Params) -> "Convolution":
        """For its sizes alone: the image and the kernel are `ShapeDtypeStruct`s."""
        lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
        groups = params["feature_group_count"] * params["batch_group_count"]
        batch, _, *space = (lhs.shape[axis] for axis in lhs_spec)
        outputs, inputs, *window = (rhs.shape[axis] for axis in rhs_spec)
        shapes = (
            (batch // params["batch_group_count"], *space, groups, inputs),
            (*window, inputs, groups, outputs // groups),
        )
        operands: list[Any] = [jax.ShapeDtypeStruct(shape, lhs.dtype) for shape in shapes]
        positions = tuple(result.shape[axis] for axis in out_spec[2:])
        return Convolution(operands[0], operands[1], positions, result.dtype, params)

    @property
    def has_batch_groups(self) -> bool:
        return bool(self.params["batch_group_count"] > 1)

    @property
    def is_cropped(self) -> bool:
        """Whether a padding is negative, or is symbolic and so may be."""
        edges = [edge for pair in self.params["padding"] for edge in pair]
        return any(jax.export.is_symbolic_dim(edge) or edge < 0 for edge in edges)

    @property
    def width(self) -> int:
        return self.inputs * self.outputs

    @property
    def batch(self) -> int:
        return self.image.shape[0]

    @property
    def groups(self) -> int:
        return self.kernel.shape[-2]

    @property
    def inputs(self) -> int:
        return self.kernel.shape[-3]

    @property
    def outputs(self) -> int:
        return self.kernel.shape[-1]

    @property
    def window(self) -> tuple[int, ...]:
        return self.kernel.shape[:-3]

    @property
    def terms(self) -> int:
        """How many products make up one element of the result."""
        return math.prod(self.window) * self.inputs

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.positions, self.groups, self.outputs)

    def convolve(self, image: jax.Array, kernel: jax.Array, groups: int = 1) -> jax.Array:
        """XLA's convolution of channels-last operands, with this one's strides and padding."""
        changes: dict[str, Any] = {
            "dimension_numbers": channels_last(len(self.window)),
            "feature_group_count": groups,
            "batch_group_count": 1,
            "out_sharding": None,
        }
        # On jax 0.10 the fast kernel reads the wrong elements if a padding is negative.
        if self.is_cropped:
            image = self.padded(image)
            changes["padding"] = ((0, 0),) * len(self.window)
            changes["lhs_dilation"] = (1,) * len(self.window)
        return lax.conv_general_dilated_p.bind(image, kernel, **{**self.params, **changes})

    def padded(self, image: jax.Array) -> jax.Array:
        """`image`, whose spatial axes follow the first, with this one's padding and dilation."""
        edges = zip(self.params["padding"], self.params["lhs_dilation"], strict=True)
        spatial = [(low, high, dilation - 1) for (low, high), dilation in edges]
        keep = (0, 0, 0)
        channels = [keep] * (image.ndim - 1 - len(spatial))
        return lax.pad(image, np.zeros((), image.dtype), [keep, *spatial, *channels])

    def restore(self, result: jax.Array) -> jax.Array:
        """Put a result in the type and the dimension order that the original asked for."""
        out_spec = self.params["dimension_numbers"].out_spec
        merged = result.reshape(self.batch, *self.positions, self.groups * self.outputs)
        order = np.argsort([out_spec[0], *out_spec[2:], out_spec[1]])
        return merged.astype(self.dtype).transpose(*order.tolist())


def _grouped(x: jax.Array, axis: int, groups: int, order: list[int]) -> jax.Array:
    """`x` with its axes in `order`, and the groups split off `axis` into the last but one."""
    split = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    *leading, last = (each + (each >= axis) for each in order)
    return split.transpose(*leading, axis, last)
