"""The compiled code of the row pass. It sees predictors, and never the columns that make them.

So it is compiled once for a family, whatever the formula and the number of rows. `data` holds the
rows' responses, their precisions, the powers of their densities and the family's `inputs`.
`parameters` are the unconstrained coordinates of the family's free ones. Each row gets a copy of
them, since XLA would compile a separate loop for every step that it could share.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesfound.base.arrays import AnyArray
from bayesfound.base.runtime import KERNEL_ROWS, in_parallel
from bayesfound.families.base import Family

STRIP_ROWS = 512  # A tile is worked through in strips, so that few rows cost little.
_FEW_PARAMETERS = 2  # With more, reverse mode repays its longer compilation.


def row_density(family: Family, eta: AnyArray, parameters: AnyArray, data: AnyArray) -> AnyArray:
    """Return the weighted log density of one row, or of several along the last axis."""
    return _weighted(family, eta, family.supports.constrained(parameters), data)


def _given(family: Family, data: AnyArray) -> dict[str, AnyArray]:
    return {name: data[i] for i, name in enumerate(family.inputs, 3)}


def _weighted(family: Family, eta: AnyArray, values: AnyArray, data: AnyArray) -> AnyArray:
    return data[2] * family.at(eta, values, data[1], _given(family, data)).log_prob(data[0])


@partial(jax.jit, static_argnums=0)
def derivatives(family: Family, by_row: AnyArray, data: AnyArray, strips: AnyArray) -> AnyArray:
    """Given each row's K predictors and F parameters, return its derivatives end to end.

    They are the density, its gradient, the Hessian's (K + F, K) and (F, F) parts, and the working
    weights. With the two kept apart, what lacks η in a density is differentiated less.
    """
    count, size = len(by_row) - len(family.free), len(by_row)

    def row(point: AnyArray, own: AnyArray) -> AnyArray:
        eta, parameters = point[:count], point[count:]

        def gradient(at: AnyArray) -> Any:
            value, slopes = jax.value_and_grad(row_density, (1, 2))(family, at, parameters, own)
            return jnp.hstack(slopes), jnp.hstack([value, *slopes])

        hessian, first = jax.jacfwd(gradient, has_aux=True)(eta)
        inner = jax.jacfwd if len(family.free) <= _FEW_PARAMETERS else jax.grad
        second = jax.jacfwd(inner(row_density, 2), 2)
        curvature = second(family, eta, parameters, own) if family.free else parameters
        at = (
            *family.unpack(eta, family.supports.constrained(parameters), _given(family, own)),
            own[1],
        )
        working = own[2] * family.information(*at) * family.robustness_weight(own[0], *at)
        return jnp.hstack([first, hessian.ravel(), curvature.ravel(), working.ravel()])

    outputs = 1 + size * (1 + count) + len(family.free) ** 2 + len(family.informed) ** 2
    return _by_strips(row, outputs, by_row, data, strips)


@partial(jax.jit, static_argnums=0)
def skew(family: Family, by_row: AnyArray, data: AnyArray, strips: AnyArray) -> AnyArray:
    """Given also the covariance V of each row's η, return the gradient of ½ tr(V·Hessian)."""
    count = family.locations + len(family.modelled)
    size = count + len(family.free)

    def row(packed: AnyArray, own: AnyArray) -> AnyArray:
        def trace(eta: AnyArray, parameters: AnyArray) -> AnyArray:
            hessian = jax.hessian(row_density, 1)(family, eta, parameters, own)
            return hessian.ravel() @ packed[size:] / 2

        return jnp.hstack(jax.grad(trace, (0, 1))(packed[:count], packed[count:size]))

    return _by_strips(row, size, by_row, data, strips)


@cache
def compile_together(family: Family) -> None:
    """Compile the two kernels that Laplace's method needs, each on a core of its own."""
    count, data = (
        family.locations + len(family.modelled),
        np.ones((3 + len(family.inputs), KERNEL_ROWS)),
    )

    def run(kernel: Any) -> None:
        inputs = count + len(family.free) + count**2 * (kernel is skew)
        kernel(family, np.ones((inputs, KERNEL_ROWS)), jax.device_put(data), np.int32(0))

    list(in_parallel(run, [derivatives, skew], None))


@partial(jax.jit, static_argnums=0)
def totals(family: Family, parameters: AnyArray, predictors: AnyArray, data: AnyArray) -> AnyArray:
    """Sum over the rows, given parameters (draws, F) and predictors (K, rows, draws)."""
    values = jax.vmap(family.supports.constrained, out_axes=1)(parameters)
    return jax.vmap(partial(_weighted, family), (1, None, 1))(predictors, values, data).sum(axis=0)


def _by_strips(
    row: Any, outputs: int, by_row: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    """Apply a function of one row to a tile's first strips, so that few rows cost little."""

    def strip(i: AnyArray) -> AnyArray:
        own = (
            jax.lax.dynamic_slice_in_dim(x, i * STRIP_ROWS, STRIP_ROWS, 1) for x in (by_row, data)
        )
        with jax.disable_jit():  # Each of jax.numpy's own jits would be differentiated apart.
            return jax.vmap(row, 1, 1)(*own)

    def fill(i: AnyArray, result: AnyArray) -> AnyArray:
        return jax.lax.dynamic_update_slice_in_dim(result, strip(i), i * STRIP_ROWS, 1)

    return jax.lax.fori_loop(0, strips, fill, jnp.zeros((outputs, by_row.shape[1])))
