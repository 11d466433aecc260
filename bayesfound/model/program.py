"""The model as a NumPyro program.

Columns are formed in float64 and standardised before JAX sees them, so the program also runs in
float32.
"""

from dataclasses import dataclass, field, replace
from typing import Any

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
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import NonlinearRun
from bayesfound.model.sites import Sites
from bayesfound.terms.indexed import new_contributions

RESPONSE_SITE = "y"
_FAR = 1000  # Spreads from 0, beyond which float32 would round the noise.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Predictors:
    """Some rows' columns, and their inputs to each of the terms that have none."""

    columns: Columns
    nonlinear: tuple[NonlinearRun, ...] = field(metadata={"static": True})
    points: list[AnyArray]

    @classmethod
    def of(cls, model: LatentModel, table: Table, columns: Columns) -> Predictors:
        return cls(columns, model.nonlinear, [each.term.inputs(table) for each in model.nonlinear])

    def __call__(self, latent: AnyArray, hyperparameters: AnyArray) -> AnyArray:
        """Return η, of shape (K, rows)."""
        predictors = self.columns.predictors(latent)
        for each, points in zip(self.nonlinear, self.points, strict=True):
            predictors = predictors.at[each.predictor].add(
                each.values(points, latent, hyperparameters)
            )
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
    given: dict[str, AnyArray]
    intercept_map: tuple[AnyArray, AnyArray]

    @classmethod
    def of(cls, model: LatentModel) -> Conditioned:
        rows, response, columns = model.rows, model.response, model.training
        observed, base = response.observed(rows), columns.offset * np.eye(1, len(model.predictors))
        # Moving both sides leaves the density as it is, and keeps the noise visible in float32.
        is_far = np.abs(base).max() > _FAR * model.predictors[0].spread
        if (
            model.family.scale_name == "identity"
            and model.family.is_proportional
            and is_far
            and not response.limits
        ):
            observed = observed - base[:, 0]
            columns = replace(columns, offset=columns.offset - base)
        is_weighted = response.freq_weights or response.var_weights
        return cls(
            Sites.of(model),
            Predictors.of(model, rows, columns),
            model.family,
            observed,
            response.precisions(rows),
            response.counts(rows) * response.powers(rows) if is_weighted else None,
            response.given(rows, with_censoring=True),
            model.coef.intercept_map,
        )

    def __call__(self) -> None:
        latent, hyperparameters, _ = self.sites()
        response = self.family.at(
            self.predictors(latent, hyperparameters), hyperparameters, self.precisions, self.given
        )
        _record_thresholds(self.family, self.intercept_map, latent, hyperparameters)
        powers = 1.0 if self.powers is None else self.powers
        with numpyro.plate("row", len(self.observed)), numpyro.handlers.scale(scale=powers):
            numpyro.sample(RESPONSE_SITE, response, obs=self.observed)


def run_program(model: LatentModel, table: Table | None = None) -> None:
    """Condition on the training rows, or generate a response for each row of `table`."""
    if table is None:
        _fresh(Conditioned.of(model))()
        return
    family, (latent, hyperparameters, _) = model.family, _fresh(Sites.of(model))()
    predictors = _new_predictors(model, table, latent, hyperparameters)
    precisions, given = _fresh((model.response.precisions(table), model.response.given(table)))
    location, values = family.unpack(predictors, hyperparameters, given)
    response = family.distribution(location, values, precisions)
    _record_thresholds(family, _fresh(model.coef.intercept_map), latent, hyperparameters)
    if family.is_mean_linked or family.response == "class":
        numpyro.deterministic("mean", family.mean(location, values).T)
    elif model.response.is_censored or not model.response.limits:
        numpyro.deterministic("mean", response.mean / (precisions if model.response.trials else 1))
    for name in family.modelled:
        numpyro.deterministic(name, values[name])
    with numpyro.plate("row", len(table)):
        numpyro.sample(RESPONSE_SITE, response)


def _record_thresholds(
    family: Family, intercept_map: Any, latent: AnyArray, hyperparameters: AnyArray
) -> None:
    if family.threshold_names:
        (base,), (row,) = intercept_map
        numpyro.deterministic(
            "cut", family.thresholds(base + row @ latent[: len(row)], hyperparameters)
        )


def _new_predictors(
    model: LatentModel, table: Table, latent: AnyArray, hyperparameters: AnyArray
) -> AnyArray:
    """Return NaN for an incomplete row, and draw effects for each level that training lacked."""
    complete = ~table.missing(table.columns)[0]
    if not model.family.is_continuous and not complete.all():
        raise BayesfoundError(
            f"Values are missing in {name_rows(table.index, ~complete)}, and a generated count or "
            "class cannot be NaN. Leave those rows out, or use predict_draws()."
        )
    part = table.take(complete)
    predictors = _fresh(Predictors.of(model, part, model.matrix.columns(part)))(
        latent, hyperparameters
    )
    for term in model.indexed:
        if (unseen := np.flatnonzero(term.term.codes(part) < 0)).size:
            new = part.take(unseen)
            keys, homes = np.unique(term.term.keys(new), return_inverse=True)
            prior = dist.Normal().expand([term.prior.shape[0], len(keys)]).to_event(2)
            normals = numpyro.sample(f"new[{term.label}]", prior)[:, homes]
            own = (
                term.term,
                new,
                latent[term.latent],
                term.own(hyperparameters),
            )
            predictors = predictors.at[term.predictor, unseen].add(new_contributions(*own, normals))
    return jnp.full((len(predictors), len(table)), np.nan).at[:, complete].set(predictors)


def _fresh[Tree](tree: Tree) -> Tree:
    """Copy the arrays. JAX caches one's conversion, and would give float32 to a float64 trace."""
    return jax.tree.map(lambda x: jnp.asarray(x.copy()) if isinstance(x, np.ndarray) else x, tree)
