"""The compiled code of the row pass. It sees predictors, and never the columns that make them.

So it is compiled once for a family, whatever the formula and the number of rows. `data` holds the
rows' responses, their precisions and the powers of their densities. `parameters` are the
unconstrained coordinates of the family's free ones.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bayesfound.base.arrays import AnyArray
from bayesfound.families.base import Family

STRIP_ROWS = 512


def row_density(family: Family, eta: AnyArray, parameters: AnyArray, data: AnyArray) -> AnyArray:
    """Return the weighted log density of one row, or of several along the last axis."""
    observed, precision, power = data
    return power * family.at(eta, family.supports.constrained(parameters), precision).log_prob(
        observed
    )


@partial(jax.jit, static_argnums=0)
def derivatives(
    family: Family, parameters: AnyArray, predictors: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    """Return for each row its density, gradient, Hessian and working weights, end to end.

    The gradient is in K predictors and then F parameters. The Hessian is (K + F, K), then (F, F).
    The two are kept apart so that the parts of a density that lack η are differentiated less.
    """

    def row(eta: AnyArray, own: AnyArray) -> AnyArray:
        def gradient(at: AnyArray) -> Any:
            value, slopes = jax.value_and_grad(row_density, (1, 2))(family, at, parameters, own)
            return jnp.hstack(slopes), jnp.hstack([value, *slopes])

        hessian, first = jax.jacfwd(gradient, has_aux=True)(eta)
        curvature = (
            jax.jacfwd(jax.jacfwd(row_density, 2), 2)(family, eta, parameters, own)
            if family.free
            else jnp.zeros(0)
        )
        at = *family.unpack(eta, family.supports.constrained(parameters)), own[1]
        working = own[2] * family.information(*at) * family.robustness_weight(own[0], *at)
        return jnp.hstack([first, hessian.ravel(), curvature.ravel(), working.ravel()])

    size = len(predictors) + len(parameters)
    outputs = 1 + size * (1 + len(predictors)) + len(parameters) ** 2 + family.locations**2
    return _by_strips(row, outputs, predictors, data, strips)


@partial(jax.jit, static_argnums=0)
def skew(
    family: Family, parameters: AnyArray, by_row: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    """Given each row's η and its covariance V, return the gradient of ½ tr(V·Hessian)."""
    count = family.locations + len(family.modelled)

    def row(packed: AnyArray, own: AnyArray) -> AnyArray:
        def trace(eta: AnyArray, at: AnyArray) -> AnyArray:
            return jax.hessian(row_density, 1)(family, eta, at, own).ravel() @ packed[count:] / 2

        return jnp.hstack(jax.grad(trace, (0, 1))(packed[:count], parameters))

    return _by_strips(row, count + len(parameters), by_row, data, strips)


@partial(jax.jit, static_argnums=0)
def totals(family: Family, parameters: AnyArray, predictors: AnyArray, data: AnyArray) -> AnyArray:
    """Sum over the rows, given parameters (draws, F) and predictors (K, rows, draws)."""
    values = jax.vmap(family.supports.constrained, out_axes=1)(parameters)

    def row(eta: AnyArray, own: AnyArray) -> AnyArray:
        return own[2] * family.at(eta, values, own[1]).log_prob(own[0])

    return jax.vmap(row, 1)(predictors, data).sum(axis=0)


def _by_strips(
    row: Any, outputs: int, by_row: AnyArray, data: AnyArray, strips: AnyArray
) -> AnyArray:
    """Apply a function of one row to a tile's first strips, so that few rows cost little."""

    def strip(i: AnyArray) -> AnyArray:
        own = (
            jax.lax.dynamic_slice_in_dim(x, i * STRIP_ROWS, STRIP_ROWS, 1) for x in (by_row, data)
        )
        return jax.vmap(row, 1, 1)(*own)

    def fill(i: AnyArray, result: AnyArray) -> AnyArray:
        return jax.lax.dynamic_update_slice_in_dim(result, strip(i), i * STRIP_ROWS, 1)

    return jax.lax.fori_loop(0, strips, fill, jnp.zeros((outputs, by_row.shape[1])))
