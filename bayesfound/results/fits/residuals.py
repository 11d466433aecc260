"""A model's residuals, a block of rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import padded, slices
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.response import Response
from bayesfound.results.checks.residuals import (
    MOST_SQUARE,
    Basis,
    Counts,
    Residuals,
    measurements,
    observations,
)
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows

_CDF_DRAWS = 8
_TILE_ROWS = 1024  # Rows are padded to this, since each shape compiles.
_SIMULATED, _FEWEST_REPEATS, _MOST_REPEATS = 10**6, 4, 200  # Counts in all, and for each row.


class RowFacts(NamedTuple):
    """Arrays of shape (any, rows). `slopes` are the log density's, and `scores` those scaled."""

    fitted: Array
    slopes: Array
    information: Array
    scores: Array
    ranks: Array
    counts: Array


def row_facts(mixture: Mixture, rows: Rows, is_fitted: bool) -> RowFacts:
    """Rows that were fitted are ranked at the draws' mean, since the draws have seen them."""
    model, quantity = mixture.model, Quantity(mixture.model, "mean")
    family, response, count = model.family, model.response, len(model.parts)
    has_counts = family.is_counted and not (response.var_weights or response.is_censored)
    classes = 1 if quantity.classes is None else len(quantity.classes)
    sizes = [classes, count, count, count, 2, 4 * has_counts]
    repeats = int(np.clip(_SIMULATED // len(rows.table), _FEWEST_REPEATS, _MOST_REPEATS))
    typical = np.median(mixture.parameters, axis=1, keepdims=True)

    def run(block: RowBlock) -> Array:
        predictors, parameters = mixture.predictors(block), mixture.parameters
        observed, precision = response.observed(block.table), response.precisions(block.table)
        centre, powers = predictors.mean(axis=2, keepdims=True), response.powers(block.table)

        def expand(at: Array, free: Array) -> list[Array]:
            given = response.given(block.table, with_censoring=True)
            both = _slopes_by_tiles(
                family, at, free, precision, observed, *map(given.__getitem__, family.inputs)
            )
            return np.split(powers * both.mean(axis=2), 2)

        # A fit balances the slopes' mean over its draws; a forecast is right at its own mean.
        slopes, information = (
            expand(predictors, parameters) if is_fitted else expand(centre, typical)
        )
        variances = information
        if model.indexed and is_fitted:  # A group's effect has seen the row, and must not weigh it.
            effects = block.columns.effects(model.latent.size) @ mixture.latent.mean(axis=0)
            variances = expand(centre - effects.reshape(centre.shape), typical)[1]
        if is_fitted:
            predictors, parameters = centre, typical
        with np.errstate(all="ignore"):
            means = quantity.at(parameters, block.table).of(predictors)
            parts = [
                response.as_responses(means.mean(axis=2), block.table),
                slopes,
                information,
                np.nan_to_num(slopes / np.sqrt(variances), posinf=0, neginf=0),
                family.ranks(
                    observed, *response.arguments(block.table, predictors, parameters, True)
                ),
            ]
            if has_counts:
                rng = np.random.default_rng([mixture.seed, block.positions[0]])
                parts += [_counts(response, block.table, predictors, parameters, repeats, rng)]
        return np.vstack(parts).T

    values = rows.map(run, sum(sizes), max(4 * len(mixture), repeats * has_counts))
    facts = RowFacts(*np.split(values.T, np.cumsum(sizes)[:-1]))
    # Where the information is only a guess, the scores' own variance sets its size.
    for k in range(count):
        if not family.has_information or (k not in family.informed and not family.is_orthogonal):
            size = np.nanmean(facts.scores[k] ** 2) or 1.0
            facts.information[k] *= size
            facts.scores[k] /= size**0.5
    return facts


def residuals_of(
    mixture: Mixture, data: object, edf: Array, held_out: Callable[[], tuple[Array, Array]]
) -> Residuals:
    """`held_out` gives the training rows' classes, and their chances when left out."""
    model, response, is_fitted = mixture.model, mixture.model.response, data is None
    table = Rows.observed(model, data)
    if response.freq_weights:
        table = table.take(observations(response.counts(table)))
    facts, forecasts = row_facts(mixture, Rows(model, table), is_fitted), None
    if response.classes and model.family.is_normalised:
        forecasts = held_out() if is_fitted else (response.targets(table), facts.fitted)
    largest = max(model.groups, key=lambda each: each.prior.shape[1], default=None)
    return Residuals(
        response,
        table,
        measurements(table, model.terms.variables(), model.terms.factors),
        facts.fitted,
        facts.scores,
        facts.ranks,
        float(edf.sum()) * is_fitted,
        1 if is_fitted else 1 + len(table) / model.count,
        _bases_of(model, edf),
        pd.factorize(largest.term.keys(table))[0] if largest else None,
        Counts(*facts.counts) if len(facts.counts) else None,
        forecasts,
        partial(_cdf, mixture, table),
    )


def _cdf(mixture: Mixture, table: Table, positions: Array, values: Array) -> Array:
    model, few = mixture.model, mixture.thinned(_CDF_DRAWS)

    def run(block: RowBlock) -> Array:
        at = model.response.arguments(block.table, few.predictors(block), few.parameters)
        return np.column_stack([model.family.at_most(y, *at).mean(axis=1) for y in values])

    return Rows(model, table).map(run, len(values), len(few), positions)


def working_residuals(mixture: Mixture, rows: Table) -> tuple[Array, Array]:
    """Return the residuals on each predictor's scale and their weights, both (K, rows).

    Under an identity link they are the plain ones, which need no weights and have NaN.
    """
    model = mixture.model
    facts = row_facts(mixture, Rows(model, rows), is_fitted=True)
    weights = facts.information * model.response.counts(rows)
    residuals = np.nan_to_num(facts.slopes) / np.maximum(facts.information, 1e-300)
    if model.family.is_additive and not model.response.limits:
        weights[0] = np.nan
        if model.family.is_mean_linked:
            residuals[0] = model.response.observed(rows) - facts.fitted[0]
    return residuals, weights


def _bases_of(model: LatentModel, edf: Array) -> list[Basis]:
    """List the terms that are made of a basis, given each latent coordinate's edf."""
    found = []
    for k, predictor in enumerate(model.predictors):
        for term in predictor.design.terms:
            if term.coef_names or term.width < 2:
                continue
            blocks = [block for owner, block in predictor.blocks if owner is term]
            is_own = np.isin(
                model.latent.labels, [predictor.named(block.label) for block in blocks]
            )
            remedy = term.enlargement
            if any(penalty.lam for block in blocks for penalty in block.penalties):
                remedy += " Its lam may be too large as well: leave that out to have it learned."
            label, size = predictor.named(term.label), int(is_own.sum())
            found.append(Basis(label, k, term.variables, size, float(edf[is_own].sum()), remedy))
    return found


def _counts(
    response: Response,
    table: Table,
    predictors: Array,
    parameters: Array,
    repeats: int,
    rng: np.random.Generator,
) -> Array:
    family, observed = response.family, response.observed(table)
    means, variances = family.moments(*(at := response.arguments(table, predictors, parameters)))
    mean = means.mean(axis=1, keepdims=True)
    variance = variances.mean(axis=1, keepdims=True) + means.var(axis=1, keepdims=True) + 1e-300
    draws = np.tile(np.arange(repeats) % predictors.shape[2], len(observed))
    rows = np.repeat(np.arange(len(observed)), repeats)
    each = response.arguments(table.take(rows), predictors[:, rows, draws], parameters[:, draws])
    simulated = family.simulate(rng, *each).reshape(-1, repeats)
    capped = np.minimum((simulated - mean) ** 2 / variance, MOST_SQUARE)
    return np.array(
        [
            ((observed[:, None] - mean) ** 2 / variance)[:, 0],
            capped.mean(axis=1),
            capped.var(axis=1, ddof=1) * (1 + 1 / repeats),
            family.ranks(0 * observed, *at)[1],
        ]
    )


def _slopes_by_tiles(family: Family, predictors: Array, parameters: Array, *by_row: Array) -> Array:
    """Return the slopes and then the information, of shape (2K, rows, draws)."""
    shape = predictors.shape[1:]
    parts = [predictors, parameters[:, None], *(values[None, :, None] for values in by_row)]
    flat = [np.broadcast_to(x, (len(x), *shape)).reshape(len(x), np.prod(shape)).T for x in parts]
    pending = [
        _slopes(family, *(padded(x[tile], _TILE_ROWS) for x in flat))
        for tile in slices(len(flat[0]), _TILE_ROWS)
    ]
    return np.concatenate([np.asarray(x) for x in pending])[: len(flat[0])].T.reshape(-1, *shape)


@partial(jax.jit, static_argnums=0)
def _slopes(family: Family, *arrays: AnyArray) -> AnyArray:
    def row(
        eta: AnyArray, free: AnyArray, precision: AnyArray, y: AnyArray, *inputs: AnyArray
    ) -> AnyArray:
        given = {name: x[0] for name, x in zip(family.inputs, inputs, strict=True)}
        score = jax.grad(lambda at: family.at(at, free, precision[0], given).log_prob(y[0]))(eta)
        own = jnp.atleast_2d(family.information(*family.unpack(eta, free, given), precision[0]))
        # The others' is as for a Gaussian's log σ. The tests need only its rough size.
        return jnp.hstack(
            [score, jnp.full(len(eta), 2.0).at[np.array(family.informed)].set(jnp.diag(own))]
        )

    return jax.vmap(row)(*arrays)
