"""The model as a NumPyro program.

Columns are formed in float64 and standardised before JAX sees them, so the program also runs in
float32. Arrays are copied on the way in: JAX caches a NumPy array's conversion by its identity,
and would hand a float32 copy to a float64 trace.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from bayesfound.arrays import AnyArray, Array
from bayesfound.data.table import Table
from bayesfound.layout import Penalised
from bayesfound.priors import DEFAULT_WIDTH, Prior
from bayesfound.spec import Spec

RESPONSE_SITE = "y"


class _Hinted(constraints.Constraint):
    """A support whose unconstrained coordinate is centred and scaled, so samplers start near."""

    def __init__(self, base_constraint: Any, centre: float, step: float) -> None:
        self.base_constraint, self.centre, self.step = base_constraint, centre, step

    def __call__(self, value: AnyArray) -> AnyArray:
        return self.base_constraint(value)

    def feasible_like(self, prototype: AnyArray) -> AnyArray:
        return self.base_constraint.feasible_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.base_constraint, self.centre, self.step), (
            ("base_constraint", "centre", "step"),
            {},
        )


@transforms.biject_to.register(_Hinted)
def _to_hinted(support: _Hinted) -> transforms.Transform:
    shift = transforms.AffineTransform(support.centre, support.step)
    return transforms.ComposeTransform([shift, transforms.biject_to(support.base_constraint)])


class InDataUnits(dist.Distribution):
    """A `Prior` on a parameter in the data's units, whose size is about `typical`."""

    pytree_data_fields = ("base", "unit", "_support")

    def __init__(self, prior: Prior, typical: float) -> None:
        self.base, self.unit = prior.build(), prior.unit
        finite_ends = sum(map(math.isfinite, prior.bounds))
        hint = [(0.0, typical), (math.log(typical), 1.0), (0.0, 1.0)][finite_ends]
        self._support = _Hinted(self.base.support, *hint)
        super().__init__(validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return self.unit * self.base.sample(key, sample_shape)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return self.base.log_prob(value / self.unit) - jnp.log(self.unit)


def sample_parameters(spec: Spec) -> tuple[AnyArray, AnyArray]:
    """Sample every site but the response. Returns the latent vector and the scales."""
    scales: list[AnyArray] = []
    for scale in spec.scales:
        if scale.prior is None:
            scales.append(scale.ratio * scales[0])
        elif scale.is_learned:
            scales.append(numpyro.sample(scale.name, InDataUnits(scale.prior, scale.typical)))
        else:
            scales.append(numpyro.deterministic(scale.name, jnp.asarray(scale.prior.value)))

    layout, parts = spec.layout, [jnp.zeros(0)]
    if count := len(layout.coordinates("default")):
        prior: dist.Distribution = dist.Normal(0.0, DEFAULT_WIDTH).expand([count]).to_event(1)
        parts.append(spec.spread * numpyro.sample("z[default]", prior))
    if count := len(layout.coordinates("flat")):
        prior = dist.ImproperUniform(constraints.real, (), (count,))
        parts.append(spec.spread * numpyro.sample("z[flat]", prior))
    for j in layout.coordinates("given"):
        column = layout.column(j)
        typical = spec.typical_coefficient(j)
        value = numpyro.sample(f"coef[{column.name}]", InDataUnits(column.prior, typical))
        parts.append(jnp.reshape(value, 1))
    for block, tau in zip(layout.penalised, scales[len(spec.family.parameters) :], strict=True):
        step = _step(spec, block, tau)
        prior = dist.Normal(0.0, tau / step, validate_args=False).to_event(1)
        parts.append(step * numpyro.sample(f"z[{block.label}]", prior))

    latent = jnp.concatenate(parts)
    base, matrix = spec.coef_map
    numpyro.deterministic("coef", jnp.asarray(base.copy()) + jnp.asarray(matrix.copy()) @ latent)
    return latent, jnp.stack(scales)


def site_values(spec: Spec, latent: Array, scales: Array) -> dict[str, Array]:
    """Invert `sample_parameters`: return its sites for draws with any leading axes."""
    layout = spec.layout
    base, matrix = spec.coef_map
    sites = {scale.name: scales[..., i] for i, scale in enumerate(spec.scales) if scale.prior}
    sites["coef"] = base + latent @ matrix.T
    for kind in ("default", "flat"):
        if coordinates := layout.coordinates(kind):
            sites[f"z[{kind}]"] = latent[..., coordinates] / spec.spread
    for j in layout.coordinates("given"):
        sites[f"coef[{layout.column(j).name}]"] = latent[..., j]
    for i, block in enumerate(layout.penalised, len(spec.family.parameters)):
        sites[f"z[{block.label}]"] = latent[..., block.latent] / _step(
            spec, block, scales[..., i, None]
        )
    return sites


def _step(spec: Spec, block: Penalised, tau: AnyArray) -> AnyArray:
    """Return roughly the posterior sd of each coefficient given τ.

    Sampling coefficient / step is centred where the data decide and non-centred where the
    prior does, so neither end makes a funnel. The posterior is the same for any step.
    """
    noise = max(spec.rough_noise, 1e-3 * spec.scales[0].typical)
    resolution = np.sqrt(spec.information[block.latent]) / noise
    return tau * (1 + (tau * resolution) ** 2) ** -0.5


def run_program(spec: Spec, table: Table | None = None) -> None:
    """Condition on the training rows, or generate a response for each row of `table`."""
    latent, scales = sample_parameters(spec)
    design, rows = spec.design, spec.rows if table is None else table
    complete = ~rows.missing(rows.columns)[0]
    part = rows.take(complete)
    columns = np.zeros((len(rows), design.width))
    columns[complete] = design.columns(part)
    base = np.full(len(rows), np.nan)
    base[complete] = design.offset(part) + columns[complete] @ spec.layout.base_weights

    observed: AnyArray = None
    if table is None:
        observed = design.observed(rows)
        # Moving both sides leaves the density as it is, and keeps the noise visible in float32.
        if np.abs(base).max() > 1000 * spec.spread:
            observed, base = observed - base, np.zeros(len(rows))
        observed = jnp.asarray(observed.copy())
    predictor = jnp.asarray(base) + jnp.asarray(columns @ spec.layout.to_weights) @ latent
    if table is not None:
        numpyro.deterministic("mean", spec.family.mean(predictor))
    parameters = dict(zip(spec.family.parameters, scales, strict=False))
    precisions = jnp.asarray(design.precisions(rows).copy())
    response = spec.family.distribution(predictor, parameters, precisions)
    counts = jnp.asarray(design.counts(rows).copy()) if design.freq_weights else 1.0
    with numpyro.plate("row", len(rows)), numpyro.handlers.scale(scale=counts):
        numpyro.sample(RESPONSE_SITE, response, obs=observed)
