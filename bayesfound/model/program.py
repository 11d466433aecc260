"""The model as a NumPyro program.

Columns are formed in float64 and standardised before JAX sees them, so the program also runs in
float32.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import Table, name_rows
from bayesfound.families.base import Family
from bayesfound.linalg.columns import Columns
from bayesfound.model.hyperparameters import Flexible
from bayesfound.model.latent_model import Spec
from bayesfound.model.sites import Sites

RESPONSE_SITE = "y"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Predictors:
    """Some rows' columns, and their inputs to each of the terms that have none."""

    columns: Columns
    flexible: tuple[Flexible, ...] = field(metadata={"static": True})
    points: list[AnyArray]

    @classmethod
    def of(cls, spec: Spec, table: Table, columns: Columns) -> Predictors:
        return cls(columns, spec.flexible, [each.term.inputs(table) for each in spec.flexible])

    def __call__(self, latent: AnyArray, scales: AnyArray) -> AnyArray:
        """Return η, of shape (K, rows)."""
        predictors = self.columns.predictors(latent)
        for each, points in zip(self.flexible, self.points, strict=True):
            predictors = predictors.at[each.predictor].add(each.values(points, latent, scales))
        return predictors


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Conditioned:
    """The program on the training rows, as a pytree that compiled code can take as an argument."""

    sites: Sites
    predictors: Predictors
    family: Family = field(metadata={"static": True})
    observed: AnyArray
    precisions: AnyArray
    powers: AnyArray | None

    @classmethod
    def of(cls, spec: Spec) -> Conditioned:
        rows, response, columns = spec.rows, spec.response, spec.training
        observed, base = response.observed(rows), columns.offset * np.eye(1, len(spec.predictors))
        # Moving both sides leaves the density as it is, and keeps the noise visible in float32.
        if spec.family.link == "identity" and np.abs(base).max() > 1000 * spec.predictors[0].spread:
            observed = observed - base[:, 0]
            columns = replace(columns, offset=columns.offset - base)
        is_weighted = response.freq_weights or response.var_weights
        return cls(
            Sites.of(spec),
            Predictors.of(spec, rows, columns),
            spec.family,
            observed,
            response.precisions(rows),
            response.counts(rows) * response.powers(rows) if is_weighted else None,
        )

    def __call__(self) -> None:
        latent, scales, _ = self.sites()
        response = self.family.at(self.predictors(latent, scales), scales, self.precisions)
        powers = 1.0 if self.powers is None else self.powers
        with numpyro.plate("row", len(self.observed)), numpyro.handlers.scale(scale=powers):
            numpyro.sample(RESPONSE_SITE, response, obs=self.observed)


def run_program(spec: Spec, table: Table | None = None) -> None:
    """Condition on the training rows, or generate a response for each row of `table`."""
    if table is None:
        _fresh(Conditioned.of(spec))()
        return
    family, (latent, scales, _) = spec.family, _fresh(Sites.of(spec))()
    predictors = _new_predictors(spec, table, latent, scales)
    location, values = family.unpack(predictors, scales)
    numpyro.deterministic("mean", family.mean(location).T)
    for name in family.modelled:
        numpyro.deterministic(name, values[name])
    precisions = _fresh(spec.response.precisions(table))
    with numpyro.plate("row", len(table)):
        numpyro.sample(RESPONSE_SITE, family.at(predictors, scales, precisions))


def _new_predictors(spec: Spec, table: Table, latent: AnyArray, scales: AnyArray) -> AnyArray:
    """Return NaN for an incomplete row, and draw effects for each group that training lacked."""
    complete = ~table.missing(table.columns)[0]
    if spec.family.response != "number" and not complete.all():
        raise BayesfoundError(
            f"Values are missing in {name_rows(table.index, ~complete)}, and a generated count or "
            "class cannot be NaN. Leave those rows out, or use predict_draws()."
        )
    part = table.take(complete)
    predictors = _fresh(Predictors.of(spec, part, spec.columns(part)))(latent, scales)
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


def _fresh[Tree](tree: Tree) -> Tree:
    """Copy the arrays. JAX caches one's conversion, and would give float32 to a float64 trace."""
    return jax.tree.map(lambda x: jnp.asarray(x.copy()) if isinstance(x, np.ndarray) else x, tree)
