"""The model as a NumPyro program.

Columns are formed in float64 and standardised before JAX sees them, so the program also runs in
float32. Arrays are copied on the way in: JAX caches a NumPy array's conversion by its identity,
and would hand a float32 copy to a float64 trace.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from bayesfound.arrays import AnyArray, Array
from bayesfound.data.table import Table, name_rows
from bayesfound.errors import BayesfoundError
from bayesfound.numerics.columns import Columns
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


def sample_parameters(spec: Spec) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Sample every site but the response. Returns the latent vector, scales and local scales."""
    listed: list[AnyArray] = []
    for scale in spec.scales:
        if scale.prior is None:
            listed.append(jnp.asarray(scale.at(scale.lam, spec.dispersion(listed))))
        elif scale.is_learned:
            listed.append(numpyro.sample(scale.name, InDataUnits(scale.prior, scale.typical)))
        else:
            listed.append(numpyro.deterministic(scale.name, jnp.asarray(scale.prior.value)))
    scales = jnp.stack(listed) if listed else jnp.zeros(0)

    runs, local = {-1: jnp.zeros(0)}, [jnp.zeros(0)]
    for name, span, is_flat in _standardised_runs(spec):
        count = span.stop - span.start
        prior: dist.Distribution = dist.Normal(0.0, DEFAULT_WIDTH).expand([count]).to_event(1)
        prior = dist.ImproperUniform(constraints.real, (), (count,)) if is_flat else prior
        runs[span.start] = float(spec.spreads[span.start]) * numpyro.sample(name, prior)
    for j in spec.coordinates("given"):
        column = spec.unpenalised[j]
        prior = InDataUnits(column.prior, float(spec.typical_coefficient(j)))
        runs[j] = jnp.reshape(numpyro.sample(f"coef[{column.name}]", prior), 1)
    for block in spec.shrunk:
        if block.sparsity:
            prior = block.sparsity.local_prior().expand([block.weights.shape[1]]).to_event(1)
            local.append(numpyro.sample(f"local[{block.label}]", prior))
        sd = block.sd(listed, local[-1])
        runs[block.latent.start] = sd * _standard(block.label, sd * _resolution(spec, block.latent))
    for term in spec.pooled:
        root, run = term.root(scales), term.run
        resolution = _resolution(spec, run.latent).reshape(run.effects, -1)
        effects = root @ _standard(term.label, jnp.diag(root)[:, None] * resolution)
        numpyro.deterministic(f"effects[{term.label}]", effects.T @ term.to_data.T)
        runs[run.start] = effects.ravel()

    latent = jnp.concatenate([runs[start] for start in sorted(runs)])
    base, matrix = (jnp.asarray(array.copy()) for array in spec.coef_map)
    numpyro.deterministic("coef", base + matrix @ latent[: spec.width])
    for scale, value in zip(spec.scales, spec.shown_scales(scales), strict=True):
        if scale.shown != scale.name:
            numpyro.deterministic(scale.shown, value)
    return latent, scales, jnp.concatenate(local)


def site_values(spec: Spec, latent: Array, scales: Array, local: Array) -> dict[str, Array]:
    """Invert `sample_parameters`: return its sites for draws with any leading axes."""
    by_scale, sites = np.moveaxis(scales, -1, 0), {}
    for scale, value, shown in zip(spec.scales, by_scale, spec.shown_scales(by_scale), strict=True):
        if scale.prior:
            sites[scale.shown], sites[scale.name] = shown, value
    sites["coef"] = spec.coef(latent)
    for name, span, _ in _standardised_runs(spec):
        sites[name] = latent[..., span] / spec.spreads[span]
    for j in spec.coordinates("given"):
        sites[f"coef[{spec.unpenalised[j].name}]"] = latent[..., j]
    for block in spec.shrunk:
        own = None
        if block.sparsity:
            own, local = np.split(local, [block.weights.shape[1]], axis=-1)
            sites[f"local[{block.label}]"] = own
        sd = block.sd(by_scale[..., None], own)
        stretch = _stretch(sd * _resolution(spec, block.latent))
        sites[f"z[{block.label}]"] = latent[..., block.latent] / sd * stretch
    for term in spec.pooled:
        root, run = np.moveaxis(term.root(by_scale), (0, 1), (-2, -1)), term.run
        effects = latent[..., run.latent].reshape(*latent.shape[:-1], run.effects, -1)
        resolution = _resolution(spec, run.latent).reshape(run.effects, -1)
        stretch = _stretch(np.einsum("...ii->...i", root)[..., None] * resolution)
        sites[f"z[{term.label}]"] = np.linalg.inv(root) @ effects * stretch
        sites[f"effects[{term.label}]"] = (term.to_data @ effects).swapaxes(-1, -2)
    return sites


def _standardised_runs(spec: Spec) -> Iterator[tuple[str, slice, bool]]:
    """Yield each site of unpenalised coordinates, its run, and whether it is flat."""
    learned = {block.latent.start for block in spec.shrunk}
    for predictor, layout, run in spec.parts:
        for kind in ("default", "flat"):
            own = [run.start + j for j in layout.coordinates(kind)]
            if own and own[0] not in learned:
                yield f"z[{predictor.named(kind)}]", slice(own[0], own[-1] + 1), kind == "flat"


def _standard(label: str, signal: AnyArray) -> AnyArray:
    """Sample standard normals whose posterior sd is about 1/√(1 + signal²).

    The site is scaled by that, so it is centred where the data decide and non-centred where the
    prior does, and neither end makes a funnel. The posterior is the same for any scaling.
    """
    stretch = _stretch(signal)
    prior = dist.Normal(0.0, stretch, validate_args=False).to_event(stretch.ndim)
    return numpyro.sample(f"z[{label}]", prior) / stretch


def _stretch(signal: AnyArray) -> AnyArray:
    return (1 + signal**2) ** 0.5


def _resolution(spec: Spec, run: slice) -> Array:
    """Return roughly 1/sd of some coordinates under the likelihood alone."""
    predictor, family = spec.predictors[0], spec.family
    if family.link == "identity":
        noise = max(
            spec.rough_noise / predictor.spread, 1e-3 * predictor.factor[0, 0] / spec.count**0.5
        )
    else:
        noise = family.rough_noise(predictor.centre)
    return np.sqrt(spec.information[run]) / spec.spreads[run] / noise


def run_program(spec: Spec, table: Table | None = None) -> None:
    """Condition on the training rows, or generate a response for each row of `table`."""
    latent, scales, _ = sample_parameters(spec)
    response, family = spec.response, spec.family
    if table is None:
        rows, observed, columns = spec.rows, response.observed(spec.rows), spec.training
        # Moving both sides leaves the density as it is, and keeps the noise visible in float32.
        base = columns.offset * np.eye(1, len(spec.predictors))
        if family.link == "identity" and np.abs(base).max() > 1000 * spec.predictors[0].spread:
            observed, columns = (
                observed - base[:, 0],
                replace(columns, offset=columns.offset - base),
            )
        observed, predictors = _fresh(observed), _predictors(spec, rows, columns, latent, scales)
    else:
        rows, observed, predictors = table, None, _new_predictors(spec, table, latent, scales)
        location, values = family.unpack(predictors, scales)
        numpyro.deterministic("mean", family.mean(location).T)
        for name in family.modelled:
            numpyro.deterministic(name, values[name])

    precisions = _fresh(response.precisions(rows))
    is_weighted = table is None and (response.freq_weights or response.var_weights)
    powers = _fresh(response.counts(rows) * response.powers(rows)) if is_weighted else 1.0
    with numpyro.plate("row", len(rows)), numpyro.handlers.scale(scale=powers):
        numpyro.sample(RESPONSE_SITE, family.at(predictors, scales, precisions), obs=observed)


def _predictors(
    spec: Spec, table: Table, columns: Columns, latent: AnyArray, scales: AnyArray
) -> AnyArray:
    predictors = jax.tree.map(_fresh, columns).predictors(latent)
    for each in spec.flexible:
        values = each.values(_fresh(each.term.inputs(table)), latent, scales)
        predictors = predictors.at[each.predictor].add(values)
    return predictors


def _new_predictors(spec: Spec, table: Table, latent: AnyArray, scales: AnyArray) -> AnyArray:
    """Return NaN for an incomplete row, and draw effects for each group that training lacked."""
    complete = ~table.missing(table.columns)[0]
    if spec.family.response != "number" and not complete.all():
        raise BayesfoundError(
            f"Values are missing in {name_rows(table.index, ~complete)}, and a generated count or "
            "class cannot be NaN. Leave those rows out, or use predict_draws()."
        )
    part = table.take(complete)
    predictors = _predictors(spec, part, spec.columns(part), latent, scales)
    for term in spec.pooled:
        if (unseen := np.flatnonzero(term.term.codes(part) < 0)).size:
            new = part.take(unseen)
            keys, codes = np.unique(term.term.keys(new), return_inverse=True)
            prior = dist.Normal().expand([term.run.effects, len(keys)]).to_event(2)
            effects = term.root(scales) @ numpyro.sample(f"new[{term.label}]", prior)
            values = (term.term.values(new) - term.centres).T
            predictors = predictors.at[term.predictor, unseen].add(
                (effects[:, codes] * values).sum(0)
            )
    return jnp.full((len(predictors), len(table)), np.nan).at[:, complete].set(predictors)


def _fresh(array: Array) -> AnyArray:
    return jnp.asarray(array.copy())
